"""Reaches a queue's index and folder through the named Ray actor that has them open."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import numpy as np
import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollout_fleet.queue.backend import PAYLOADS_FOLDER
from rollout_fleet.queue.errors import QueueError
from rollout_fleet.queue.index.sqlite.database import QueueIndex
from rollout_fleet.queue.storage.arrays import Buffer
from rollout_fleet.queue.storage.stores import FolderStore, Span, Store
from rollout_fleet.runtime import clock

P = ParamSpec("P")
T = TypeVar("T")

NAMESPACE = "rollout-fleet"
_MAX_CONCURRENT_CALLS = 100_000
"""The most calls that an actor has under way at once. Every reader that waits is one."""
_DELETE_SECONDS = 30
_POLL_SECONDS = 0.01


class ActorBackend:
    """The `QueueBackend` whose operations run in a `QueueActor`."""

    def __init__(self, name: str, actor: Any) -> None:
        self._name = name
        self._actor = actor
        self._node, self._folder = self.call("location")

    @classmethod
    def find(
        cls, name: str, actor_class: type, folder: str | os.PathLike[str] | None, *arguments: object
    ) -> "ActorBackend":
        """Returns the backend for the actor of that name. Given a folder, it starts one if there is none."""
        if not ray.is_initialized():
            raise QueueError(f"Call ray.init() before asking for {name}.")
        if folder is None:
            actor = _look_up(name)
            if not actor:
                raise QueueError(f"This Ray cluster has no {name}. To start it, give its folder too.")
            return cls(name, actor)
        path = str(Path(folder).resolve())
        backend = cls(name, _get_or_start(name, actor_class, path, *arguments))
        if backend._folder != path:
            raise ValueError(
                f"{name} has the folder {backend._folder}, not {path}. Choose another name, or open it by "
                "its name alone and call close(delete=True)."
            )
        return backend

    @property
    def store(self) -> Store:
        """The actor's folder. On the actor's own node it is opened directly, so no value passes through."""
        folder = Path(self._folder) / PAYLOADS_FOLDER
        is_same_node = ray.is_initialized() and ray.get_runtime_context().get_node_id() == self._node
        return FolderStore(folder) if is_same_node and os.access(folder, os.W_OK) else ActorStore(self)

    def call(self, method: str, *args: object) -> Any:
        """Calls the actor's method. If the actor dies, Ray sends the call again once it has restarted."""
        if not ray.is_initialized():
            raise QueueError(f"This process has left the Ray cluster of {self._name}.")
        try:
            return ray.get(getattr(self._actor, method).remote(*args))
        except RayTaskError as error:
            raise error.cause from error
        except RayError as error:
            raise QueueError(f"The actor {self._name} was deleted, or cannot run: {error}") from None

    def run(self, operation: Callable[Concatenate[QueueIndex, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return cast(T, self.call("run", operation, args, kwargs))

    def wait(self, changes: int, seconds: float) -> None:
        self.call("wait", changes, seconds)

    def close(self, delete: bool) -> None:
        """With `delete`, it ends the actor and returns once the name is free."""
        if delete:
            self.call("delete_queue")
            ray.kill(self._actor, no_restart=True)
            deadline = clock.monotonic() + _DELETE_SECONDS
            while _look_up(self._name) == self._actor and clock.monotonic() < deadline:
                clock.sleep(_POLL_SECONDS)


class ActorStore:
    """The store in the actor's folder, for a process on another machine."""

    kind = FolderStore.kind
    chunk_bytes = FolderStore.chunk_bytes

    def __init__(self, backend: ActorBackend) -> None:
        self._backend = backend

    def write(self, chunks: Mapping[str, Buffer]) -> None:
        self._backend.call("write", {name: np.frombuffer(data, np.uint8) for name, data in chunks.items()})

    def read(self, spans: Sequence[Span]) -> list[Buffer | None]:
        return [None if data is None else data.data for data in self._backend.call("read", spans)]

    def delete(self, chunks: Sequence[str]) -> None:
        self._backend.call("delete", chunks)


def _get_or_start(name: str, actor_class: type, *arguments: object) -> Any:
    """Returns the named actor. Ray's registry of names settles a race, so all callers get the same one."""
    # Another machine would have an empty folder at that path, so the actor stays on this one.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    remote: Any = ray.remote(actor_class)
    return remote.options(
        name=name,
        namespace=NAMESPACE,
        get_if_exists=True,
        lifetime="detached",
        max_restarts=-1,
        max_task_retries=-1,
        max_concurrency=_MAX_CONCURRENT_CALLS,
        num_cpus=0,
        enable_task_events=False,
        scheduling_strategy=here,
    ).remote(*arguments)


def _look_up(name: str) -> Any:
    try:
        return ray.get_actor(name, NAMESPACE)
    except ValueError:
        return None
