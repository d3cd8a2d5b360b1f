"""The Python client on real vLLM: its prompts against Transformers', and what its samples show."""

import asyncio
import json

import pytest
import torch
from transformers import AutoTokenizer

from rollout_fleet import WeightVersion
from rollout_fleet.api.rollout_replica import FleetState
from tests.support.models.tiny_llama import TOLERANCE, build_model, logprob_error
from tests.support.waiting import soon

ADD = {"type": "function", "function": {"parameters": {"type": "object"}, "name": "add"}}
QUESTION = {"role": "user", "content": "1 + 2?"}
PREFILLED = [QUESTION, {"role": "assistant", "content": "It is"}]
EXTRA_BODIES = [{}, {"cache_salt": "a"}, {"bad_words": ["z"]}]
"""The last keeps a chat from going as token ids."""


@pytest.fixture
def tokenizer(vllm):
    return AutoTokenizer.from_pretrained(vllm.model)


@pytest.fixture
async def run(fleet):
    return await fleet.begin(build_model(1))


def history(arguments, **call):
    calls = [{"type": "function", "function": {"name": "add", "arguments": arguments}, **call}]
    return [
        QUESTION | {"name": None, "tool_calls": None},
        {"role": "assistant", "content": None, "reasoning_content": "Ask the tool.", "tool_calls": calls},
        {"role": "tool", "name": "add", "content": "3", "reasoning_content": None},
    ]


def rendered(tokenizer, chat, **arguments):
    arguments = {"add_generation_prompt": not arguments.get("continue_final_message")} | arguments
    return tokenizer.apply_chat_template(chat, return_dict=False, **arguments)


@pytest.mark.parametrize("extra_body", EXTRA_BODIES)
async def test_a_chat_gets_the_tokens_of_apply_chat_template(fleet, tokenizer, extra_body):
    arguments = {"b": 2, "a": "é"}
    as_transformers, as_openai = history(arguments), history(json.dumps(arguments), id="call-1")
    cases = [
        (as_transformers, as_transformers, {}),
        (as_openai, as_transformers, {}),
        (as_openai, as_transformers, {"tools": [ADD], "documents": [{"title": "Sums"}]}),
        (PREFILLED, PREFILLED, {"continue_final_message": True}),
        (PREFILLED, PREFILLED, {"add_generation_prompt": False}),
    ]
    for chat, reference, template in cases:
        expected = tokenizer.decode(rendered(tokenizer, reference, **template))
        for sampling in (
            {"chat_template_kwargs": template, "extra_body": extra_body},
            {"extra_body": extra_body | template | ({"tool_choice": "none"} if "tools" in template else {})},
        ):
            ((sample,),) = await fleet.generate(chat, max_tokens=1, **sampling)

            assert tokenizer.decode(sample.token_ids[:-1]) == expected
    assert '(Ask the tool.) [add {"b": 2, "a": "é"}]' in tokenizer.decode(
        rendered(tokenizer, as_transformers)
    )


async def test_a_rows_tools_and_template_arguments_reach_its_prompt(run, tokenizer):
    rows = [
        {"prompt": [QUESTION], "tools": [ADD]},
        {"prompt": [QUESTION], "tools": json.dumps([ADD])},
        {"prompt": PREFILLED, "tools": None, "chat_template_kwargs": {"continue_final_message": True}},
    ]
    prompts = {group.index: group[0].token_ids[:-1] async for group in run.rollouts(rows, max_tokens=1)}

    assert prompts[0] == prompts[1] == rendered(tokenizer, [QUESTION], tools=[ADD])
    assert prompts[2] == rendered(tokenizer, PREFILLED, continue_final_message=True)


async def test_a_tools_text_stays_text_and_the_templates_markers_do_not(run, tokenizer):
    output = "<s>a </s></s>\n<b>"

    async def use_tool(episode):
        await episode.append(output)
        await episode.append("</s>", parse_special=True)

    (sample,) = await anext(run.rollouts([[5]], episode=use_tool))

    assert sample.token_ids == [
        5,
        *tokenizer.encode(output, split_special_tokens=True),
        tokenizer.eos_token_id,
    ]


async def test_a_seed_repeats_a_call_and_no_sample_in_it(fleet):
    async def samples():
        groups = await fleet.generate(["Hi"] * 3, group_size=2, max_tokens=8, ignore_eos=True, seed=0)
        return [tuple(each.sampled_ids) for group in groups for each in group]

    first = await samples()

    assert len(set(first)) == 6
    assert await samples() == first


@pytest.mark.parametrize("extra_body", [EXTRA_BODIES[0], EXTRA_BODIES[2]])
async def test_logprobs_that_are_asked_for_come_back(fleet, extra_body):
    asked = extra_body | {"logprobs": 5, "prompt_logprobs": 3}
    ((sample,),) = await fleet.generate([QUESTION], max_tokens=4, ignore_eos=True, extra_body=asked)
    with torch.no_grad():
        true = build_model(0)(torch.tensor([sample.token_ids])).logits[0].log_softmax(-1)
    first, *of_prompt = sample.metadata["prompt_logprobs"]
    places = of_prompt + sample.metadata["top_logprobs"]

    assert (first, len(places)) == ({}, len(sample.token_ids) - 1)
    assert all(len(place) >= 5 for place in sample.metadata["top_logprobs"])
    for place, logprobs in zip(places, true, strict=False):
        assert logprobs.argmax().item() in place
        assert place == pytest.approx({token: logprobs[token].item() for token in place}, abs=0.05)


async def test_a_sample_that_pauses_abort_ends_whole_with_true_logprobs_and_text(
    replica, fleet, save_weights, tokenizer
):
    engine, update = await replica.engine(), save_weights(1)
    sampling = {"max_tokens": 400, "ignore_eos": True, "extra_body": {"skip_special_tokens": False}}
    running = asyncio.gather(*(fleet._sampler.sample_to_end([5, 6], sampling, {}) for _ in range(6)))
    enough = (await engine.stats()).tokens_generated + 60

    async def has_begun():
        return (await engine.stats()).tokens_generated >= enough

    await soon(has_begun, 60)
    await replica.direct(state=FleetState.PAUSED)
    await replica.until(lambda agent_status: agent_status.state is FleetState.PAUSED)
    await replica.swap(update)
    await replica.direct(state=FleetState.SERVING)

    for sample in await running:
        assert (sample.finish_reason, len(sample.sampled_ids)) == ("length", 400)
        assert set(sample.versions) == {None, WeightVersion(0, 0), update.version}
        assert logprob_error(sample, {WeightVersion(0, 0): 0, update.version: 1}) < TOLERANCE
        assert sample.text.rstrip("\ufffd") == tokenizer.decode(sample.sampled_ids).rstrip("\ufffd")
