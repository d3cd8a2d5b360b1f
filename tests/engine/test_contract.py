from tests.support.contracts.engine_contract import EngineContract


class TestRealVllm(EngineContract):
    pass
