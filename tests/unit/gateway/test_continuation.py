"""Requests that lose their replica, and requests that name a version. The engines are simulated."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollout_fleet import FleetError, WeightVersion
from rollout_fleet.gateway.continuation.detokenizer import IncrementalDetokenizer
from rollout_fleet.gateway.continuation.request import GenerationRequest
from rollout_fleet.protocol.http import BadRequest
from tests.support.generating import sample, start_generating
from tests.support.models.toy_serving import assert_true_labels, has_made, hold_at
from tests.support.models.toy_tokens import cold_tokens, text_of
from tests.support.waiting import soon
from tests.unit.gateway.calls import LONG, post

pytestmark = pytest.mark.virtual_time

STREAM = {"prompt": [1, 2], "stream": True, "stream_options": {"include_usage": True}}


def cut_off_at(replicas, *positions):
    """Breaks the response off once at each position, which is counted over all replicas."""
    left = set(positions)

    def cuts_off(sequence):
        position = sequence.tokens[-1] // 50_000
        return position in left and not left.remove(position)

    for replica in replicas:
        replica.simulated.cuts_off = cuts_off


@pytest.mark.parametrize(
    ("budget", "losses"), [(20, (7, 15)), (20, (20,)), (None, (7, 15)), (None, (16,)), (20, (1,))]
)
async def test_a_stream_goes_on_within_its_first_budget(rig, replica, fleet, budget, losses):
    length = budget or 16
    cut_off_at([replica], *losses)
    _, (*chunks, usage) = await post(rig, STREAM | {"max_tokens": budget, "min_tokens": 10})
    choices = [chunk["choices"][0] for chunk in chunks]

    assert [token for choice in choices for token in choice["token_ids"]] == cold_tokens(0, length)
    assert "".join(choice["text"] for choice in choices) == text_of(cold_tokens(0, length))
    assert [choice["finish_reason"] for choice in choices if choice["finish_reason"]] == ["length"]
    assert choices[-1]["weight_versions"] == [{"version": "0", "epoch": 0, "start": 0, "end": length}]
    assert (usage["usage"]["prompt_tokens"], usage["usage"]["completion_tokens"]) == (2, length)
    assert len({chunk["id"] for chunk in (*chunks, usage)}) == 1
    assert replica.simulated.generated == length
    assert [each["min_tokens"] for each in replica.simulated.requests] == [
        10,
        *(max(0, 10 - n) for n in losses if n < length),
    ]


async def test_a_caller_that_leaves_as_an_error_arrives_has_nothing_sampled_for_it(
    rig, replica, fleet, monkeypatch
):
    """Each of the engine's chunks is an error, which the gateway has not read yet when its caller leaves."""
    monkeypatch.setattr("tests.support.simulated_engine._event", lambda _: b'data: {"error": {}}\n\n')
    hold_at(replica.simulated, 5)
    running = asyncio.create_task(post(rig, LONG))
    await soon(lambda: has_made(replica.simulated, 5))
    running.cancel()
    await asyncio.sleep(5)

    assert (len(replica.simulated.requests), replica.simulated.sequences) == (1, set())


@pytest.mark.parametrize("victim", ["agent", "engine"])
async def test_a_whole_response_keeps_its_tokens_and_true_labels_over_a_lost_replica(
    rig, replica, fleet, save_weights, monkeypatch, victim
):
    monkeypatch.setattr("rollout_fleet.gateway.continuation.request.CHECKPOINT_TOKENS", 4)
    running = await start_generating(fleet, replica, [1], max_tokens=200, seed=5)
    newer = await rig.add_replica(serve=False)
    await newer.direct(target=(await replica.offer(update := save_weights(1))).agent_spec.candidate)
    if victim == "agent":
        await replica.server.stop()
    else:
        await replica.direct(target=update, candidate=None)
        replica.simulated.restart()
    (trajectory,) = await running

    assert_true_labels(trajectory)
    assert (trajectory.token_ids[0], len(trajectory.sampled_ids)) == (1, 200)
    assert set(trajectory.versions) == {None, WeightVersion(0, 0), WeightVersion(1, 1)}
    assert [*replica.simulated.requests, *newer.simulated.requests][-1]["seed"] != 5


async def test_a_request_waits_for_the_only_replica_left_to_catch_up(rig, replica, save_weights):
    behind = await rig.add_replica()
    target = (await replica.swap(save_weights(1))).proven
    await rig.add_gateway()
    body = STREAM | {"max_tokens": 100}
    response = asyncio.create_task(post(rig, body, X_Min_Weight_Version="1:0"))
    await soon(lambda: replica.simulated.generated > 5)
    await replica.server.stop()
    await asyncio.sleep(0.1)
    assert (response.done(), behind.simulated.generated) == (False, 0)

    await behind.direct(target=target, may_swap_to=target.id)
    *_, last, _ = (await response)[1]
    assert last["choices"][0]["weight_versions"] == [{"version": "1", "epoch": 1, "start": 0, "end": 100}]


@pytest.mark.parametrize(
    ("more", "headers"),
    [
        ({"stop": "."}, {}),
        ({"frequency_penalty": 0.5}, {}),
        ({"structured_outputs": {"json": {}}}, {}),
        ({"a_field_of_a_later_vllm": 1}, {}),
        ({}, {"X_Continuation": "off"}),
    ],
)
async def test_a_stream_that_cannot_go_on_exactly_ends_with_an_open_error(rig, replica, fleet, more, headers):
    cut_off_at([replica], 7)
    _, (*chunks, last) = await post(rig, STREAM | {"max_tokens": 20} | more, **headers)

    assert (len(chunks), last["error"]["type"]) == (7, "ReplicaLost")


async def test_a_request_that_breaks_every_replica_is_given_up(rig, replica, fleet):
    replica.simulated.cuts_off = lambda _: True
    _, (*chunks, last) = await post(rig, STREAM | {"max_tokens": 20})

    assert (len(chunks), "5 replicas failed" in last["error"]["message"]) == (5, True)
    with pytest.raises(FleetError, match="500: 5 replicas failed"):
        await sample(fleet, max_tokens=200, timeout=2)


async def test_a_request_for_a_minimum_version_is_held_and_holds_up_no_other(
    rig, replica, fleet, save_weights
):
    await replica.swap(save_weights(1))
    held = asyncio.create_task(post(rig, {"prompt": [1], "max_tokens": 2}, X_Min_Weight_Version="2"))
    await sample(fleet)
    assert not held.done()

    await replica.swap(save_weights(3))
    assert (await held)[1]["choices"][0]["weight_versions"][0]["version"] == "3"


@pytest.mark.parametrize("body", [{"stream": True}, {"stream": True, "stop": "."}, {}, {"stop": "."}])
async def test_a_request_for_an_exact_version_fails_rather_than_mix(rig, replica, fleet, save_weights, body):
    await replica.swap(save_weights(1))
    body = body | {"prompt": [1], "max_tokens": 150}
    running = asyncio.create_task(post(rig, body, X_Weight_Version="1:1"))
    await soon(lambda: replica.simulated.generated > 5)
    await replica.swap(save_weights(2))
    status, response = await running
    *chunks, last = response if body.get("stream") else [response]

    assert (status, last["error"]["code"]) == (200 if body.get("stream") else 409, 409)
    tokens = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
    assert tokens == cold_tokens(1, len(chunks))
    assert (await post(rig, body, X_Weight_Version="1"))[0] == 409
    assert (await post(rig, body | {"max_tokens": 1}, X_Weight_Version="2"))[0] == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"X_Weight_Version": "latest"},
        {"X_Min_Weight_Version": "-1"},
        {"X_Weight_Version": "1", "X_Min_Weight_Version": "1"},
        {"X_Continuation": "maybe"},
    ],
)
async def test_a_bad_header_is_named(rig, fleet, headers):
    status, response = await post(rig, {"prompt": [1]}, **headers)

    assert (status, next(iter(headers)).replace("_", "-") in response["error"]["message"]) == (400, True)


async def test_under_keep_a_version_that_read_only_the_prompt_is_told(rig, save_weights):
    replica = await rig.add_replica(slots=1)
    fleet = await rig.add_gateway()
    first = await start_generating(fleet, replica, max_tokens=100)
    second = asyncio.create_task(sample(fleet))
    await soon(lambda: len(replica.simulated.sequences) == 2)
    await replica.swap(save_weights(1, "Keep"))
    await first

    assert set((await second).versions) == {None, WeightVersion(1, 1)}
    assert (await second).oldest_version == WeightVersion(0, 0)


@given(st.text("aé€😀", min_size=1, max_size=6), st.data())
async def test_text_is_whole_wherever_the_break_falls(text, data):
    async def detokenize(tokens):
        return bytes(tokens).decode(errors="replace")

    prompt, tokens = list(b"Hi"), list(text.encode())
    cut = data.draw(st.integers(0, len(tokens) - 1))
    detokenizer = await IncrementalDetokenizer.if_needed(prompt + tokens[:cut], cut, detokenize)
    # As vLLM does: it tells only whole characters, and after a prompt that ends inside one, the prompt too.
    seen = bytes(tokens[:cut]).decode(errors="ignore")
    told = 0 if detokenizer else len(await detokenize(prompt + tokens[:cut]))
    for end in range(cut + 1, len(tokens) + 1):
        so_far = await detokenize(prompt + tokens[:end])
        new = "" if so_far.endswith("\ufffd") else so_far[told:]
        told += len(new)
        seen += await detokenizer.correct(new, tokens[end - 1 : end]) if detokenizer else new

    assert seen == text


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["n", "max_tokens", "content", "type"]), inner, max_size=2)
    ),
    max_leaves=4,
)
names = st.sampled_from(
    ["prompt", "messages", "sampling_params", "n", "max_tokens", "stream", "stream_options", "seed"]
)


@given(
    st.sampled_from(["/v1/completions", "/v1/chat/completions", "/inference/v1/generate"]),
    st.dictionaries(names, values) | values,
)
def test_any_body_is_refused_as_no_object_or_left_for_the_engine_to_judge(path, body):
    try:
        request = GenerationRequest(path, json.dumps(body).encode())
    except BadRequest:
        assert not isinstance(body, dict)
        return

    assert request.slots >= 1
    if request.can_continue():
        _, next_body = request.next_request([1], [2])
        assert json.loads(request.first_request())["stream"] is True
        assert json.loads(next_body)["stream"] is True
