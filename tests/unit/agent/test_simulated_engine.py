from tests.support.contracts.engine_contract import EngineContract


class TestSimulatedEngine(EngineContract):
    pass
