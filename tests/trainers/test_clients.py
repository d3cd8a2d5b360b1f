"""Unmodified clients from PyPI drive a fleet.

A gap is the largest difference between the fleet's logprobs for a sample and the trainer's own.
"""

from tests.support.models.tiny_llama import TOLERANCE


def test_the_openai_sdk_samples_and_trl_syncs_adapters(run_client):
    seen = run_client("openai_and_trl.py", lora={"maxRank": 8}, transfer=None)

    assert seen.openai == {
        "completion": ["length", 5, "0"],
        "chat": ["assistant", 5],
        "stream": True,
        "errors": ["NotFoundError", "BadRequestError"],
    }
    assert (seen.trl_chooses_adapters, seen.syncs) == (True, ["Adapter"] * 2)
    assert len(seen.gaps) == 4
    assert max(seen.gaps) < TOLERANCE < seen.gap_to_base


def test_skyrl_syncs_three_deltas_and_sleeps(run_client):
    seen = run_client("skyrl_deltas.py", transfer=None)

    assert len(seen.gaps) == 4
    assert max(seen.gaps) < TOLERANCE < seen.gap_to_base
    assert (seen.syncs, seen.world_size, seen.slept) == (["InPlace"] * 3, [1, 1], [True, False])


def test_vllms_own_client_transfers_weights_directly(run_client):
    seen = run_client("vllm_transfer.py")

    assert len(seen.gaps) == 2
    assert max(seen.gaps) < TOLERANCE < seen.gap_to_base
    assert seen.syncs == ["Transfer"] * 2
