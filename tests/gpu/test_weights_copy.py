"""Copying a trainer's weights off a GPU."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

from rollout_fleet.client.runs.default_probe import make_probe
from rollout_fleet.client.trainer import host_memory
from rollout_fleet.client.trainer.host_memory import allocate_pinned
from rollout_fleet.client.trainer.weights_copy import WeightsCopy
from rollout_fleet.client.trainer.weights_gather import Wanted, gather_to_all, gather_to_owners
from rollout_fleet.client.trainer.weights_source import Source
from tests.support.contents import bytes_of

pytestmark = pytest.mark.gpu

TOKENS = list(range(2, 66))
BUSY_CYCLES = 10**9


def raw(tensor):
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def build_model():
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model("llama", vocab_size=258, attention_dropout=0.5, **sizes)
    )


@pytest.fixture
def nccl_only(tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path / 'meeting'}", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_copies_are_queued_into_pinned_memory_and_are_all_done_when_the_copy_returns(monkeypatch):
    state = {f"layer.{number}": torch.randn(1000, 333, device="cuda").T for number in range(8)}
    copier, queued = WeightsCopy(dict.fromkeys(state, "BF16")), []
    copier.fill(Source({name: tensor.cpu() for name, tensor in state.items()}))  # as before model.cuda()
    copy_one = WeightsCopy._copy

    def watched(self, *arguments):
        copy_one(self, *arguments)
        queued.append(not torch.cuda.current_stream().query())

    monkeypatch.setattr(WeightsCopy, "_copy", watched)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch._foreach_add_(list(state.values()), 1)
        copier.fill(Source(state))  # the first work on a stream allocates, which may wait for the device
        queued.clear()
        torch._foreach_add_(list(state.values()), 1)
        torch.cuda._sleep(BUSY_CYCLES)
        copied = bytes_of(copier.fill(Source(state)).tensors)

    assert queued == [True] * len(state)
    assert all(torch.from_numpy(array).is_pinned() for array in copier._arrays.values())
    assert copied == {name: raw(tensor.bfloat16()) for name, tensor in state.items()}


def test_an_iterator_may_reuse_its_buffer_on_another_stream():
    buffer, side = torch.empty(2**24, device="cuda"), torch.cuda.Stream()

    def pairs():
        for number in range(4):
            with torch.cuda.stream(side):
                buffer.fill_(number)
            side.synchronize()
            yield f"layer.{number}", buffer

    copied = bytes_of(WeightsCopy().fill(Source(pairs())).tensors)

    assert copied == {f"layer.{n}": raw(torch.full((2**24,), float(n))) for n in range(4)}


def test_memory_is_unpinned_when_it_is_freed():
    for _ in range(20):  # the allocator hands out the same address again, which CUDA pins only once
        array = allocate_pinned(2**22 + 5, "cuda")
        assert (len(array), torch.from_numpy(array).is_pinned()) == (2**22 + 5, True)
        del array
        gc.collect()


def test_weights_are_copied_and_training_goes_on_when_cuda_refuses_to_pin(monkeypatch):
    monkeypatch.setattr(host_memory, "_FOR_ALL_DEVICES", 2**20)  # no such flag
    state = {"layer": torch.randn(1000, 333, device="cuda")}
    copier = WeightsCopy({"layer": "BF16"})

    copied = bytes_of(copier.fill(Source(state)).tensors)

    assert torch.ones(3, device="cuda").sum().item() == 3
    assert copied == {"layer": raw(state["layer"].bfloat16())}
    assert not torch.from_numpy(copier._arrays["layer"]).is_pinned()


@pytest.mark.parametrize("offload", [False, True], ids=["on the GPU", "CPU offload"])
def test_fsdp2_is_gathered_copied_and_probed_with_only_nccl(nccl_only, offload):
    model = build_model()
    whole = copy.deepcopy(model)
    for module in (*model.model.layers, model):
        fully_shard(module, **({"offload_policy": CPUOffloadPolicy()} if offload else {}))
    state, expected = model.state_dict(), whole.state_dict()
    halved = {name: raw(tensor.bfloat16()) for name, tensor in expected.items()}
    wanted = {name: Wanted(tensor, torch.bfloat16, 0) for name, tensor in state.items()}

    assert {tensor.to_local().device.type for tensor in state.values()} == {"cpu" if offload else "cuda"}
    assert {name: raw(tensor) for name, tensor in gather_to_owners(wanted)} == halved
    assert {name: raw(gather_to_all(tensor, torch.bfloat16)) for name, tensor in state.items()} == halved
    assert bytes_of(WeightsCopy(dict.fromkeys(state, "BF16")).fill(Source(model)).tensors) == halved

    parameters, random_state = list(model.parameters()), torch.cuda.get_rng_state()
    probe = make_probe(model, TOKENS, is_fleet_quantized=False)
    reference = make_probe(whole, TOKENS, is_fleet_quantized=False)

    assert probe.logprobs == pytest.approx(reference.logprobs, abs=1e-3)
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    assert torch.equal(torch.cuda.get_rng_state(), random_state)
    tokens = torch.tensor([TOKENS], device="cuda")
    model(tokens, labels=tokens).loss.backward()
    assert all(parameter.grad is not None for parameter in parameters)
