"""The stream of an agent's statuses."""

import asyncio
import contextlib

import msgspec
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from rollout_fleet.protocol.http import bearer
from rollout_fleet.protocol.replica import AGENT_STATUS_PATH, AgentStatus
from rollout_fleet.runtime.http import feed
from tests.support.rig import TOKEN

pytestmark = pytest.mark.virtual_time


@pytest.fixture
async def follow(rig):
    """Takes an agent's URL, or a handler that stands in for one. Returns the stream of its statuses."""
    async with contextlib.AsyncExitStack() as cleanup:

        async def start(agent):
            if callable(agent):
                app = web.Application()
                app.router.add_get(AGENT_STATUS_PATH, agent)
                agent = (await rig.serve(app)).url
            statuses = feed.follow_statuses(rig.session, agent, TOKEN)
            return await cleanup.enter_async_context(contextlib.aclosing(statuses))

        yield start


async def next_of(statuses):
    return await asyncio.wait_for(anext(statuses), 120)


async def test_one_request_brings_every_change(rig, replica):
    url = replica.server.url + AGENT_STATUS_PATH
    async with rig.session.get(url, headers=bearer(TOKEN)) as stream:
        seen = [await stream.content.readline()]
        for name in ("a", "b"):
            await replica.direct(model_names=(name,))
            seen.append(await stream.content.readline())

    names = [msgspec.json.decode(line, type=AgentStatus).agent_spec.model_names for line in seen]
    assert names == [(), ("a",), ("b",)]


async def test_a_quiet_agent_is_not_taken_for_a_lost_one_but_a_stopped_one_is(replica, follow):
    statuses = await follow(replica.server.url)
    assert (await next_of(statuses)).in_rotation

    news = asyncio.create_task(next_of(statuses))
    await asyncio.sleep(60)
    assert not news.done()

    await replica.server.stop()
    assert await news is None


async def test_a_frozen_agent_is_taken_for_a_lost_one(follow):
    async def answer(request):
        await (stream := web.StreamResponse()).prepare(request)
        await stream.write(b'{"revision": "1"}\n')
        await asyncio.Future()

    statuses = await follow(answer)

    assert [await next_of(statuses) for _ in range(2)] == [AgentStatus(revision="1"), None]


async def test_an_agent_that_streams_only_when_asked_to_is_asked(follow):
    async def answer(request):
        return web.Response(body=b'{"revision": "1"}\n' if "stream" in request.query else b"")

    assert await next_of(await follow(answer)) == AgentStatus(revision="1")


async def test_a_stream_that_breaks_off_in_a_status_shows_a_lost_agent(follow):
    async def answer(_):
        return web.Response(body=b'{"revision": "1"}\n{"revision": "2", "in_rot')

    statuses = await follow(answer)

    assert [await next_of(statuses) for _ in range(2)] == [AgentStatus(revision="1"), None]


@given(count=st.integers(1, 8), cuts=st.sets(st.integers(0, 60)), ending=st.sampled_from([b"\n", b"\n\n"]))
def test_however_the_bytes_arrive_lines_are_whole_and_in_order_and_end_on_the_last(count, cuts, ending):
    lines = [b"line %d" % number for number in range(count)]
    data, edges = ending.join(lines) + ending, sorted({0, *cuts})

    class Content:
        async def iter_any(self):
            for start, end in zip(edges, [*edges[1:], None], strict=True):
                yield data[start:end]

    async def read():
        return [line async for line in feed._newest_lines(Content())]

    seen = asyncio.run(read())
    assert seen == [line for line in lines if line in seen]
    assert seen[-1] == lines[-1]
