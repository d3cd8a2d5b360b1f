"""Keeps a fleet's child objects as they should be, and writes only when one is not."""

import base64
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rollout_fleet.api import names
from rollout_fleet.api.meta import Manifest
from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.controller.plan.views import ChildView, Problem
from rollout_fleet.controller.specs.children import Child, build_secret
from rollout_fleet.kube import kinds
from rollout_fleet.kube.client import Kube
from rollout_fleet.kube.errors import KubeError
from rollout_fleet.protocol.target_history import TargetHistory

_RECHECK_SECONDS = 10


class Blocked(Exception):
    """Something that a person may have to mend, and that the fleet's status should show."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.problem = Problem(reason, message)


@contextmanager
def _refusals_shown(kind: kinds.Kind) -> Iterator[None]:
    try:
        yield
    except KubeError as error:
        # A field that is unknown or of the wrong type comes back as a 500.
        is_invalid = error.status in (400, 422) or "failed to create typed patch" in str(error)
        if not (is_invalid or error.status == 403):
            raise
        reason = "InvalidSpec" if is_invalid else "Forbidden"
        raise Blocked(reason, f"Kubernetes refuses the fleet's {kind.name}: {error}") from error


class ChildApplier:
    """Serves one RolloutReplica object. A fleet that is deleted and made again gets a new one."""

    def __init__(self, kube: Kube, fleet: RolloutReplica) -> None:
        self._kube = kube
        self._namespace = fleet.metadata.namespace
        self._name = fleet.metadata.name
        self.uid = fleet.metadata.uid
        self._applied: dict[tuple[str, str], tuple[Manifest, ChildView]] = {}
        self._secrets: dict[str, tuple[str, float]] = {}
        self._claim_template = "", 0.0

    async def token(self, fleet: RolloutReplica, now: float) -> str:
        return await self._secret(fleet, names.token_secret(self._name), names.TOKEN_KEY, now)

    async def api_key(self, fleet: RolloutReplica, now: float) -> str:
        return await self._secret(fleet, names.api_key_secret(self._name), names.API_KEY_KEY, now)

    async def _secret(self, fleet: RolloutReplica, name: str, key: str, now: float) -> str:
        """The operator may not watch Secrets, so it looks again now and then. A deleted one comes back."""
        value, read_at = self._secrets.get(name, ("", 0.0))
        if value and now < read_at + _RECHECK_SECONDS:
            return value
        secret = await self._read_own(kinds.SECRET, name)
        if secret is None:
            child = build_secret(fleet, name, key, value or secrets.token_urlsafe(32))
            with _refusals_shown(child.kind):
                secret = await self._kube.create(child.kind, self._namespace, child.manifest)
        value = base64.b64decode(secret.get("data", {}).get(key, "")).decode(errors="replace").strip()
        if not (value and value.isascii() and value.isprintable()):
            raise Blocked("BadToken", f"Secret {name} has no usable key '{key}'. Delete it to get a new one.")
        self._secrets[name] = value, now
        return value

    async def read_ledger(self) -> TargetHistory:
        name = names.ledger_config_map(self._name)
        config_map = await self._read_own(kinds.CONFIG_MAP, name)
        try:
            return TargetHistory.from_config_map(config_map) if config_map else TargetHistory()
        except ValueError as error:
            advice = "If it is damaged, delete it: the replicas know their target."
            raise Blocked("BadLedger", f"ConfigMap {name} cannot be read: {error}. {advice}") from error

    def is_settled(self, child: Child, seen: Mapping[tuple[str, str], ChildView]) -> bool:
        """Whether the object is as last applied, and its own controller has caught up with it."""
        return self._is_current(child, seen) and seen[child.key].observed

    async def keep(self, child: Child, seen: Mapping[tuple[str, str], ChildView]) -> None:
        if self._is_current(child, seen):
            return
        if child.key not in self._applied:
            await self._read_own(child.kind, child.key[1])
        with _refusals_shown(child.kind):
            result = await self._kube.apply(child.kind, self._namespace, child.manifest)
        self._applied[child.key] = child.manifest, ChildView.of(result)

    async def keep_claim_template(self, child: Child, now: float) -> None:
        """Older clusters have no such kind to watch, so it is looked for now and then."""
        name, looked_at = self._claim_template
        if name == child.key[1] and now < looked_at + _RECHECK_SECONDS:
            return
        try:
            with _refusals_shown(child.kind):
                if await self._read_own(child.kind, child.key[1]) is None:
                    await self._kube.create(child.kind, self._namespace, child.manifest)
        except KubeError as error:
            if error.status != 404:
                raise
            advice = "Sharing GPUs with a trainer takes ResourceClaims, from Kubernetes 1.34 on."
            raise Blocked("InvalidSpec", f"{advice} This cluster has no {child.kind.api_version}.") from error
        self._claim_template = child.key[1], now

    async def pod_creation_problem(self, stateful_set: ChildView) -> Problem | None:
        """A quota or an admission rule that keeps pods from being made shows only in an Event."""
        fields = f"involvedObject.uid={stateful_set.uid}"
        events = await self._kube.list(kinds.EVENT, self._namespace, fields=fields)
        last = max(events, key=lambda event: int(event["metadata"]["resourceVersion"]), default=None)
        return Problem("FailedCreate", last["message"]) if last and last["reason"] == "FailedCreate" else None

    def _is_current(self, child: Child, seen: Mapping[tuple[str, str], ChildView]) -> bool:
        if child.key not in self._applied or child.key not in seen:
            return False
        manifest, applied = self._applied[child.key]
        found = seen[child.key]
        return manifest == child.manifest and (applied.uid, applied.version) == (found.uid, found.version)

    async def _read_own(self, kind: kinds.Kind, name: str) -> Manifest | None:
        """Never lets the fleet take over an object that only happens to have the name."""
        found = await self._kube.get(kind, self._namespace, name)
        if found is None:
            return None
        owners = found["metadata"].get("ownerReferences", ())
        if any(owner["uid"] == self.uid for owner in owners):
            return found
        if any(
            (owner["kind"], owner["name"]) == (kinds.ROLLOUT_REPLICA.name, self._name) for owner in owners
        ):
            raise Blocked("Starting", f"Waiting for {kind.name} {name} of a deleted fleet to go.")
        raise Blocked("NameTaken", f"{kind.name} {name} is not this fleet's. Remove it, or rename the fleet.")
