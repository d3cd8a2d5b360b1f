"""What an engine would tell of a Transformers model, so that a simulated one can stand for it."""

import json

from rollout_fleet.protocol.engine import HEAD, Layout
from rollout_fleet.protocol.served_model import ServedModel, sampling

TEMPLATE = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
PROBE_TOKENS = tuple(range(2, 50))


def layout_of(model, dtype="F32", **served):
    """Returns the layout of an engine with adapters. `served` overrides fields of its `ServedModel`."""
    state, samples = model.state_dict(), {}
    shapes = {name: tuple(tensor.shape) for name, tensor in sampling(state.items(), samples) if name != HEAD}
    fields = {"stop_tokens": {1: "</s>"}, "chat_templates": (TEMPLATE,), "weight_samples": samples}
    return Layout(
        shapes=shapes,
        required=frozenset(shapes),
        floating=frozenset(shapes),
        tied_head=True,
        dtypes=dict.fromkeys(state, dtype),
        max_rank=8,
        adaptable=frozenset(name.removesuffix(".weight") for name in shapes if "_proj" in name),
        model=ServedModel("acme/tiny", json.dumps(model.config.to_dict()), **fields | served),
    )
