"""Reads a rank's own tiles of the tensors that a host copy leaves out."""

import http.client
import selectors
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from rollout_fleet.plugin.worker.proof.live_tiles import LiveTile
from rollout_fleet.tensors.dtypes import Bits
from rollout_fleet.tensors.heap import allocate_pages
from rollout_fleet.tensors.host_copy import INDEX_DTYPE, map_file
from rollout_fleet.tensors.streamed import TILE_PATH, Streamed, TileRequest

_READ_SECONDS = 300
"""How long the agent may take for one band. It may first have to try the store, and then each peer."""
_STOP_POLL_SECONDS = 0.05


class StreamFailed(Exception):
    """The agent could not give a tile's values."""


class StepRun(NamedTuple):
    """Some of a tile's steps, as views of the agent's file."""

    start: int
    """The index in the tile from which `indices` count."""
    indices: Bits
    steps: Bits


class StreamedTensors:
    """The streamed tensors of the version whose record is at `path`. A whole copy has none."""

    def __init__(self, path: Path, streamed: Streamed | None) -> None:
        self._digest = path.stem
        self._folder = path.parent
        self._streamed = streamed or Streamed({}, "")
        self._band_buffer: Bits = np.empty(0, np.uint8)
        self.tensor_specs = self._streamed.tensor_specs
        self.parent = self._streamed.steps.parent if self._streamed.steps else None
        """The digest of the weights that `steps` apply to."""

    def steps(self, own: LiveTile) -> Iterator[StepRun]:
        assert self._streamed.steps
        dtype = f"<u{own.live.element_size()}"
        for run in self._streamed.steps.tensors.get(own.tensor, ()):
            if run.tile == own.tile:
                indices = np.frombuffer(self._file, INDEX_DTYPE, run.count, run.indices_offset)
                yield StepRun(
                    run.start, indices, np.frombuffer(self._file, dtype, run.count, run.steps_offset)
                )

    def read(self, band: LiveTile, stop: threading.Event | None = None) -> torch.Tensor:
        """Returns the values that belong in `band.live`, in host memory. Nothing has checked them yet.

        They are valid until the next read. It gives up as soon as `stop` is set, since the engine stands
        still while it waits for a job to end.
        """
        if len(self._band_buffer) < band.live.nbytes:
            self._band_buffer = allocate_pages(band.live.nbytes)
        values = self._band_buffer[: band.live.nbytes]
        request = msgspec.json.encode(TileRequest(self._digest, band.tensor, band.tile))
        try:
            with closing(_UnixConnection(self._streamed.socket)) as connection:
                connection.request("POST", TILE_PATH, request)
                _wait_for_answer(connection.sock, stop or threading.Event())
                response = connection.getresponse()
                if response.status != 200:
                    raise OSError(response.read().decode(errors="replace"))
                if response.readinto(values.data) != len(values):
                    raise OSError("the agent's answer is cut short")
        except (OSError, http.client.HTTPException) as error:
            raise StreamFailed(f"tensor {band.tensor} could not be streamed: {error}") from error
        return torch.from_numpy(values).view(band.live.dtype).view(band.live.shape)

    @cached_property
    def _file(self) -> Bits:
        assert self._streamed.steps
        return map_file(self._folder / self._streamed.steps.file)


def _wait_for_answer(connection: socket.socket, stop: threading.Event) -> None:
    deadline = time.monotonic() + _READ_SECONDS
    with selectors.DefaultSelector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        while not selector.select(_STOP_POLL_SECONDS):
            if stop.is_set() or time.monotonic() > deadline:
                raise TimeoutError("the agent has not answered")


class _UnixConnection(http.client.HTTPConnection):
    def __init__(self, path: str) -> None:
        super().__init__("agent")
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(_READ_SECONDS)
        self.sock.connect(self._path)
