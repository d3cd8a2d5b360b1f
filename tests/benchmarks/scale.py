"""Measures one operator and a real API server with up to 1,000 real agents around simulated engines."""

import asyncio
import base64
import contextlib
import os
import re
import statistics
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import aiohttp
import msgspec
import uvloop

from rollout_fleet.client.publish.options import TTL_SECONDS
from rollout_fleet.kube import kinds
from rollout_fleet.kube.client import Kube
from rollout_fleet.runtime.open_files import allow_open_files
from tests.benchmarks.support.agent_host import HEALTH_SECONDS, AgentHost
from tests.benchmarks.support.size import sized
from tests.control_plane.installation import Installation
from tests.support.kubectl import RUNNING, fleet_manifest, sync_manifest
from tests.support.models.toy_tokens import fingerprint
from tests.support.models.toy_weights import save_toy, toy_tensors
from tests.support.processes import loopback_address
from tests.support.servers.control_plane import control_plane
from tests.support.waiting import soon

NAMESPACE = "scale"
SYNCS = sized({8: 100, 100: 15, 1000: 9}, tiny={1: 1, 2: 1, 3: 1})
"""How many syncs are timed at each number of replicas."""
LONG_RUN = sized((500, 5000), tiny=(2, 4))
IDLE_SECONDS = sized(35, tiny=0)
"""The idle time is longer than a watch, and than three of the operator's idle passes."""
SETTLE_SECONDS = 0.3
"""The wait before each timing lets the agents delete the last sync's files."""
HOSTS = 2
_WRITES = tuple(f'verb="{verb}"' for verb in ("POST", "PUT", "PATCH", "APPLY", "DELETE"))
_UNCOUNTED = re.compile('resource="leases"|code="422".*resource="endpoints"')
"""Kubernetes keeps trying to put the pods' loopback addresses into Endpoints, and refuses itself."""


class GrowingFleet:
    def __init__(self, kube, installation, folder, cleanup, ttl):
        self._ttl = ttl
        self._kube = kube
        self._installation = installation
        self._folder = folder
        self._cleanup = cleanup
        self._store = f"file://{folder}/store"
        self._network = loopback_address().split(".")[1]
        self._hosts = []
        self._size = 0
        self.version = 0

    async def start(self):
        session = await self._cleanup.enter_async_context(aiohttp.ClientSession())
        for number in range(HOSTS):
            self._hosts.append(AgentHost(session, self._folder / f"host-{number}.log"))
            self._cleanup.callback(self._hosts[-1].process.kill)
        await asyncio.gather(*(host.await_start() for host in self._hosts))
        for seed in (0, 1):
            save_toy(self._folder / f"store/{seed}", seed + 1)
        manifest = fleet_manifest(
            weightStore={"uri": self._store, "claimName": "weights"},
            podTemplate={"spec": {"schedulerName": "none"}},
        )
        await self._kube.create(kinds.ROLLOUT_REPLICA, NAMESPACE, manifest)
        secret = await soon(partial(self._kube.get, kinds.SECRET, NAMESPACE, "policy-token"), 60, 0.1)
        self._token = base64.b64decode(secret["data"]["token"]).decode()
        self._events = {
            namespace: await self._cleanup.enter_async_context(self._watching(namespace))
            for namespace in (NAMESPACE, "default")
        }

    async def grow_to(self, size):
        async def is_ready():
            fleet = await self._kube.get(kinds.ROLLOUT_REPLICA, NAMESPACE, "policy")
            stateful_set = await self._kube.get(kinds.STATEFUL_SET, NAMESPACE, "policy")
            return (
                fleet.get("status", {}).get("readyReplicas")
                == stateful_set["status"].get("availableReplicas")
                == size
            )

        await self._kube.patch(kinds.ROLLOUT_REPLICA, NAMESPACE, "policy", {"spec": {"replicas": size}})
        for index in range(self._size, size):
            name, address = f"policy-{index}", f"127.{self._network}.{index // 250 + 1}.{index % 250 + 1}"
            (stage := self._folder / name).mkdir()
            await self._hosts[index % HOSTS].add_replica(address, stage, self._store, self._token)
            await soon(partial(self._kube.get, kinds.POD, NAMESPACE, name), 300, 0.1)
            status = {"metadata": {"name": name}, "status": RUNNING | {"podIP": address}}
            await self._kube.apply(kinds.POD, NAMESPACE, status, "status")
        self._size = size
        await soon(is_ready, 600, 0.5)
        await self.sync()

    async def sync(self):
        """Returns the seconds from creating a WeightSync until a watch shows it complete."""
        self.version += 1
        seconds = await self._create(
            NAMESPACE, lambda sync: sync.get("status", {}).get("phase") == "Complete"
        )
        wanted = fingerprint(toy_tensors(self.version % 2 + 1))
        assert [each for host in self._hosts for each in await host.weights()] == [wanted] * self._size
        return seconds

    async def round_trip(self):
        """Returns the seconds until a watch shows the same write, in a namespace where no operator looks."""
        return await self._create("default", lambda _: True)

    async def writes(self):
        """Returns the API server's count of all clients' writes by kind, once the last sync is deleted."""
        await soon(self._has_no_syncs, 60, 0.5)
        page = await asyncio.to_thread(self._installation.kubectl, "get", "--raw", "/metrics")
        lines = (line for line in page.stdout.splitlines() if line.startswith("apiserver_request_total"))
        counts = (line.rpartition(" ") for line in lines if any(verb in line for verb in _WRITES))
        return Counter({series: float(count) for series, _, count in counts if not _UNCOUNTED.search(series)})

    def operator_mb(self, field):
        status = Path(f"/proc/{self._installation.operator.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) / 1024

    async def _has_no_syncs(self):
        return not await self._kube.list(kinds.WEIGHT_SYNC, NAMESPACE)

    async def _create(self, namespace, is_done):
        uri = f"{self._store}/{self.version % 2}"
        manifest = sync_manifest(self.version, uri, ttlSecondsAfterFinished=self._ttl)

        async def arrival():
            while True:
                at, sync = await self._events[namespace].get()
                if sync["spec"]["version"] == self.version and is_done(sync):
                    return at

        started = time.perf_counter()
        await self._kube.create(kinds.WEIGHT_SYNC, namespace, manifest)
        return await asyncio.wait_for(arrival(), 300) - started

    @contextlib.asynccontextmanager
    async def _watching(self, namespace):
        async def follow():
            query = {"watch": "true", "timeoutSeconds": "7200"}
            async with self._kube.session.request(
                "GET", kinds.WEIGHT_SYNC.path(namespace), query, timeout=7200
            ) as watch:
                async for line in watch.content:
                    events.put_nowait((time.perf_counter(), msgspec.json.decode(line)["object"]))

        events = asyncio.Queue()
        following = asyncio.create_task(follow())
        yield events
        following.cancel()


@contextlib.asynccontextmanager
async def new_fleet(folder, ttl=TTL_SECONDS):
    """Yields a fleet that has a control plane and an operator of its own."""
    async with contextlib.AsyncExitStack() as cleanup:
        admin = cleanup.enter_context(control_plane(folder / "plane"))
        cleanup.enter_context(mock.patch.dict(os.environ, admin.environment))
        installation = cleanup.enter_context(Installation(admin, NAMESPACE, folder, "singleNamespace=true"))
        kube = await Kube.connect()
        cleanup.push_async_callback(kube.close)
        fleet = GrowingFleet(kube, installation, folder, cleanup, ttl)
        await fleet.start()
        yield fleet


async def measure_sizes(folder):
    seconds, round_trips = {}, []
    async with new_fleet(folder, ttl=1) as fleet:  # so that the count of writes has each sync's deletion
        for size, count in SYNCS.items():
            await fleet.grow_to(size)
            seconds[size], writes = [], await fleet.writes()
            for _ in range(count):
                await asyncio.sleep(SETTLE_SECONDS + size / 500)
                seconds[size].append(await fleet.sync())
                if size == min(SYNCS):
                    await asyncio.sleep(SETTLE_SECONDS)
                    round_trips.append(await fleet.round_trip())
            print(f"{size} replicas: {statistics.median(seconds[size]):.3f} s for a sync", flush=True)
        busy = await fleet.writes()
        await asyncio.sleep(IDLE_SECONDS)
        in_syncs, idle = busy - writes, await fleet.writes() - busy
        small, medium, large = map(statistics.median, seconds.values())
        figures = {
            "sync_vs_api_round_trip": small / statistics.median(round_trips),
            "time_growth_at_10x": large / medium,
            "api_writes_per_sync": in_syncs.total() / count,
            "idle_api_writes": idle.total(),
            "operator_memory_mb": fleet.operator_mb("VmHWM"),
        }
    samples = {"sync_seconds": seconds, "round_trip_seconds": round_trips}
    return figures, samples | {"writes_in_syncs": in_syncs, "idle_writes": idle}


async def measure_long_run(folder):
    async with new_fleet(folder) as fleet:
        await fleet.grow_to(1)
        memory = {}
        for mark in LONG_RUN:
            while fleet.version < mark:
                await fleet.sync()
            memory[mark] = fleet.operator_mb("VmRSS")
    return {"memory_growth": memory[LONG_RUN[1]] / memory[LONG_RUN[0]]}, {"operator_mb_after_syncs": memory}


def run():
    allow_open_files(2**20)
    with tempfile.TemporaryDirectory() as folder:
        figures, samples = uvloop.run(measure_sizes(Path(folder, "sizes")))
        print(figures, flush=True)
        growth, memory = uvloop.run(measure_long_run(Path(folder, "long-run")))
    method = {
        "agent_processes": HOSTS,
        "garbage_collection": "as in the operator",
        "health_check_seconds": HEALTH_SECONDS,
        "replicas_in_long_run": 1,
    }
    return {"engine": "simulated", "method": method, "figures": figures | growth, "samples": samples | memory}
