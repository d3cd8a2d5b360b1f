"""Sleep and wake on real vLLM. A CPU engine frees nothing, so the tests spoil what a GPU would lose."""

from rollout_fleet import WeightVersion
from rollout_fleet.api.rollout_replica import PausePolicy
from tests.engine.vllm_process import spoil_weights
from tests.support.generating import sample, start_generating
from tests.support.models.tiny_llama import TOLERANCE, build_model, logprob_error


async def test_after_level_2_frozen_requests_go_on_under_the_proven_version(rig, replica, fleet):
    await rig.publish(replica, build_model(5), 5)
    running = await start_generating(fleet, replica, max_tokens=300)
    await replica.sleep(2, pause_policy=PausePolicy.KEEP)
    await spoil_weights(replica)
    assert not running.done()
    await replica.wake()

    assert logprob_error((await running)[0], {WeightVersion(1, 5): 5}) < TOLERANCE


async def test_a_version_lands_between_the_two_steps_of_waking(rig, replica, fleet):
    await replica.sleep(1)
    await replica.offer(update := await rig.write(build_model(6), 6))
    await replica.sleep(1, asleep=("kv_cache",))
    assert (await replica.swap(update)).asleep == ("kv_cache",)
    await replica.wake()

    assert logprob_error(await sample(fleet), {WeightVersion(1, 6): 6}) < TOLERANCE


async def test_weights_that_come_back_wrong_from_level_1_are_found(rig, replica, fleet):
    await rig.publish(replica, build_model(5), 5)
    await replica.sleep(1)
    await spoil_weights(replica)
    await replica.direct(state="Serving", asleep=())

    assert "drifted" in (await replica.until(lambda agent_status: not agent_status.in_rotation)).activity
