"""Finds or starts the actor of a name, and reaches its ledger and its folder."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import numpy as np
import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollout_fleet.queue.backend import PAYLOADS
from rollout_fleet.queue.errors import QueueError
from rollout_fleet.queue.index.sqlite.database import QueueIndex
from rollout_fleet.queue.storage.arrays import Buffer
from rollout_fleet.queue.storage.stores import FolderStore, Span, Store
from rollout_fleet.runtime import clock

P = ParamSpec("P")
T = TypeVar("T")

NAMESPACE = "rollout-fleet"
MAX_CALLS = 100_000
"""That an actor has under way at once, waiting ones included."""
_END_SECONDS = 30


class ActorBackend:
    def __init__(self, name: str, actor: Any) -> None:
        self._name, self._actor = name, actor
        self._node, self._folder = self.call("place")

    @classmethod
    def find(
        cls, name: str, kind: type, folder: str | os.PathLike[str] | None, *more: object
    ) -> "ActorBackend":
        """Ray's registry of names settles a race, so all who ask at once get the one actor."""
        if not ray.is_initialized():
            raise QueueError(f"Call ray.init() before asking for {name}.")
        if folder is None:
            if not (actor := _look_up(name)):
                raise QueueError(f"This Ray cluster has no {name}. To start it, give its folder too.")
            return cls(name, actor)
        path = str(Path(folder).resolve())
        # Another machine would have an empty folder at that path, so the actor stays on this one.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        remote: Any = ray.remote(kind)
        actor = remote.options(
            name=name,
            namespace=NAMESPACE,
            get_if_exists=True,
            lifetime="detached",
            max_restarts=-1,
            max_task_retries=-1,
            max_concurrency=MAX_CALLS,
            num_cpus=0,
            enable_task_events=False,
            scheduling_strategy=here,
        ).remote(path, *more)
        backend = cls(name, actor)
        if backend._folder != path:
            raise ValueError(
                f"{name} has the folder {backend._folder}, not {path}. Choose another name, or open it by "
                "its name alone and call close(delete=True)."
            )
        return backend

    @property
    def store(self) -> Store:
        """On the actor's own node, values need not pass through it."""
        folder = Path(self._folder) / PAYLOADS
        is_near = ray.is_initialized() and ray.get_runtime_context().get_node_id() == self._node
        return FolderStore(folder) if is_near and os.access(folder, os.W_OK) else ActorStore(self)

    def call(self, method: str, *args: object) -> Any:
        """Ray sends a call again if the actor dies under it, and holds it while the actor restarts."""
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
        """Deleting returns once the name is free."""
        if delete:
            self.call("end")
            ray.kill(self._actor, no_restart=True)
            deadline = clock.monotonic() + _END_SECONDS
            while _look_up(self._name) == self._actor and clock.monotonic() < deadline:
                clock.sleep(0.01)


class ActorStore:
    """The actor's folder, from any machine."""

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


def _look_up(name: str) -> Any:
    try:
        return ray.get_actor(name, NAMESPACE)
    except ValueError:
        return None
