"""What the fleet says of itself to a trainer that takes it for one vLLM server."""

from rollout_fleet.agent.engine.vllm.server_info import as_one_server
from tests.support.generating import sample


def test_the_configuration_holds_no_secret():
    config = {
        "model_config": {"hf_token": "hf_1", "tokenizer": "t"},
        "load_config": {"model_loader_extra_config": {"k": 1}},
    }

    assert as_one_server(config) == {
        "model_config": {"hf_token": None, "tokenizer": "t"},
        "load_config": {"model_loader_extra_config": None},
        "parallel_config": {"data_parallel_size": 1},
    }


async def test_an_adapters_name_means_the_policy_and_any_other_is_left_for_the_engine(
    replica, fleet, save_weights
):
    await replica.direct(model_names=("trl-policy-v1",))
    await replica.swap(save_weights(1, model_name="trl-policy-v1"))
    for name in ("trl-policy-v1", "other"):
        await sample(fleet, extra_body={"model": name})

    assert [body.get("model") for body in replica.simulated.requests] == [None, "other"]
