import pytest

from tests.support.contracts.in_place_contract import InPlaceContract


@pytest.mark.gpu
class TestOnCuda(InPlaceContract):
    device = "cuda"
