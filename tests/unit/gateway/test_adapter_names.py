"""What the name of an adapter means, once an outside trainer has loaded a newer one."""

import asyncio

import pytest

from rollout_fleet import WeightVersion
from rollout_fleet.agent.admission.gate import Gate
from rollout_fleet.agent.engine.vllm.labels import with_base_labels
from rollout_fleet.api.rollout_replica import FleetState, PausePolicy
from tests.support.waiting import soon
from tests.unit.gateway.calls import post

pytestmark = pytest.mark.virtual_time

SCORING = {"prompt_logprobs": 0}


@pytest.fixture
def load(rig, replica, fleet, save_weights):
    async def load(number, name=None):
        name = name or f"v{number}"
        await replica.direct(model_names=(*replica.agent_spec.model_names, name))
        await replica.swap(save_weights(number, model_name=name))
        await asyncio.sleep(0.1)  # for the gateway to hear of the new target

    return load


async def ask(rig, name, more=None, **headers):
    """Returns the version that answered, or the error."""
    status, answer = await post(
        rig, {"model": name, "prompt": [1, 2], "max_tokens": 1} | (more or {}), **headers
    )
    return int(answer["choices"][0]["weight_versions"][0]["version"]) if status == 200 else answer["error"]


async def test_an_older_name_is_refused_with_the_name_to_use(rig, replica, load):
    await load(1)
    assert await ask(rig, "v1") == 1
    await load(2)
    refusal = await ask(rig, "v1")

    assert (refusal["code"], "name 'v2' or the fleet" in refusal["message"]) == (404, True)
    assert (await ask(rig, "v2"), len(replica.simulated.requests)) == (2, 2)
    async with rig.session.get(rig.gateway.url + "/v1/models") as response:
        assert [card["id"] for card in (await response.json())["data"]] == ["policy", "v2"]


async def test_a_name_that_is_loaded_again_means_the_newer_adapter(rig, load):
    await load(1, "policy-lora")
    await load(2, "policy-lora")

    assert await ask(rig, "policy-lora", SCORING) == 2


async def test_a_name_is_never_served_by_a_replica_that_still_has_an_older_adapter(rig, replica, load):
    behind = await rig.add_replica()
    await load(1)

    assert await asyncio.gather(*(ask(rig, "v1") for _ in range(8))) == [1] * 8
    assert not behind.simulated.requests


async def test_a_request_that_has_arrived_samples_on_through_a_load_but_scores_no_prompt(
    rig, replica, load, monkeypatch
):
    arrived, admit = [], Gate.admit
    await load(1)
    await replica.direct(state=FleetState.PAUSED, pause_policy=PausePolicy.KEEP)
    monkeypatch.setattr(Gate, "admit", lambda gate: arrived.append(gate) or admit(gate))
    sampled, scored = (asyncio.create_task(ask(rig, "v1", more)) for more in (None, SCORING))
    await soon(lambda: len(arrived) == 2)
    await load(2)
    await replica.direct(state=FleetState.SERVING)

    assert (await sampled, (await scored)["code"], (await ask(rig, "v1"))["code"]) == (2, 409, 404)


async def test_trl_can_send_a_request_again_to_a_new_gateway_several_syncs_later(rig, load):
    for number in (1, 2, 3):
        await load(number, f"trl-policy-v{number}")
    await rig.add_gateway()

    assert await ask(rig, "trl-policy-v1") == 3
    assert (await ask(rig, "trl-policy-v1", SCORING))["code"] == 404
    assert (await ask(rig, "trl-policy-v1", X_Weight_Version="1:3"))["code"] == 404


async def test_the_fleets_name_means_the_policy_even_if_an_adapter_once_had_it(rig, load):
    await load(1, "policy")
    await load(2)

    assert await ask(rig, "policy") == 2


async def test_a_header_that_contradicts_the_name_is_refused(rig, load):
    await load(1)

    assert await ask(rig, "v1", X_Weight_Version="1:1") == 1
    assert (await ask(rig, "v1", X_Weight_Version="1:2"))["code"] == 400


def test_the_base_models_tokens_name_an_adapter_never_and_whole_weights_always():
    def reply(*spans):
        listed = ",".join(f'{{"version":"fleet:{label}","start":{a},"end":{b}}}' for label, a, b in spans)
        return f'{{"weight_versions":[{listed}]}}'.encode()

    given = reply(("0:0", 0, 2), ("1:1", 2, 3), ("1:2", 3, 5), ("1:3", 5, 9))
    adapters = {WeightVersion(1, 1), WeightVersion(1, 2)}

    assert with_base_labels(given, adapters.__contains__) == reply(("0:0", 0, 5), ("1:3", 5, 9))
