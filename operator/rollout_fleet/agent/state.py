"""What an agent knows, and what follows from it. Nothing here does I/O."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from rollout_fleet.agent.staging import Staged
from rollout_fleet.api.rollout_replica import FleetState, PausePolicy
from rollout_fleet.protocol.engine import Layout
from rollout_fleet.protocol.http import PAUSED, UNAVAILABLE
from rollout_fleet.protocol.replica import Directive, Failure, Push, Release, Report, SwapRecord


@dataclass
class ReplicaState:
    push: Push | None = None
    """None until the operator has spoken. Until then the target is unknown, and nothing is served."""
    proven: Release | None = None
    staged: dict[str, Staged] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)
    last_swap: SwapRecord | None = None
    kept_swaps: int = 0
    """How many swaps have left running requests their KV."""
    uploads: tuple[str, ...] = ()
    staging_note: str = ""
    engine_note: str = ""

    # These describe the present engine process, and go back to their defaults with it.
    layout: Layout | None = None
    engine_holds: str | None = None
    live: bool = False
    """Whether the engine has proven `proven` and carries its label."""
    swapping: Release | None = None
    followed: tuple[FleetState, PausePolicy] | None = None
    """The state that the engine and its running requests were last brought to."""
    prepared: str | None = None
    """The digest that the live parameters have been compared with since they were last written."""
    draining: bool = False

    @property
    def directive(self) -> Directive:
        return self.push.directive if self.push else Directive()

    @property
    def ordered(self) -> tuple[FleetState, PausePolicy]:
        return self.directive.state, self.directive.pause_policy

    @property
    def frozen(self) -> bool:
        return self.ordered == (FleetState.PAUSED, PausePolicy.KEEP)

    @property
    def halted(self) -> bool:
        """Whether running requests are to make no more tokens."""
        return (
            self.directive.state is FleetState.PAUSED and self.directive.pause_policy is not PausePolicy.DRAIN
        )

    @property
    def goal(self) -> Release:
        """What a new engine must load. It is never older than what this replica has served."""
        target = self.directive.target
        is_current = self.proven and self.proven.version >= target.version and not self._contradicts_target
        return self.proven if self.proven and is_current else target

    @property
    def _contradicts_target(self) -> bool:
        """It proved other contents under the target's version, while cut off from the operator."""
        target, proven = self.directive.target, self.proven
        return (
            proven is not None
            and proven.version == target.version
            and target.digest not in (None, proven.digest)
        )

    @property
    def in_rotation(self) -> bool:
        if not self.live or self.draining or self.proven is None or self._contradicts_target:
            return False
        return self.proven.version >= self.directive.floor and self.goal.id not in self.failures

    def accept(self, push: Push) -> None:
        """Ignores a late or doubled push, and never lets the target or the floor go back."""
        if self.push and push.sequence <= self.push.sequence:
            return
        new, old = push.directive, self.directive
        target = max(new.target, old.target, key=lambda release: release.version)
        self.push = Push(push.sequence, replace(new, target=target, floor=max(new.floor, old.floor)))
        if old.candidate and old.candidate.id == target.id:
            self.failures.pop(target.id, None)  # another replica has proven it, so try again

    def forget_engine(self, why: str) -> None:
        self.layout = self.engine_holds = self.swapping = self.followed = self.prepared = None
        self.live = self.draining = False
        self.engine_note = why
        # The fault may lie in a staged file, so each is verified again before a new engine loads it.
        self.staged.clear()

    def wanted(self) -> list[Release]:
        """The releases whose staged copies are worth having, the most urgent first."""
        releases = (self.goal, self.directive.candidate, self.proven, self.swapping)
        return [release for release in releases if release] if self.push else []

    def is_withdrawn(self, release: Release) -> bool:
        return release.version > self.goal.version and release.id not in {each.id for each in self.wanted()}

    def is_staged(self, release: Release) -> bool:
        staged = self.staged.get(release.id)
        return staged is not None and release.digest in (None, staged.digest)

    def unprovable(self, release: Release) -> Failure | None:
        """The base model needs no proof beyond vLLM's own cold start."""
        if self.layout is None or self.layout.unprovable is None or release.uri is None:
            return None
        return Failure("Unprovable", f"This engine's weights cannot be swapped: {self.layout.unprovable}.")

    def next_to_stage(self) -> Release | None:
        if self.push is None:
            return None
        candidate = self.directive.candidate if self.layout else None
        for release in (self.goal, candidate):
            if release and not self.is_staged(release) and release.id not in self.failures:
                return release
        return None

    def next_to_swap(self) -> Release | None:
        if self.push is None or self.draining:
            return None
        goal, candidate, permit = self.goal, self.directive.candidate, self.directive.permit
        allowed = []
        if candidate and permit == candidate.id and candidate.version > goal.version:
            allowed.append(candidate)
        if not self.live or (goal != self.proven and (permit == goal.id or not self.in_rotation)):
            allowed.append(goal)
        return next((each for each in allowed if self.is_staged(each) and each.id not in self.failures), None)

    def next_to_prepare(self) -> Staged | None:
        """The weights of the swap that is likely to come next, so that no permit has to wait for this."""
        likely = (self.next_to_swap(), self.goal, self.directive.candidate)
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
        return bool(self.in_rotation and self.layout and self.layout.in_place and staged.path)

    def refusal(self) -> tuple[str, str] | None:
        """Why new requests are turned away, if they are."""
        if self.directive.state is FleetState.PAUSED and not self.frozen:
            return PAUSED, "The fleet is paused."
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
        return self.staging_note

    def report(self, *, idle: bool) -> Report:
        emptying = self.directive.state is FleetState.PAUSED and not self.frozen and not idle
        return Report(
            push=self.push,
            proven=self.proven,
            in_rotation=self.in_rotation,
            slots=self.layout.slots if self.layout else 0,
            swapping=self.swapping.id if self.swapping else None,
            state=self.directive.state if self.followed == self.ordered and not emptying else None,
            staged={release_id: staged.digest for release_id, staged in self.staged.items()},
            uploads=self.uploads,
            failures=dict(self.failures),
            last_swap=self.last_swap,
            activity=self.activity(),
        )
