from tests.support.engine_contract import EngineContract


class TestSimulatedEngine(EngineContract):
    pass
