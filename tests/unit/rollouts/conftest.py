"""A run over the fleet of simulated engines."""

import pytest

from tests.support.models.toy_serving import model


@pytest.fixture
async def run(fleet):
    return await fleet.begin(model(0))
