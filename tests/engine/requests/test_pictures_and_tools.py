"""The Python client on an engine that takes pictures, parses tool calls and prefills in short steps."""

import pytest

from tests.support.models.tiny_llama import TOLERANCE
from tests.support.models.tiny_vision import build_vision_model, logprobs_given_picture, png

QUESTION = [{"role": "user", "content": "What is it?"}]
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
CALL = 'So:<tool_call>{"name": "look", "arguments": {}}</tool_call>'


@pytest.fixture
def vllm(vision):
    return vision


async def test_a_rows_picture_is_what_the_model_sees(fleet):
    run = await fleet.begin(model := build_vision_model(0))
    rows = [
        {"prompt": QUESTION, "images": [png(0)]},
        {
            "prompt": [{"role": "user", "content": "Is <image> red?"}],
            "image": {"bytes": png(1), "path": None},
        },
    ]
    groups = [group async for group in run.rollouts(rows, max_tokens=4, ignore_eos=True)]

    assert len(groups) == 2
    for group in groups:
        true = logprobs_given_picture(model, group[0].token_ids, group.index)
        assert group[0].logprobs[-4:] == pytest.approx(true[-4:], abs=TOLERANCE)


async def test_a_parsed_tool_call_shows_in_the_sample(fleet):
    # A model with random weights writes a call only if it has no choice.
    extra_body = {"tools": TOOLS, "structured_outputs": {"choice": [CALL]}}
    ((sample,),) = await fleet.generate(QUESTION, max_tokens=100, extra_body=extra_body)
    (call,) = sample.metadata["tool_calls"]

    assert (sample.text, sample.finish_reason) == (CALL, "stop")
    assert call["function"] == {"name": "look", "arguments": "{}"}


async def test_a_seeded_prompt_that_takes_several_steps_gives_the_same_sample_each_time(fleet):
    async def sample():
        ((sample,),) = await fleet.generate(
            list(range(10, 110)) * 3, max_tokens=8, ignore_eos=True, seed=0, timeout=60
        )
        return sample

    first, again = await sample(), await sample()

    # The cache spares the second request some of the steps that the first one took.
    assert again.metadata["cached_tokens"] >= first.metadata["cached_tokens"] + 32
    assert again.sampled_ids == first.sampled_ids
