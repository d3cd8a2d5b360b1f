from tests.support.contracts.in_place_contract import InPlaceContract


class TestOnTheCpu(InPlaceContract):
    device = "cpu"
