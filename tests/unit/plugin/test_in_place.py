from tests.support.in_place_suite import InPlaceSuite


class TestOnTheCpu(InPlaceSuite):
    device = "cpu"
