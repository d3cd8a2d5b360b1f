"""The proof, on a model small enough to be loaded wrongly on purpose."""

import pytest
import torch

from rollout_fleet.plugin.worker.proof.load_map import build_load_map, fingerprints, reload_and_prove


class Rank(torch.nn.Module):
    """The second of two ranks: it fuses its halves of `q` and `k`, and skips the tensor `unused`."""

    def __init__(self, shuffles=False):
        super().__init__()
        self.qk = torch.nn.Parameter(torch.empty(5, 3, dtype=torch.bfloat16), requires_grad=False)
        self.norm = torch.nn.Parameter(torch.empty(3), requires_grad=False)
        self.shuffles = shuffles
        self.reload(checkpoint(0))

    def load_weights(self, weights):
        for name, tensor in weights:
            if name in "qk":
                self.qk.data.narrow(0, 2 * "qk".index(name), 2).copy_(tensor[2:])
                self.qk.data[4:].fill_(0)
            elif name == "norm":
                self.norm.data.copy_(tensor)

    def reload(self, weights):
        self.load_weights(weights)
        if self.shuffles:
            self.qk.data.copy_(self.qk.flip(1))


def checkpoint(seed, without=None):
    torch.manual_seed(seed)
    shapes = {"q": (4, 3), "k": (4, 3), "norm": (3,), "unused": (2,)}
    tensors = {name: torch.randn(shape) for name, shape in shapes.items()}
    return [(name, tensor) for name, tensor in tensors.items() if name != without]


def prove(rank, reload, without=None):
    return reload_and_prove(rank, build_load_map(rank, checkpoint(0)), lambda: checkpoint(1, without), reload)


def test_the_load_map_learns_what_the_loader_reads_and_writes_nothing():
    rank = Rank()
    before = {name: tensor.clone() for name, tensor in rank.state_dict().items()}
    load_map = build_load_map(rank, checkpoint(0))
    build_load_map(rank, checkpoint(1))

    assert load_map.required == {"q", "k", "norm"}
    assert load_map.compared == {"qk": 12, "norm": 3}
    assert not load_map.transformed
    assert load_map.shapes["unused"] == (2,)
    assert all(torch.equal(tensor, before[name]) for name, tensor in rank.state_dict().items())


@pytest.mark.parametrize("shuffles", [False, True])
def test_a_true_reload_is_proven(shuffles):
    rank = Rank(shuffles)

    assert prove(rank, rank.reload) is None


def test_a_reload_that_leaves_out_the_shuffle_differs_from_the_cold_start():
    rank = Rank(shuffles=True)
    cold = fingerprints(rank, build_load_map(rank, checkpoint(0)).transformed)
    rank.reload(checkpoint(0))
    assert fingerprints(rank, cold) == cold != {}

    rank.load_weights(checkpoint(0))
    assert fingerprints(rank, cold) != cold


def test_a_reload_that_did_nothing_is_caught():
    assert prove(Rank(), lambda weights: None) == "parameter qk differs from the checkpoint"


def test_one_wrong_bit_is_caught():
    rank = Rank()

    def reload_badly(weights):
        rank.reload(weights)
        rank.qk.data.view(torch.int16)[3, 2] ^= 1

    assert prove(rank, reload_badly) == "parameter qk differs from the checkpoint"


def test_a_checkpoint_that_covers_part_of_a_parameter_is_caught():
    rank = Rank()

    assert prove(rank, rank.reload, without="k") == "the checkpoint covers 6 of 12 elements of qk"


def test_a_transformed_parameter_must_at_least_be_rewritten():
    rank = Rank(shuffles=True)

    assert build_load_map(rank, checkpoint(0)).transformed == {"qk"}
    assert (
        prove(rank, lambda weights: rank.norm.data.copy_(dict(weights)["norm"]))
        == "parameter qk was not rewritten"
    )


def test_running_out_of_memory_does_not_weaken_the_proof():
    def exhausted():
        raise torch.OutOfMemoryError
        yield

    with pytest.raises(torch.OutOfMemoryError):
        build_load_map(Rank(), exhausted())


def test_parameters_that_no_longer_fit_the_loader_all_count_as_transformed():
    rank = Rank()
    rank.qk.data = rank.qk.data.t().contiguous()
    load_map = build_load_map(rank, checkpoint(0))

    assert not load_map.compared
    assert load_map.transformed == {"qk", "norm"}
    assert load_map.required == {"q", "k", "norm", "unused"}
