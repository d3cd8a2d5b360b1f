"""Unmodified clients from PyPI. A gap is the largest between the fleet's logprobs and the trainer's own."""

from tests.support.models.tiny_llama import TOLERANCE


def test_the_openai_sdk_and_trl(against):
    seen = against("openai_and_trl.py", lora={"maxRank": 8}, transfer=None)

    assert seen.openai == {
        "completion": ["length", 5, "0"],
        "chat": ["assistant", 5],
        "stream": True,
        "errors": ["NotFoundError", "BadRequestError"],
    }
    assert (seen.trl_chooses_adapters, seen.syncs) == (True, ["Adapter"] * 2)
    assert (len(seen.gaps), max(seen.gaps) < TOLERANCE < seen.gap_to_base) == (4, True)


def test_skyrl_through_three_delta_syncs(against):
    seen = against("skyrl_deltas.py", transfer=None)

    assert (len(seen.gaps), max(seen.gaps) < TOLERANCE < seen.gap_to_base) == (4, True)
    assert (seen.syncs, seen.world_size, seen.slept) == (["InPlace"] * 3, [1, 1], [True, False])


def test_vllms_own_weight_sync_client(against):
    seen = against("vllm_transfer.py")

    assert (len(seen.gaps), max(seen.gaps) < TOLERANCE < seen.gap_to_base) == (2, True)
    assert seen.syncs == ["Transfer"] * 2
