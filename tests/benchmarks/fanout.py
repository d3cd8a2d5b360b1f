"""Measures how much a fleet reads from its store."""

import asyncio
import os
import tempfile
from pathlib import Path
from unittest import mock

from rollout_fleet.controller.plan.peer_plan import plan_peers
from rollout_fleet.controller.plan.views import PodView, ReplicaView
from rollout_fleet.protocol.engine import Layout
from rollout_fleet.protocol.replica import BASE_UPDATE
from rollout_fleet.weights.store.paths import folder_at, open_store
from tests.benchmarks.support import checkpoints
from tests.benchmarks.support.samples import Samples
from tests.benchmarks.support.size import sized
from tests.support.rig import Rig
from tests.support.servers import s3

AGENTS = sized(16, tiny=3)
METHOD = (
    f"{checkpoints.METHOD} {AGENTS} real agents in one process, with simulated engines and the operator's "
    "plan of peers, stage the first checkpoint in full and the others as deltas. The store is SeaweedFS, "
    "behind a proxy that counts the bytes of its answers. The figure is the highest, over the versions, of "
    "those bytes against the version's size in the store."
)


async def measure(folder, s3_url, samples):
    states = checkpoints.load_checkpoints()
    names = frozenset(states[0])
    layout = Layout(
        {name: tuple(each.shape) for name, each in states[0].items()}, names, names, in_place=True
    )
    async with Rig(folder, patience=600, store_uri=s3.STORE) as rig:
        store, proxy = open_store(s3.STORE), s3.CountingProxy(rig.session, s3_url)
        # The agents open the store later than the publisher did, and so only they go through the proxy.
        os.environ["AWS_ENDPOINT"] = (await rig.serve(proxy.build_app())).url
        views = []
        for index in range(AGENTS):
            replica = await rig.add_replica(layout=layout)
            views.append(
                ReplicaView(
                    PodView(f"pod-{index}", str(index), agent_url=f"http://127.0.1.{index}:8080"),
                    await replica.agent_status(),
                )
            )
        urls = {
            view.pod.agent_url: replica.server.url for view, replica in zip(views, rig.replicas, strict=True)
        }
        for uid, peers in plan_peers(views, BASE_UPDATE, None).items():
            await rig.replicas[int(uid)].direct(peers=tuple(urls[peer] for peer in peers))

        for number, state in enumerate(states):
            update = await rig.write(state, number)
            proxy.bytes_read = 0
            with samples.timing("staging_seconds"):
                agent_statuses = await asyncio.gather(*(replica.offer(update) for replica in rig.replicas))
            assert all(agent_status.staged.get(update.id) == update.digest for agent_status in agent_statuses)
            written = folder_at(store, update.uri)
            samples["store_reads_per_copy"].append(proxy.bytes_read / sum(map(written.size, written.names())))
            await asyncio.gather(*(replica.swap(update) for replica in rig.replicas))


def run():
    samples = Samples()
    with (
        tempfile.TemporaryDirectory() as server,
        tempfile.TemporaryDirectory() as folder,
        s3.running_s3(Path(server)) as url,
        mock.patch.dict(os.environ, s3.variables(url)),
    ):
        asyncio.run(measure(Path(folder), url, samples))
    return {
        "figures": {"store_reads_per_copy": max(samples["store_reads_per_copy"])},
        "method": METHOD,
        "samples": samples,
    }
