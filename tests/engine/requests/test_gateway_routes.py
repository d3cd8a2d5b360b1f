"""Each of the gateway's routes, through a real agent to real vLLM."""

import json

import pytest

from rollout_fleet import FleetError, WeightVersion
from tests.engine.requests.routes import CHAT, build_body, every_route
from tests.support.generating import sample, start_decoding
from tests.support.models.tiny_llama import TOLERANCE, logprob_error


async def final_choices(rig, path, body):
    async with rig.session.post(rig.gateway.url + path, json=body) as response:
        text = await response.text()
    assert response.status == 200, text
    if not body["stream"]:
        return json.loads(text)["choices"]
    *chunks, done = [event.removeprefix("data: ") for event in text.split("\n\n") if event]
    assert done == "[DONE]"
    return [
        choice for chunk in chunks for choice in json.loads(chunk)["choices"] if choice.get("finish_reason")
    ]


streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


async def start(rig, replica, path, body):
    return await start_decoding(await replica.engine(), final_choices(rig, path, body), tokens=9)


@every_route
@streamed_or_not
async def test_every_token_has_a_version(rig, replica, fleet, save_weights, path, stream):
    update = save_weights(7)
    await replica.offer(update)
    running = await start(rig, replica, path, build_body(path, 300, n=2) | {"stream": stream})
    await replica.swap(update)
    choices = await running

    assert len(choices) == 2
    for choice in choices:
        split = choice["weight_versions"][0]["end"]
        assert choice["weight_versions"] == [
            {"version": "0", "epoch": 0, "start": 0, "end": split},
            {"version": "7", "epoch": 1, "start": split, "end": 300},
        ]


@every_route
@streamed_or_not
async def test_an_aborted_request_keeps_its_labels(rig, replica, fleet, path, stream):
    running = await start(rig, replica, path, build_body(path, 3000, n=2) | {"stream": stream})
    await fleet.abort()
    choices = await running

    assert [choice["finish_reason"] for choice in choices] == ["abort", "abort"]
    assert [span["version"] for choice in choices for span in choice["weight_versions"]] == ["0", "0"]


@pytest.mark.parametrize("prompt", ["Héllo", CHAT, [5, 6, 7]], ids=["text", "chat", "tokens"])
async def test_logprobs_owe_nothing_to_the_models_generation_config(fleet, prompt):
    trajectory = await sample(fleet, prompt, max_tokens=64)

    assert logprob_error(trajectory, {WeightVersion(0, 0): 0}) < TOLERANCE


async def test_a_repetition_penalty_applies_when_it_is_asked_for(fleet):
    trajectory = await sample(fleet, max_tokens=64, seed=1, extra_body={"repetition_penalty": 1.5})

    assert logprob_error(trajectory, {WeightVersion(0, 0): 0}) > TOLERANCE


async def test_a_seeded_group_repeats_and_its_samples_differ(fleet):
    async def sample_ids():
        groups = await fleet.generate(["Hi", "Hi"], group_size=3, seed=5, max_tokens=12)
        return [tuple(each.sampled_ids) for group in groups for each in group]

    first, again = await sample_ids(), await sample_ids()

    assert first == again
    assert len(set(first)) == 6


async def test_the_fleets_name_and_its_model_both_name_the_policy(rig, fleet, vllm):
    async with rig.session.get(rig.gateway.url + "/v1/models") as response:
        assert [model["id"] for model in (await response.json())["data"]] == ["policy", vllm.model]
    for name in ("policy", vllm.model):
        assert len((await sample(fleet, extra_body={"model": name})).sampled_ids) == 8
    with pytest.raises(FleetError, match=r"404.*other"):
        await sample(fleet, extra_body={"model": "other"})


async def test_text_survives_tokenize_and_detokenize(rig, fleet):
    async with rig.session.post(rig.gateway.url + "/tokenize", json={"prompt": "Héllo"}) as response:
        tokens = (await response.json())["tokens"]
    async with rig.session.post(rig.gateway.url + "/detokenize", json={"tokens": tokens}) as response:
        assert (await response.json())["prompt"] == "Héllo"


async def test_the_engines_own_refusal_reaches_the_caller(fleet):
    with pytest.raises(FleetError, match=r"400.*4096"):
        await sample(fleet, [5] * 5000)


@pytest.mark.parametrize("tokens", [4, 200], ids=["passed on", "put together"])
async def test_each_logprob_of_the_token_route_names_its_token_as_prime_rl_reads_it(rig, fleet, tokens):
    path = "/inference/v1/generate"
    (choice,) = await final_choices(rig, path, build_body(path, tokens, logprobs=2) | {"stream": False})
    entries = choice["logprobs"]["content"]
    others = [other for entry in entries for other in entry["top_logprobs"]]

    assert [entry["token"] for entry in entries] == [f"token_id:{token}" for token in choice["token_ids"]]
    assert {each["token"] == f"token_id:{each['token_id']}" for each in (*entries, *others)} == {True}
