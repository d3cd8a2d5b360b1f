"""A vision model on real vLLM: where its pictures may come from, and what a swap does to those it saw."""

import asyncio
import uuid
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from safetensors.torch import load_file

from rollout_fleet.protocol.http import bearer
from tests.engine.broadcaster import Broadcaster
from tests.support.models.tiny_llama import TOLERANCE, with_adapter
from tests.support.models.tiny_vision import (
    build_vision_model,
    data_url,
    logprobs_given_picture,
    png,
    save_vision_model,
)
from tests.support.rig import TOKEN, Server

PICTURE = 7
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def open_vision(start_vllm, tmp_path_factory):
    """This engine may fetch from one host, and takes adapters on its vision tower."""
    folder = tmp_path_factory.mktemp("open-vision")
    with start_vllm(
        folder,
        model=save_vision_model(folder / "base"),
        lora={"maxRank": 8},
        media_hosts=["127.0.0.1"],
        extra_args=["--enable-tower-connector-lora"],
    ) as engine:
        yield engine


@pytest.fixture
def vllm(vision):
    return vision


def showing(url):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it?"}]
    return {"messages": [{"role": "user", "content": parts}]}


async def post(rig, path, body):
    async with rig.session.post(rig.gateway.url + path, json=body, headers=bearer(TOKEN)) as response:
        return response.status, await response.json()


async def look(rig, url=None, **fields):
    """With a salt of its own, so that only the encoder's cache can spare the engine any work."""
    options = {"max_tokens": 4, "ignore_eos": True, "logprobs": True, "return_token_ids": True}
    body = showing(url or data_url(PICTURE)) | options | {"cache_salt": uuid.uuid4().hex} | fields
    status, answer = await post(rig, CHAT, body)
    assert status == 200, answer
    return answer


def error_under(model, answer):
    (choice,) = answer["choices"]
    sampled = [token["logprob"] for token in choice["logprobs"]["content"]]
    expected = logprobs_given_picture(model, answer["prompt_token_ids"] + choice["token_ids"], PICTURE)
    return max(abs(got - want) for got, want in zip(sampled, expected[-len(sampled) :], strict=True))


@asynccontextmanager
async def callers_showing_the_picture(rig):
    await look(rig)
    is_wanted = True

    async def keep_looking():
        while is_wanted:
            await look(rig, max_tokens=1)

    async with asyncio.TaskGroup() as callers:
        for _ in range(4):
            callers.create_task(keep_looking())
        yield
        is_wanted = False


@asynccontextmanager
async def picture_server(host):
    """Yields its URL and the paths that were asked of it. With `?to=URL` it redirects."""
    asked = []

    async def serve(request):
        asked.append(request.path)
        if "to" in request.query:
            raise web.HTTPFound(request.query["to"])
        return web.Response(body=png(PICTURE), content_type="image/png")

    app = web.Application()
    app.router.add_get("/{name}", serve)
    server = await Server().start(app, host)
    try:
        yield server.url + "/picture.png", asked
    finally:
        await server.stop()


async def test_a_picture_is_encoded_again_after_a_reload_under_every_policy(rig, replica, fleet):
    engine = await replica.engine()
    for seed, policy in enumerate(["Keep", "Recompute", "Drain", "Abort"], start=1):
        save_vision_model(rig.store / str(seed), seed)
        async with callers_showing_the_picture(rig):
            agent_status = await replica.swap(rig.update(seed, policy))

        assert (agent_status.failures, agent_status.last_swap.method) == ({}, "Reload")
        assert error_under(build_vision_model(seed), await look(rig)) < TOLERANCE
        await engine.api.check_health()  # which fails once another process has taken its place


async def test_a_picture_is_encoded_again_after_a_direct_transfer_and_a_sleep(rig, replica, fleet, tmp_path):
    engine = await replica.engine()
    first, second = (load_file(save_vision_model(tmp_path / str(n), n) / "model.safetensors") for n in (1, 2))
    run = await fleet.begin(first)
    await look(rig)
    await replica.sleep(level=2)
    await replica.wake()
    assert error_under(build_vision_model(1), await look(rig)) < TOLERANCE

    trainer = await asyncio.to_thread(Broadcaster, run.direct_transfer())
    async with callers_showing_the_picture(rig):
        await asyncio.to_thread(trainer.send, second)
    assert error_under(build_vision_model(2), await look(rig)) < TOLERANCE
    await engine.api.check_health()


async def test_by_default_only_inline_media_is_taken(rig, fleet, tmp_path):
    (file := tmp_path / "picture.png").write_bytes(png(PICTURE))
    async with picture_server("127.0.0.1") as (url, asked):
        pil = {"messages": [{"role": "user", "content": [{"type": "image_pil", "image_pil": url}]}]}
        parts = {
            "token_ids": [5, 6],
            "sampling_params": {},
            "content_parts": [{"type": "image_url", "url": url}],
        }
        requests = [
            *(
                (path, body)
                for path in (CHAT, "/tokenize")
                for body in (showing(url), showing(file.as_uri()), pil)
            ),
            ("/inference/v1/generate", parts),
        ]
        answers = [await post(rig, path, body) for path, body in requests]

    assert ([status for status, _ in answers], asked) == ([400] * len(requests), []), answers
    status, answer = await post(rig, "/tokenize", showing(data_url(PICTURE)))
    assert (status, answer["count"] > 64) == (200, True)


async def test_an_allowed_host_is_fetched_from_and_no_redirect_leaves_the_list(rig, open_vision):
    await rig.add_replica(open_vision.url)
    await rig.add_gateway()
    async with picture_server("127.0.0.1") as (allowed, _), picture_server("127.0.0.2") as (other, asked):
        assert error_under(build_vision_model(0), await look(rig, allowed)) < TOLERANCE
        for path in (CHAT, "/tokenize"):
            for url in (other, f"{allowed}?to={other}"):
                status, answer = await post(rig, path, showing(url))
                assert (400 <= status < 500, asked) == (True, []), answer


async def test_a_picture_is_encoded_again_under_a_new_adapter_on_the_vision_tower(rig, open_vision):
    replica = await rig.add_replica(open_vision.url)
    await rig.add_gateway()
    engine = await replica.engine()
    for seed, policy in enumerate(["Keep", "Recompute", "Drain", "Abort"], start=1):
        model = with_adapter(build_vision_model(0), seed, target_modules=r".*vision_model.*(fc1|fc2|v_proj)")
        async with callers_showing_the_picture(rig):
            await rig.publish(replica, model, seed, policy, adapter=True)
        answer = await look(rig)

        assert error_under(model, answer) < TOLERANCE < error_under(build_vision_model(0), answer)
        await engine.api.check_health()
    assert error_under(build_vision_model(0), await look(rig, model=open_vision.model)) < TOLERANCE
