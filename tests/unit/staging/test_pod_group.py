"""A replica of several pods: their launchers, their agents, and the operator's view of them."""

import asyncio

import pytest

from rollout_fleet.agent.multinode.follower import build_follower
from rollout_fleet.agent.multinode.follower_copier import REACH_SECONDS
from rollout_fleet.api.rollout_replica import RolloutReplicaSpec
from rollout_fleet.controller.plan.update_plan import plan_replacements
from rollout_fleet.controller.plan.views import PodView, ReplicaView
from rollout_fleet.plugin import launch
from rollout_fleet.protocol.http import bearer
from rollout_fleet.protocol.keys import derive_drain_key
from rollout_fleet.protocol.pod_group import NodeRank
from rollout_fleet.protocol.replica import DRAIN_PATH, READY_PATH
from tests.support.generating import start_generating
from tests.support.models.toy_weights import load_staged, toy_tensors
from tests.support.processes import free_port
from tests.support.rig import TOKEN
from tests.support.waiting import soon


@pytest.fixture
async def launcher(tmp_path, monkeypatch):
    """Its engine writes its flags into a file, and ends when that is removed."""
    monkeypatch.setattr(launch, "BEAT_SECONDS", 0.05)
    port, tasks = free_port(), []
    script = 'echo "$@" > "$0.draft"; mv "$0.draft" "$0"; while [ -e "$0" ]; do sleep 0.02; done'

    def start(pod):
        command = ["sh", "-c", script, tmp_path / pod]
        tasks.append(asyncio.create_task(launch.launch(command, NodeRank.of(pod, 3), "127.0.0.1", port)))
        return tasks[-1]

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def test_engines_start_once_all_pods_are_there_and_end_when_one_does(launcher, tmp_path):
    launchers, stranger = [launcher("policy-3"), launcher("policy-5")], launcher("policy-1")
    await asyncio.sleep(0.2)
    assert not list(tmp_path.iterdir())
    launchers.append(launcher("policy-4"))
    await soon(lambda: all((tmp_path / f"policy-{index}").exists() for index in (3, 4, 5)))

    shared = "--master-addr=127.0.0.1 --seed=1"
    assert (tmp_path / "policy-3").read_text() == f"--nnodes=3 --node-rank=0 {shared}\n"
    assert (tmp_path / "policy-5").read_text().startswith(f"--nnodes=3 --node-rank=2 {shared} --headless")
    (tmp_path / "policy-4").unlink()
    assert (await asyncio.wait_for(asyncio.gather(*launchers), 10), stranger.done()) == ([1, 1, 1], False)


async def test_a_follower_that_falls_silent_ends_the_leader(monkeypatch):
    monkeypatch.setattr(launch, "SILENCE_SECONDS", 0.3)
    command, port = ["sh", "-c", "exec sleep 60"], free_port()
    leader = asyncio.create_task(launch.launch(command, NodeRank.of("policy-0", 2), "", port))
    await asyncio.sleep(0.1)
    _, follower = await asyncio.open_connection("127.0.0.1", port)
    follower.write(b"policy-1\n")

    assert await asyncio.wait_for(leader, 10) == 1
    follower.close()


@pytest.fixture
async def replica(rig, tmp_path):
    followers, stage = ["not known yet"], tmp_path / "follower"
    stage.mkdir()
    leader = await rig.add_replica(followers=followers)
    leader.follower = await rig.serve(
        build_follower(leader=leader.server.url, stage=stage, store=None, token=TOKEN)
    )
    followers[:], leader.copies = [leader.follower.url], stage / "copies"
    return leader


@pytest.mark.virtual_time
async def test_a_version_is_staged_only_once_the_follower_has_it_too(replica, save_weights):
    for seed in (1, 2, 3):
        digest = (await replica.swap(save_weights(seed))).proven.digest
        copied = load_staged(replica.copies / f"{digest}.json")
        assert all((copied[name] == each).all() for name, each in toy_tensors(seed).items())
    await replica.follower.stop_listening()
    update = save_weights(4)
    await replica.direct(candidate=update)
    await asyncio.sleep(REACH_SECONDS)
    status = await replica.offer(update)

    assert "did not answer" in status.failures[update.id].message
    assert update.id not in status.staged
    assert status.in_rotation


@pytest.mark.virtual_time
async def test_a_follower_whose_agent_restarts_is_waited_for(replica, save_weights):
    await replica.follower.stop_listening()
    update = save_weights(1)
    await replica.direct(candidate=update)
    await asyncio.sleep(REACH_SECONDS / 2)
    await replica.follower.listen()

    assert (await replica.swap(update)).serving == update.version


@pytest.mark.virtual_time
async def test_a_follower_that_is_deleted_drains_the_whole_replica(rig, replica, fleet):
    async def is_ready():
        async with rig.session.get(replica.follower.url + READY_PATH) as response:
            return response.ok

    running = await start_generating(fleet, replica, max_tokens=100)
    assert await is_ready()
    async with rig.session.post(replica.follower.url + DRAIN_PATH, headers=bearer(derive_drain_key(TOKEN))):
        assert not replica.simulated.sequences

    assert ((await running)[0].finish_reason, await is_ready()) == ("length", False)


def pod_group(number, *pods, ready=True):
    views = [PodView(f"p-{number}{rank}", "", ready=ready, **fields) for rank, fields in enumerate(pods)]
    return ReplicaView(views[0], followers=tuple(views[1:]))


OLD, NEW = {"spec_hash": "old"}, {"spec_hash": "new"}


@pytest.mark.parametrize(
    ("replicas", "spec", "replaced"),
    [
        ([pod_group(0, OLD, OLD), pod_group(1, OLD, OLD)], {}, ["p-00", "p-01"]),
        ([pod_group(0, NEW, OLD, ready=False), pod_group(1, OLD, OLD)], {}, ["p-01"]),
        ([pod_group(0, NEW, NEW, ready=False), pod_group(1, OLD, OLD)], {}, []),
        ([pod_group(0, OLD, OLD), pod_group(1, OLD, OLD | {"terminating": True})], {}, ["p-10"]),
        (
            [
                pod_group(0, NEW, NEW | {"revision": "upgraded", "created": 1}, ready=False),
                pod_group(1, NEW, NEW),
            ],
            {},
            ["p-00"],
        ),
        ([pod_group(0, OLD), pod_group(1, OLD)], {"hybrid": {"trainer": {"image": "t"}}}, ["p-00", "p-10"]),
    ],
)
def test_a_replicas_pods_are_replaced_together(replicas, spec, replaced):
    pods = plan_replacements(RolloutReplicaSpec(model="m", replicas=2, **spec), "new", replicas)

    assert [pod.name for pod in pods] == replaced
