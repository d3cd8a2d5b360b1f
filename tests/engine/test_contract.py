from tests.support.engine_contract import EngineContract


class TestRealVllm(EngineContract):
    pass
