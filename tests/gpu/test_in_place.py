import pytest

from tests.support.in_place_suite import InPlaceSuite


@pytest.mark.gpu
class TestOnCuda(InPlaceSuite):
    device = "cuda"
