"""What an agent knows, and what follows from it. Nothing here does I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from rollout_fleet.agent.staging.area import Staged
from rollout_fleet.api.rollout_replica import WEIGHTS, FleetState, PausePolicy
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.protocol.direct import TransferGroup
from rollout_fleet.protocol.engine import Layout, RequestDefaults
from rollout_fleet.protocol.http import PAUSED, UNAVAILABLE
from rollout_fleet.protocol.replica import (
    NOT_IN_GROUP,
    AgentSpec,
    AgentStatus,
    Failure,
    Push,
    SwapRecord,
    WeightUpdate,
)
from rollout_fleet.weights.format import manifest

_Orders = tuple[FleetState, PausePolicy, tuple[str, ...]]
_OWN_TOKENS = 4


@dataclass
class ReplicaState:
    push: Push | None = None
    """None until the operator has spoken. Until then the target is unknown, and nothing is served."""
    proven: WeightUpdate | None = None
    staged: dict[str, Staged] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)
    last_swap: SwapRecord | None = None
    kept_swaps: int = 0
    """How many swaps have left running requests their KV."""
    adapter_versions: set[WeightVersion] = field(default_factory=set)
    """The versions that this agent has installed as adapters."""
    uploads: tuple[str, ...] = ()
    staging_note: str = ""
    engine_note: str = ""
    has_followers: bool = False
    name: str = ""

    # These describe the present engine process, and go back to their defaults with it.
    layout: Layout | None = None
    ranks: int = 0
    engine_holds: str | None = None
    live: bool = False
    """Whether the engine has proven `proven` and carries its label."""
    swapping: WeightUpdate | None = None
    on_trial: WeightUpdate | None = None
    """A release that the engine decodes with already, while its answers are held back."""
    waking: bool = False
    """Whether the engine has left its sleep for a trial, and becomes live if that is passed."""
    followed: _Orders | None = None
    """The state that the engine and its running requests were last brought to."""
    prepared: str | None = None
    """The digest that the live parameters have been compared with since they were last written."""
    draining: bool = False
    asleep: tuple[str, ...] = ()
    """The tags of the memory that the engine has given up. It is live again only after a swap."""
    shared: set[str] = field(default_factory=set)
    """The digests that every follower has a copy of."""
    group: TransferGroup | None = None
    """The group that the engine has joined for direct transfers."""

    @property
    def agent_spec(self) -> AgentSpec:
        return self.push.agent_spec if self.push else AgentSpec()

    @property
    def ordered(self) -> _Orders:
        return self.agent_spec.state, self.agent_spec.pause_policy, self.agent_spec.asleep

    @property
    def stopping_by(self) -> PausePolicy | None:
        """What is to become of running requests, unless the fleet is serving."""
        return None if self.agent_spec.state is FleetState.SERVING else self.agent_spec.pause_policy

    @property
    def frozen(self) -> bool:
        return self.stopping_by is PausePolicy.KEEP

    @property
    def halted(self) -> bool:
        """Whether running requests are to make no more tokens."""
        return self.stopping_by in (PausePolicy.ABORT, PausePolicy.KEEP)

    @property
    def stays_asleep(self) -> bool:
        return bool(self.asleep and self.agent_spec.asleep)

    @property
    def decoding_with(self) -> WeightUpdate | None:
        """The release that a request gets if it is admitted now."""
        return self.on_trial or self.proven

    @property
    def ordinary_tokens(self) -> Sequence[int]:
        """A prompt for the agent's own requests. One of padding alone would give only zeros."""
        model = self.layout.model if self.layout else None
        return model.probe_tokens[:_OWN_TOKENS] if model and model.probe_tokens else range(_OWN_TOKENS)

    @property
    def is_decoding(self) -> bool:
        """Whether a request in the engine should be getting tokens."""
        return self.live and not (self.swapping or self.asleep or self.frozen or self.must_follow())

    @property
    def goal(self) -> WeightUpdate:
        """What a new engine must load. It is never older than what this replica has served."""
        target = self.agent_spec.target
        is_current = self.proven and self.proven.version >= target.version and not self._contradicts_target
        return self.proven if self.proven and is_current else target

    @property
    def _contradicts_target(self) -> bool:
        """It proved other contents under the target's version, while cut off from the operator."""
        target, proven = self.agent_spec.target, self.proven
        return (
            proven is not None
            and proven.version == target.version
            and target.digest not in (None, proven.digest)
        )

    @property
    def model_revision(self) -> str | None:
        return self.layout.model_revision if self.layout else None

    @property
    def _has_fleets_revision(self) -> bool:
        """Whether the engine loaded the hub commit that the operator chose for all replicas, or a folder."""
        return self.model_revision in (None, self.agent_spec.model_revision)

    @property
    def in_rotation(self) -> bool:
        """A replica stays in it while it sleeps and wakes, and lets no answer out until it is live."""
        has_version = self.live or self.asleep or self.waking
        if not has_version or self.draining or self.proven is None or self._contradicts_target:
            return False
        is_recent = self.proven.version >= self.agent_spec.min_version
        return is_recent and self.goal.id not in self.failures and self._has_fleets_revision

    def accept(self, push: Push) -> None:
        """Ignores a late or doubled push, and never lets the target or the floor go back."""
        if self.push and push.generation <= self.push.generation:
            return
        new, old = push.agent_spec, self.agent_spec
        target = max(new.target, old.target, key=lambda update: update.version)
        self.push = Push(
            push.generation, replace(new, target=target, min_version=max(new.min_version, old.min_version))
        )
        if old.candidate and old.candidate.id == target.id:
            self.failures.pop(target.id, None)  # another replica has proven it, so try again

    def only_stages(self, before: AgentSpec) -> bool:
        """Whether the directive only adds a candidate, which a restart may lose. The root saves all."""
        new, proven = self.agent_spec, self.proven
        if not (new.peers and new.candidate and before.candidate is None and proven):
            return False
        is_same = replace(new, candidate=None, min_version=before.min_version) == before
        return is_same and new.may_swap_to != new.candidate.id and proven.version >= new.min_version

    def withdraws_permit(self, before: AgentSpec) -> bool:
        """Whether the directive takes away a permit for a candidate that has not been proven."""
        candidate, new = before.candidate, self.agent_spec
        if candidate is None or before.may_swap_to != candidate.id:
            return False
        return candidate.id not in (new.may_swap_to, new.target.id, self.proven and self.proven.id)

    def forget_engine(self, why: str) -> None:
        self.layout = self.engine_holds = self.swapping = self.on_trial = self.followed = self.prepared = None
        self.live = self.waking = self.draining = False
        self.ranks, self.asleep, self.shared, self.group = 0, (), set(), None
        self.engine_note = why
        # The fault may lie in a staged file, so each is verified again before a new engine loads it.
        self.staged.clear()

    def wanted(self) -> list[WeightUpdate]:
        """The releases whose staged copies are worth having, the most urgent first."""
        updates = (self.goal, self.agent_spec.candidate, self.proven, self.swapping)
        return [update for update in updates if update] if self.push else []

    def is_withdrawn(self, update: WeightUpdate) -> bool:
        return update.version > self.goal.version and update.id not in {each.id for each in self.wanted()}

    def is_staged(self, update: WeightUpdate) -> bool:
        """In every pod of the replica."""
        return self._is_here(update) and self._is_shared(self.staged[update.id])

    def can_load(self, update: WeightUpdate) -> bool:
        return self.is_staged(update) and not self.unreceivable(update)

    def _is_here(self, update: WeightUpdate) -> bool:
        staged = self.staged.get(update.id)
        return staged is not None and update.digest in (None, staged.digest)

    def _is_shared(self, staged: Staged) -> bool:
        return not self.has_followers or staged.path is None or staged.digest in self.shared

    def unreceivable(self, update: WeightUpdate) -> Failure | None:
        """A direct transfer is sent once, to the engines of one group."""
        if update.group is None or update.digest == self.engine_holds:
            return None
        if update.version <= self.goal.version:
            message = "It came by a direct transfer, and no copy exists. The trainer's next version will do."
            return Failure("MissingWeights", message, local=True)
        if self.group is None or update.group != self.group.name:
            return Failure(NOT_IN_GROUP, "This replica has not joined the trainer.", local=True)
        return None

    def unprovable(self, update: WeightUpdate) -> Failure | None:
        """The base model needs no proof beyond vLLM's own cold start."""
        if self.layout is None or self.layout.unprovable is None or update.uri is None:
            return None
        return Failure("Unprovable", f"This engine's weights cannot be swapped: {self.layout.unprovable}.")

    def next_to_stage(self) -> WeightUpdate | None:
        if self.push is None:
            return None
        candidate = self.agent_spec.candidate if self.layout else None
        goal = self.goal if self.layout or self.goal.group is None else None
        missing = (each for each in (goal, candidate) if each and not self._is_here(each))
        return next((each for each in missing if each.id not in self.failures), None)

    def next_to_share(self) -> WeightUpdate | None:
        """Only a running engine shows that the followers are the ones that will load it."""
        here = (each for each in self.wanted() if self.layout and self._is_here(each))
        return next((each for each in here if not self.is_staged(each)), None)

    def must_wake_weights(self) -> bool:
        return self.push is not None and WEIGHTS in self.asleep and WEIGHTS not in self.agent_spec.asleep

    def must_wake_cache(self) -> bool:
        """Whether the engine took its version while its cache slept, and may now decode with it."""
        return self.live and bool(self.asleep) and not self.agent_spec.asleep

    def must_follow(self) -> bool:
        return self.live and self.followed != self.ordered

    def must_sleep(self, *, idle: bool) -> bool:
        """A new engine first loads its version, if it can, so that the replica is ready while it sleeps."""
        if {*self.agent_spec.asleep} <= {*self.asleep} or self.draining:
            return False
        is_draining = self.stopping_by is PausePolicy.DRAIN and self.live and not self.asleep and not idle
        return bool(self.live or self.asleep or self.goal.id in self.failures) and not is_draining

    def next_to_swap(self) -> WeightUpdate | None:
        if self.push is None or self.draining or WEIGHTS in self.asleep:
            return None
        goal, candidate, may_swap_to = self.goal, self.agent_spec.candidate, self.agent_spec.may_swap_to
        allowed = []
        if candidate and may_swap_to == candidate.id and candidate.version > goal.version:
            allowed += [candidate] if self._can_try(candidate) else []
        if not self.live or (goal != self.proven and (may_swap_to == goal.id or not self.in_rotation)):
            allowed.append(goal)
        usable = (each for each in allowed if self.can_load(each))
        return next((each for each in usable if each.id not in self.failures), None)

    def _can_try(self, candidate: WeightUpdate) -> bool:
        """A probe needs the cache. An adapter is checked against the weights that its run has published."""
        staged, goal = self.staged.get(candidate.id), self.staged.get(self.goal.id)
        if staged is None or not self._has_fleets_revision:
            return False
        if staged.probe and self.stays_asleep:
            return False
        needs_goal = staged.is_adapter and not (goal and goal.is_adapter)
        return self.live or not needs_goal or self.goal.id in self.failures

    def needs_trial(self, update: WeightUpdate) -> bool:
        """Whether the engine must show what the release computes before any caller sees it.

        A candidate must. The goal may have landed while no engine could decode, so an engine that wakes or
        starts on it must too.
        """
        is_unknown = update.id != self.goal.id or not self.live
        return is_unknown and update.uri is not None and not self.stays_asleep

    def next_to_prepare(self) -> Staged | None:
        """The weights of the swap that is likely to come next, so that no permit has to wait for this."""
        likely = (self.next_to_swap(), self.goal, self.agent_spec.candidate)
        usable = (each for each in likely if each and self.is_staged(each) and each.id not in self.failures)
        staged = next(
            (self.staged[each.id] for each in usable if self.staged[each.id].digest != self.engine_holds),
            None,
        )
        return staged if staged and staged.digest != self.prepared and self._can_compare(staged) else None

    def next_to_audit(self) -> Staged | None:
        staged = self.staged.get(self.proven.id) if self.proven else None
        return staged if staged and self._can_compare(staged) else None

    def _can_compare(self, staged: Staged) -> bool:
        has_weights = self.engine_holds and WEIGHTS not in self.asleep
        return bool(self.in_rotation and has_weights and self.layout and self.layout.in_place and staged.path)

    def refusal(self) -> tuple[str, str] | None:
        """Why new requests are turned away, if they are."""
        if self.stopping_by and not self.frozen:
            return PAUSED, f"The fleet is {self.agent_spec.state.lower()}."
        if not self.in_rotation:
            return UNAVAILABLE, f"This replica is out of rotation. {self.activity()}"
        return None

    def activity(self) -> str:
        if self.push is None:
            return "Waiting for the operator."
        if self.draining:
            return "Draining."
        if self.swapping:
            return f"Swapping to version {self.swapping.version}."
        if failure := self.failures.get(self.goal.id):
            return f"Cannot reach version {self.goal.version}: {failure.message}"
        if self.layout is None:
            return f"Waiting for the engine to start. {self.engine_note}".strip()
        if not self._has_fleets_revision:
            wanted = self.agent_spec.model_revision or "not chosen yet"
            return f"The engine loaded commit {self.model_revision} of the model. The fleet's is {wanted}."
        return self.staging_note

    def _has_followed(self, *, idle: bool) -> bool:
        if self.agent_spec.asleep:
            is_settled = self.live or WEIGHTS in self.asleep or self.goal.id in self.failures
            return self.asleep == self.agent_spec.asleep and is_settled
        if self.asleep:
            return WEIGHTS not in self.asleep and self.goal.id in self.failures  # it is as awake as it can be
        return self.followed == self.ordered and (idle or self.frozen or not self.stopping_by)

    def agent_status(self, *, idle: bool) -> AgentStatus:
        return AgentStatus(
            push=self.push,
            proven=self.proven,
            in_rotation=self.in_rotation,
            slots=self.layout.slots if self.layout else 0,
            swapping=self.swapping.id if self.swapping else None,
            state=self.agent_spec.state if self._has_followed(idle=idle) else None,
            asleep=self.asleep,
            ranks=self.ranks,
            group=self.group.name if self.group else None,
            group_replicas=self.group.replicas if self.group else 0,
            takes_transfers=bool(self.layout and self.layout.takes_transfers),
            returns_experts=bool(self.layout and self.layout.returns_experts),
            staged={name: staged.digest for name, staged in self.staged.items() if self._is_shared(staged)},
            uploads=self.uploads,
            failures=dict(self.failures),
            last_swap=self.last_swap,
            activity=self.activity(),
            name=self.name,
            model_revision=self.model_revision,
            manifest_formats=(manifest.FORMAT,),
            max_model_len=self.layout.max_model_len if self.layout else 0,
            request_defaults=self.layout.request_defaults if self.layout else RequestDefaults(),
        )
