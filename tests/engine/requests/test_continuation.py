"""Answers that lose their replica, and episodes, on real vLLM."""

import json

import pytest

from rollout_fleet import WeightVersion
from tests.engine.requests.routes import build_body, every_route, post, streamed, summary
from tests.support.models.tiny_llama import TOLERANCE, build_model, logprob_error, stepped

GREEDY = {"temperature": 0, "repetition_penalty": 1.3}


@every_route
async def test_a_stream_that_is_lost_twice_equals_an_unbroken_greedy_one(rig, fleet, lose_after, path):
    body = streamed(path, 40, **GREEDY)
    unbroken = summary(await post(rig, path, body))
    left = lose_after(7, 15)
    broken = summary(await post(rig, path, body))

    assert (left, len(unbroken["tokens"]), unbroken["answers"]) == ([], 40, 1)
    assert broken | {"logprobs": broken["logprobs"].expected} == unbroken


async def test_a_chat_that_is_lost_after_its_opening_chunk_begins_again_unseen(rig, fleet, lose_after):
    body = streamed(path := "/v1/chat/completions", 10, **GREEDY)
    unbroken = await post(rig, path, body)
    lose_after(1)
    broken = await post(rig, path, body)

    assert (summary(broken)["tokens"], broken.count('"role"')) == (summary(unbroken)["tokens"], 1)


async def test_a_chat_with_no_cap_goes_on_to_the_end_of_the_context(rig, fleet, lose_after):
    body = streamed(path := "/v1/chat/completions", None) | {
        "messages": [{"role": "user", "content": "a" * 4030}]
    }
    lose_after(7)

    assert sum(summary(await post(rig, path, body))["usage"]) == 4096


async def test_the_text_is_whole_when_the_break_falls_inside_a_character(rig, fleet, lose_after):
    async with rig.session.post(rig.gateway.url + "/tokenize", json={"prompt": "é"}) as response:
        first, second = (await response.json())["tokens"]
    path = "/v1/completions"
    # Of these two bytes, only one after the other makes a character.
    body = streamed(path, 30, allowed_token_ids=[first, second], temperature=2)
    inside = 0
    for cut in range(2, 10):
        lose_after(cut)
        broken = summary(await post(rig, path, body | {"seed": cut}))
        data = bytes(0xC3 if token == first else 0xA9 for token in broken["tokens"])
        inside += broken["tokens"][cut - 1 : cut + 1] == [first, second]

        assert broken["text"] == data.decode(errors="replace").rstrip("\ufffd")
    assert inside


@pytest.mark.parametrize("path", ["/v1/completions", "/inference/v1/generate"])
@pytest.mark.parametrize("more", [{}, {"return_token_ids": True}], ids=["plain", "with token ids"])
async def test_a_whole_answer_that_the_gateway_puts_together_equals_the_engines_own(
    rig, fleet, lose_after, path, more
):
    def plain(value):
        if isinstance(value, dict):
            varying = ("id", "request_id", "created", "prompt_tokens_details", "text_offset")
            return {
                name: plain(each) for name, each in value.items() if each is not None and name not in varying
            }
        if isinstance(value, list):
            return [plain(each) for each in value]
        return round(value, 1) if isinstance(value, float) else value

    def without_logprobs(text):
        reply = json.loads(text)
        logprobs = reply["choices"][0].pop("logprobs")
        return plain(reply), {name: len(each) for name, each in logprobs.items()}

    body = build_body(path, 300, logprobs=0, allowed_token_ids=list(range(30, 90)), **GREEDY) | more
    own = without_logprobs(await post(rig, path, body, **{"X-Continuation": "off"}))
    assert without_logprobs(await post(rig, path, body)) == own
    left = lose_after(2)
    assert (without_logprobs(await post(rig, path, body)), left) == (own, [])


async def test_episodes_through_syncs_have_the_logprobs_of_their_labels(replica, fleet):
    models = {WeightVersion(1, 0): (model := build_model(1))}
    run = await fleet.begin(model)

    async def use_a_tool(episode):
        for _ in range(3):
            await episode.generate()
            await episode.append("é!")

    prompts = ["Héllo", [{"role": "user", "content": "Hi"}], [5, 6]] * 4
    stream = run.rollouts(prompts, group_size=2, episode=use_a_tool, max_tokens=30, ignore_eos=True)
    trajectories = []
    async for groups in stream.batches(3):
        trajectories += [trajectory for group in groups for trajectory in group]
        models[WeightVersion(1, len(models))] = model = stepped(model)
        await run.publish(model, version=len(models) - 1)

    assert [len(trajectory.sampled_ids) for trajectory in trajectories] == [90] * 24
    assert len({version for trajectory in trajectories for version in trajectory.versions}) > 3
    assert max(logprob_error(trajectory, models) for trajectory in trajectories) < TOLERANCE
    assert max(trajectory.metadata["cached_tokens"] for trajectory in trajectories) > 0
