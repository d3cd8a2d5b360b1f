"""Reads a pod, and says in words why it is not running."""

import re
from datetime import datetime

from yarl import URL

from rollout_fleet.api.meta import COMPONENT_LABEL, REPLICA, Manifest
from rollout_fleet.controller.plan.views import PodView, Problem, read_owner
from rollout_fleet.controller.specs.children import (
    MODEL_COMMIT_ANNOTATION,
    MODEL_REVISION_ANNOTATION,
    SPEC_HASH_ANNOTATION,
)
from rollout_fleet.protocol.replica import AGENT_PORT
from rollout_fleet.runtime.logs import hide_secrets

_ORDINARY_WAITS = ("PodInitializing", "ContainerCreating", "CrashLoopBackOff")
_ERROR_LINE = re.compile(r"\b(\w+(Error|Exception)|error): .*")
_PYDANTIC_CAUSE = re.compile(r"(Value error|Assertion failed), (.*?)( \[type=.*)?$", re.MULTILINE)
_MAX_CHARACTERS = 600
_FAILURES = {"engine": "EngineFailed", "trainer": "TrainerFailed"}


def read_pod(pod: Manifest) -> PodView:
    metadata, status = pod["metadata"], pod.get("status", {})
    annotations = metadata.get("annotations", {})
    conditions = {condition["type"]: condition for condition in status.get("conditions", ())}
    ready = conditions.get("Ready", {}).get("status") == "True"
    return PodView(
        name=metadata["name"],
        uid=metadata["uid"],
        is_replica=metadata["labels"].get(COMPONENT_LABEL) == REPLICA,
        agent_url=str(URL.build(scheme="http", host=ip, port=AGENT_PORT))
        if (ip := status.get("podIP"))
        else None,
        ready=ready,
        terminating="deletionTimestamp" in metadata,
        spec_hash=annotations.get(SPEC_HASH_ANNOTATION, ""),
        problem=None if ready else _find_problem(metadata["name"], status, conditions),
        revision=metadata["labels"].get("controller-revision-hash", ""),
        created=_seconds(metadata.get("creationTimestamp")) or 0,
        due=_seconds(metadata.get("deletionTimestamp")),
        node=pod.get("spec", {}).get("nodeName", ""),
        owner=read_owner(metadata),
        model_revision=annotations.get(MODEL_REVISION_ANNOTATION, ""),
        model_commit=annotations.get(MODEL_COMMIT_ANNOTATION),
    )


def _seconds(timestamp: str | None) -> float | None:
    return datetime.fromisoformat(timestamp).timestamp() if timestamp else None


def _find_problem(name: str, status: Manifest, conditions: dict[str, Manifest]) -> Problem | None:
    scheduled = conditions.get("PodScheduled", {})
    if scheduled.get("status") == "False":
        return Problem("Unschedulable", f"Pod {name} cannot be scheduled: {scheduled.get('message', '')}")
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        where = f"Container {container['name']} of pod {name}"
        waiting = container.get("state", {}).get("waiting", {})
        if waiting.get("reason") not in (None, *_ORDINARY_WAITS):
            return Problem(waiting["reason"], f"{where} cannot start: {waiting.get('message', '')}")
        ended = container.get("state", {}).get("terminated") or container.get("lastState", {}).get(
            "terminated"
        )
        if ended and ended.get("exitCode") and not container.get("ready"):
            reason = _FAILURES.get(container["name"], "ContainerFailed")
            return Problem(reason, f"{where} exited with code {ended['exitCode']}: {_cause(ended)}")
    return None


def _cause(ended: Manifest) -> str:
    """The message is the plugin's one line, or else the last lines of the container's log."""
    if ended.get("reason") == "OOMKilled":
        return "it ran out of memory. Raise its memory limit in spec.podTemplate."
    message = hide_secrets(ended.get("message", ""))
    if match := _PYDANTIC_CAUSE.search(message):
        return match[2][:_MAX_CHARACTERS]
    errors = [match[0] for match in _ERROR_LINE.finditer(message)]
    return errors[-1][:_MAX_CHARACTERS] if errors else "see its log."
