"""After an upgrade, agents of the last release work with the operator and gateways of this one."""

import json

import msgspec

from rollout_fleet import WeightVersion
from rollout_fleet.protocol.http import bearer
from rollout_fleet.protocol.replica import AGENT_SPEC_PATH, AgentSpec, AgentStatus
from tests.support.processes import ROOT
from tests.support.rig import TOKEN

SAMPLE = json.loads((ROOT / "tests/unit/samples/report-0.1.json").read_text())
"""An older agent's status, which holds the spec that it was given too."""
_MAPS = ("staged", "failures", "step_seconds")


def from_next_release(message, is_map=False):
    """Returns the message with a field that nobody knows yet in each of its objects."""
    if not isinstance(message, dict):
        return message
    fields = {name: from_next_release(value, name in _MAPS) for name, value in message.items()}
    return fields if is_map else fields | {"next_release": [1]}


def fields_of(message, path=""):
    """Returns the path of every field, at any depth."""
    inner = message.items() if isinstance(message, dict) else ()
    return {path}.union(*(fields_of(value, f"{path}/{name}") for name, value in inner))


def test_the_last_releases_status_is_understood_and_no_field_that_it_reads_is_gone():
    status = msgspec.convert(SAMPLE, AgentStatus)

    assert (status.serving, status.agent_spec.may_swap_to) == (WeightVersion(1, 7), "uid-8")
    assert fields_of(SAMPLE) <= fields_of(msgspec.to_builtins(status))
    assert msgspec.convert(from_next_release(SAMPLE), AgentStatus) == status


async def test_an_agent_follows_a_spec_of_the_next_release(rig, replica, save_weights):
    update = save_weights(1)
    push = {"sequence": 100, "directive": msgspec.to_builtins(AgentSpec(update, may_swap_to=update.id))}
    url = replica.server.url + AGENT_SPEC_PATH
    async with rig.session.put(url, json=from_next_release(push), headers=bearer(TOKEN)) as reply:
        assert reply.status == 204

    await replica.until(lambda status: status.serving == update.version)
