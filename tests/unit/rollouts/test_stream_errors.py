"""What an error, a timeout or a filter costs a stream: its own group, and never in silence."""

import asyncio
import itertools
import signal
import subprocess
import sys
import threading

import pytest

from rollout_fleet import Fenced
from tests.support.models.toy_serving import model
from tests.support.rig import TOKEN
from tests.support.waiting import soon


@pytest.fixture
async def replica(rig):
    return await rig.add_replica(slots=8, step_seconds=0.001)


@pytest.fixture
async def run(rig, fleet):
    return await fleet.begin(model(0))


@pytest.fixture
def never():
    yield (event := threading.Event())
    event.set()


async def test_a_sample_that_times_out_is_its_groups_error_and_is_not_scored(run, replica):
    scored = []

    async def episode(each):
        await each.generate(max_tokens=each.metadata["length"])

    def reward(trajectory):
        scored.append(trajectory.metadata["length"])
        return 1

    rows = [{"prompt": [1], "length": length} for length in (50_000, 2)]
    stream = run.rollouts(rows, group_size=2, episode=episode, reward=reward, timeout=1)
    with pytest.raises(TimeoutError, match="within the timeout of 1 s") as raised:
        await anext(stream.batches(2))

    assert raised.value.__notes__ == ["This was for prompt 0 of the stream."]
    assert ([group.index async for group in stream], scored) == ([1], [2, 2])
    assert (stream.stats.timed_out_samples, stream.state_dict()["own"]["pending"]) == (1, [0])
    await soon(lambda: not replica.simulated.sequences)


async def test_an_episode_that_catches_its_cancellation_is_still_not_handed_over(run):
    async def episode(each):
        await each.generate()
        try:
            await asyncio.sleep(600)
        except asyncio.CancelledError:
            return 1

    with pytest.raises(TimeoutError):
        await anext(run.rollouts(["Hi"], max_tokens=1, episode=episode, timeout=0.2))


@pytest.mark.parametrize("kind", ["plain", "async"])
async def test_skipping_costs_only_the_bad_groups_however_many_hang(run, replica, never, caplog, kind):
    replica.simulated.max_model_len = 20
    faults = ["hangs"] * 40 + ["throws", "too long", None] * 4
    rows = [{"prompt": [1] * (30 if fault == "too long" else 1), "fault": fault} for fault in faults]

    def reward(trajectory):
        if trajectory.metadata["fault"] == "hangs":
            never.wait()
        return {None: 1}[trajectory.metadata["fault"]]

    async def async_reward(trajectory):
        if trajectory.metadata["fault"] == "hangs":
            await asyncio.sleep(600)
        return reward(trajectory)

    stream = run.rollouts(
        rows, max_tokens=1, reward=reward if kind == "plain" else async_reward, timeout=1, on_error="skip"
    )

    assert sorted([group.index async for group in stream]) == [42, 45, 48, 51]
    assert (stream.stats.skipped, stream.stats.timed_out_samples) == (48, 40)
    assert sum("is skipped" in message for message in caplog.messages) == 48


async def test_a_reward_that_loops_for_ever_is_stopped(run):
    threads = []

    def spin(_):
        threads.append(threading.current_thread())
        while True:
            pass

    stream = run.rollouts(["Hi"], max_tokens=1, reward=spin, timeout=0.3, on_error="skip")

    assert [group async for group in stream] == []
    await soon(lambda: not threads[0].is_alive())


async def test_a_fence_is_raised_at_every_read_even_when_errors_are_skipped(run):
    stream = run.rollouts(itertools.repeat("Hi"), max_tokens=1, on_error="skip")
    await anext(stream)
    stream._note_fence(Fenced("made again"))

    for _ in range(2):
        with pytest.raises(Fenced, match="made again"):
            await anext(stream)


async def test_a_keep_that_never_passes_warns_and_then_raises(run, caplog, monkeypatch):
    monkeypatch.setattr("rollout_fleet.client.rollouts.failures.MAX_FILTERED_IN_A_ROW", 30)
    with pytest.raises(ValueError, match="keep has refused the last 30 groups"):
        await anext(run.rollouts(itertools.repeat("Hi"), max_tokens=1, keep=lambda _: None))

    assert "keep has refused the last 3 groups" in caplog.text


async def test_each_sample_has_metadata_of_its_own_and_keeps_its_episodes_reward(run):
    row, numbers = {"prompt": "Hi", "info": {"seen": []}, "lock": threading.Lock()}, itertools.count()

    async def episode(each):
        await each.generate()
        return 0.5

    async def reward(trajectory):
        trajectory.metadata["info"]["seen"].append(next(numbers))
        return trajectory.reward + 1

    group = await anext(run.rollouts([row], group_size=3, max_tokens=1, episode=episode, reward=reward))

    assert sorted(each.metadata["info"]["seen"] for each in group) == [[0], [1], [2]]
    assert row["info"] == group.metadata["info"] == {"seen": []}
    assert [(each.reward, each.metadata["episode_reward"]) for each in group] == [(1.5, 0.5)] * 3


BLOCKED_TRAINER = """
import queue, signal, sys, threading
from rollout_fleet import Fleet
from rollout_fleet.client.blocking import Rollouts
from rollout_fleet.client.loop_thread import run_blocking
from rollout_fleet.client.rollouts.groups import GroupSpec
from rollout_fleet.client.rollouts.pacing import Pacing
from rollout_fleet.client.rollouts.stream import AsyncRollouts

signal.signal(signal.SIGINT, signal.default_int_handler)
prompts = queue.Queue()
prompts.put("Hi")

def reward(_):
    print("scoring", flush=True)
    threading.Event().wait()

async def open_stream(sampler):
    spec = GroupSpec(1, {"max_tokens": 1}, reward, None, None, None)
    source = iter(prompts.get, None)
    return AsyncRollouts(source, spec, Pacing(1, 0, 0), sampler, epoch=1, rank=0, world_size=1)

with Fleet.connect(url=sys.argv[1], token=sys.argv[2]) as fleet:
    next(Rollouts(run_blocking(open_stream(fleet._inner._sampler))))
"""


async def test_ctrl_c_ends_a_trainer_whose_source_and_reward_are_blocked(rig, run):
    trainer = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", BLOCKED_TRAINER, rig.gateway.url, TOKEN), stdout=subprocess.PIPE
    )
    try:
        assert await trainer.stdout.readline() == b"scoring\n"
        trainer.send_signal(signal.SIGINT)
        assert await asyncio.wait_for(trainer.wait(), 30) == -signal.SIGINT
    finally:
        if trainer.returncode is None:
            trainer.kill()
