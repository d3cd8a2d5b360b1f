"""Retrying, task groups, and a call that many share."""

import asyncio
from itertools import islice

import pytest

from rollout_fleet.runtime import clock
from rollout_fleet.runtime.recent import Recent
from rollout_fleet.runtime.retry import backoff, retry
from rollout_fleet.runtime.tasks import task_group
from tests.support.waiting import soon

pytestmark = pytest.mark.virtual_time


def failing(*errors):
    """Returns an attempt that raises each error in turn, and then succeeds."""
    left = list(errors)

    async def attempt():
        if left:
            raise left.pop(0)
        return "done"

    return attempt


async def test_a_failure_that_passes_is_waited_out():
    began = clock.monotonic()

    assert await retry(failing(OSError(), OSError()), on=OSError, within=30, pause=2) == "done"
    assert clock.monotonic() - began == pytest.approx(4)


async def test_the_first_error_after_the_deadline_is_raised():
    with pytest.raises(OSError, match=r"^3$"):
        await retry(failing(*map(OSError, range(9))), on=OSError, within=5, pause=2)


@pytest.mark.parametrize("error", [KeyError("passing"), OSError("lasting")])
async def test_an_error_that_will_not_pass_is_raised_at_once(error):
    with pytest.raises(type(error)):
        await retry(failing(error), on=OSError, when=lambda each: "passing" in str(each), within=30, pause=1)


def test_pauses_double_up_to_the_longest_and_differ_between_callers():
    pauses = list(islice(backoff(1, 8), 6))

    assert all(0.5 <= pause / mean <= 1.5 for pause, mean in zip(pauses, (1, 2, 4, 8, 8, 8), strict=True))
    assert pauses != list(islice(backoff(1, 8), 6))


async def test_a_task_group_raises_the_first_error_with_its_cause_and_cancels_the_rest():
    error = OSError("the first")
    error.__cause__ = cause = KeyError()
    with pytest.raises(OSError, match="the first") as raised:
        async with task_group() as tasks:
            endless = tasks.create_task(asyncio.Event().wait())
            tasks.create_task(failing(error)())

    assert (raised.value.__cause__, endless.cancelled()) == (cause, True)


async def test_callers_share_one_call_even_if_the_first_leaves():
    calls, may_end = [], asyncio.Event()

    async def fetch():
        calls.append(len(calls))
        await may_end.wait()
        return len(calls)

    recent = Recent(fetch, lambda: 3600)
    first = asyncio.create_task(recent.get())
    await soon(lambda: calls)
    first.cancel()
    may_end.set()

    assert [await recent.get(), await recent.get()] == [1, 1]
