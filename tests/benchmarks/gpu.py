"""Measures a publish and a swap in place on a CUDA device, against copying all weights. It needs no vLLM."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollout_fleet.plugin.worker.learning.plain_loading import learn_plain_model
from rollout_fleet.plugin.worker.proof.placement import as_bits, holds
from rollout_fleet.plugin.worker.strategies.edits import find_edits, follow_changes
from rollout_fleet.plugin.worker.strategies.writes import Write
from tests.benchmarks.support import trainer
from tests.benchmarks.support.size import IS_TINY, sized

QWEN3_8B = {
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
SIZES = sized(
    QWEN3_8B,
    tiny=QWEN3_8B | {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1},
)
CHANGED_SHARE = 0.01
REPEATS = sized(5, tiny=1)
METHOD = (
    f"A Transformers model of Qwen3-8B's shape with random bfloat16 weights, in which "
    f"{CHANGED_SHARE:.0%} of the elements change, evenly spread. The plugin's own code learns the layout, "
    "prepares the changes, and then "
    "writes and reads them back, which is the part in the pause. The baselines copy every tensor from host "
    f"memory, pageable as a mapped file is, or pinned. They take turns {REPEATS} times on an idle device. "
    "There is no vLLM, so its own pause and resume do not count. The trainer's side publishes "
    f"{REPEATS} such steps of the same model into a store that keeps nothing. It is blocked while the "
    "changes are found, and its baseline is a whole copy into pinned memory that is already in use."
)


class Engine(torch.nn.Module):
    """A model with the one method of vLLM's models that the plugin calls."""

    def __init__(self, device):
        super().__init__()
        with device:
            config = AutoConfig.for_model("qwen3", **SIZES)
            self.model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
        self.weights = dict(self.model.named_parameters())

    def load_weights(self, weights):
        for name, tensor in weights:
            self.weights[name].copy_(tensor, non_blocking=True)


def take_step(weights):
    """Returns the next checkpoint in host memory, and the changes in it as the agent would list them."""
    new, changes = {}, {}
    for name, live in weights.items():
        old = live.view(-1)
        indices = (torch.rand(len(old), device=old.device) < CHANGED_SHARE).nonzero().view(-1)
        stepped = old.clone()
        as_bits(stepped)[indices] += 1
        new[name] = stepped.view_as(live).cpu()
        changes[name] = [(indices.cpu().numpy(), old[indices].cpu(), stepped[indices].cpu())]
    return new, changes


def run():
    assert IS_TINY or torch.cuda.is_available(), "This benchmark needs a CUDA device."
    is_cuda = torch.cuda.is_available()
    torch.manual_seed(0)
    engine = Engine(torch.device("cuda" if is_cuda else "cpu"))
    model_bytes = sum(each.nbytes for each in engine.weights.values())
    samples = trainer.measure_on_device(engine.weights, CHANGED_SHARE, REPEATS)
    old = {name: each.to("cpu", copy=True) for name, each in engine.weights.items()}
    pinned = {name: each.pin_memory() if is_cuda else each for name, each in old.items()}
    new, changes = take_step(engine.weights)
    placements = learn_plain_model(engine, old).placements

    def timed(name, work, *arguments):
        with samples.timing(f"{name}_seconds"):
            result = work(*arguments)
            if is_cuda:
                torch.cuda.synchronize()
        return result

    for _ in range(REPEATS):
        timed("prepare_by_comparing", Write, find_edits(placements, new.__getitem__))
        write = timed("prepare", Write, follow_changes(placements, changes.__getitem__))
        assert timed("write", write.apply) is None
        assert all(holds(placement, new[placement.tensor]) for placement in placements)
        timed("copy", engine.load_weights, old.items())
        timed("pinned_copy", engine.load_weights, pinned.items())

    figures = {
        "write_vs_full_copy": samples.ratio("write_seconds", "copy_seconds"),
        "write_vs_pinned_full_copy": samples.ratio("write_seconds", "pinned_copy_seconds"),
        "trainer_blocked_vs_pinned_copy": samples.ratio("trainer_blocked_seconds", "trainer_copy_seconds"),
        "trainer_memory_vs_model": samples.median("trainer_added_bytes") / model_bytes,
        "bytes_vs_full": samples.median("delta_bytes") / model_bytes,
        **{name: samples.median(name) for name in samples},
    }
    device = torch.cuda.get_device_name() if is_cuda else "cpu"
    return {
        "figures": figures,
        "method": METHOD,
        "samples": samples,
        "device": device,
        "torch": torch.__version__,
    }
