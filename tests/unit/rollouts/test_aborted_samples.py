"""A sample that the fleet aborts goes on from its tokens, and ends as it would have without the break."""

import asyncio
import codecs
import itertools

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout_fleet import FleetError, Trajectory, Unavailable, WeightVersion
from rollout_fleet.api.rollout_replica import FleetState
from rollout_fleet.client.sampling.continuation import Continuation
from rollout_fleet.protocol.engine import RequestDefaults
from tests.support.models.toy_serving import model
from tests.support.models.toy_tokens import cold_tokens, text_of
from tests.support.models.toy_weights import LAYOUT
from tests.support.waiting import soon

pytestmark = pytest.mark.virtual_time

BASE = WeightVersion(0, 0)


async def decoding(replica, work):
    """Returns a task for the work, once the engine has sampled a few tokens of it."""
    task = asyncio.ensure_future(work)
    await soon(lambda: any(len(each.tokens) >= 3 for each in replica.simulated.sequences))
    return task


async def test_a_sample_goes_on_across_a_pause_and_a_sync(replica, fleet, save_weights):
    sampling = {"max_tokens": 300, "min_tokens": 300, "seed": 1}
    running = await decoding(replica, fleet._sampler.sample_to_end([1, 2], sampling, {}))
    await replica.direct(state=FleetState.PAUSED)
    await replica.until(lambda agent_status: agent_status.state is FleetState.PAUSED)
    await replica.swap(update := save_weights(1))
    assert not running.done()
    await replica.direct(state=FleetState.SERVING)
    sample, (first, second) = await running, replica.simulated.requests
    cut = sample.versions.count(BASE)

    assert sample.versions == [None] * 2 + [BASE] * cut + [update.version] * (300 - cut)
    assert sample.token_ids == [1, 2, *cold_tokens(0, cut), *cold_tokens(1, 300)[cut:]]
    assert sample.logprobs == [0, 0, *(-token / 50_000 for token in sample.sampled_ids)]
    assert (sample.finish_reason, sample.text) == ("length", text_of(sample.sampled_ids))
    assert sample.oldest_version == BASE
    assert second["max_tokens"] == second["min_tokens"] == 300 - cut
    assert second["seed"] != first["seed"]


async def test_an_episodes_turn_is_continued_before_it_is_scored(rig, replica, fleet):
    async def two_turns(episode):
        await episode.generate(max_tokens=200)
        await episode.append("ok")
        await episode.generate(max_tokens=2)

    run = await fleet.begin(model(0))
    stream = run.rollouts([[1]], episode=two_turns, reward=lambda each: len(each.sampled_ids))
    running = await decoding(replica, anext(stream))
    await fleet.abort()
    (sample,) = await running

    assert [len(list(part)) for _, part in itertools.groupby(sample.loss_mask)] == [1, 200, 2, 2]
    assert (sample.reward, sample.metadata["turns"]) == (202, 2)


async def test_a_text_prompt_waits_for_a_paused_fleet(rig, replica, fleet):
    run = await fleet.begin(model(0))
    await replica.direct(state=FleetState.PAUSED)
    with pytest.raises(Unavailable, match="paused"):
        await fleet.generate("Hi")
    waiting = asyncio.ensure_future(anext(run.rollouts(["Hi"], max_tokens=2)))
    await asyncio.sleep(0.3)
    await replica.direct(state=FleetState.SERVING)

    assert (await waiting)[0].finish_reason == "length"


async def test_a_sample_with_no_cap_ends_where_the_context_does(replica, fleet):
    replica.simulated.max_model_len = 200
    running = await decoding(replica, fleet._sampler.sample_each([[1]], 0, {}))
    await fleet.abort()

    assert len((await running)[0].token_ids) == 200


@pytest.mark.parametrize(
    ("sampling", "cause"),
    [
        ({"presence_penalty": 1}, "presence_penalty"),
        ({"extra_body": {"structured_outputs": {"regex": "a+"}}}, "structured_outputs"),
    ],
)
async def test_what_cannot_be_continued_exactly_is_an_error(replica, fleet, sampling, cause):
    running = await decoding(replica, fleet._sampler.sample_to_end([1], sampling | {"max_tokens": 900}, {}))
    await fleet.abort()

    with pytest.raises(FleetError, match=f"{cause} cannot be continued.*other than Abort"):
        await running


async def test_the_engines_own_penalty_and_cap_count_as_the_samples(rig):
    defaults = RequestDefaults(frozenset({"frequency_penalty"}), max_tokens=200, is_cap=True)
    replica = await rig.add_replica(layout=msgspec.structs.replace(LAYOUT, request_defaults=defaults))
    fleet = await rig.add_gateway()

    async def aborted(**sampling):
        running = await decoding(replica, fleet._sampler.sample_to_end([1], sampling, {}))
        await fleet.abort()
        return await running

    assert len((await aborted(max_tokens=300, frequency_penalty=0)).sampled_ids) == 200
    with pytest.raises(FleetError, match="frequency_penalty cannot be continued"):
        await aborted(max_tokens=300)


class ScriptedEngine:
    """Samples the bytes of a script. As vLLM does, it makes text of a request's own tokens alone."""

    def __init__(self, script, breaks=()):
        self._script, self._breaks = script, sorted(breaks)

    async def decode(self, tokens):
        return bytes(tokens).decode(errors="replace")

    async def request(self, prompt, sampling, _=None):
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        sampled, text, reason = [], "", "length"
        while len(sampled) < sampling["max_tokens"] and reason == "length":
            if self._breaks and self._breaks[0] == len(prompt) + len(sampled):
                self._breaks, reason = self._breaks[1:], "abort"
                continue
            sampled.append(self._script[len(prompt) + len(sampled)])
            searched, text = len(text), text + decoder.decode(bytes(sampled[-1:]))
            ended = [stop for stop in sampling["stop"] if text.endswith(stop) and len(text) > searched]
            if ended and len(sampled) > sampling["min_tokens"]:
                shows_stop = sampling["extra_body"]["include_stop_str_in_output"]
                text, reason = text if shows_stop else text.removesuffix(ended[0]), "stop"
        return Trajectory(
            token_ids=prompt + sampled,
            loss_mask=[False] * len(prompt) + [True] * len(sampled),
            logprobs=[0.0] * len(prompt) + [-float(token) for token in sampled],
            versions=[None] * len(prompt) + [BASE] * len(sampled),
            text=text,
            finish_reason=reason,
            metadata={"top_logprobs": [{token: 0.0} for token in sampled]},
            oldest_version=BASE,
        )


@pytest.mark.virtual_time(False)
@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(
    script=st.text("ab€", min_size=8, max_size=12).map(str.encode),
    breaks=st.lists(st.integers(1, 20), min_size=1, max_size=5),
    stop=st.lists(st.text("ab€", min_size=1, max_size=4), max_size=2),
    min_tokens=st.integers(0, 6),
    shows_stop=st.booleans(),
)
def test_breaks_inside_characters_and_stop_strings_change_nothing(
    script, breaks, stop, min_tokens, shows_stop
):
    sampling = {"max_tokens": len(script), "min_tokens": min_tokens, "stop": stop}
    sampling["extra_body"] = {"include_stop_str_in_output": shows_stop}

    async def sample(engine):
        first = await engine.request([], sampling)
        return await Continuation(sampling, len(script), engine.request, engine.decode).finish(first)

    assert asyncio.run(sample(ScriptedEngine(script, breaks))) == asyncio.run(sample(ScriptedEngine(script)))


async def test_a_token_keeps_the_experts_that_it_was_sampled_with():
    engine, requests = ScriptedEngine(b"abcde", [3]), itertools.count(1)
    sampling = {"max_tokens": 5, "min_tokens": 0, "stop": []}

    async def request(*arguments):
        sample = await engine.request(*arguments)
        sample.metadata["routed_experts"] = np.full(len(sample.token_ids) - 1, next(requests))
        return sample

    sample = await Continuation(sampling, 5, request, engine.decode).finish(await request([], sampling))

    assert sample.metadata["routed_experts"].tolist() == [1, 1, 2, 2]
