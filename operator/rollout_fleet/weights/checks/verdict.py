"""Judges a version from its outline, by the same checks that it will meet when it is staged."""

import math

from msgspec import Struct

from rollout_fleet.protocol.engine import Layout
from rollout_fleet.protocol.served_model import ServedModel, WeightSamples
from rollout_fleet.weights.checks.fit import check_fit, check_tied_head, refuse_non_finite
from rollout_fleet.weights.checks.model_files import check_model_files
from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.format.manifest import TensorRecord

_BFLOAT16_STEP = 2**-7
_FLOAT16_STEP_AT_ZERO = 2**-24


class VersionOutline(Struct, frozen=True):
    """All that the checks need of a version. It is the body at `FIT_PATH`."""

    tensors: dict[str, TensorRecord]
    non_finite: frozenset[str] = frozenset()
    """The tensors that hold a NaN or an infinity."""
    files: dict[str, bytes] = {}
    base_samples: WeightSamples = {}
    """For an adapter, from the model that it was trained on."""


class FitVerdict(Struct, frozen=True):
    """The answer at `FIT_PATH`."""

    fault: str | None = None
    """Why the version would be refused, if it would."""
    probe_tokens: tuple[int, ...] = ()
    is_quantized: bool = False


def judge(version: VersionOutline, layout: Layout) -> FitVerdict:
    if layout.unprovable:
        return FitVerdict(f"This engine's weights cannot be swapped: {layout.unprovable}.")
    try:
        check_fit(version.tensors, layout)
        for name in sorted(version.non_finite):
            refuse_non_finite(name, layout)
        check_tied_head(version.tensors, layout)
        if layout.model:
            check_model_files(version.files, layout.model)
            _check_base(version.base_samples, layout.model)
    except BadWeights as error:
        return FitVerdict(str(error))
    return (
        FitVerdict(None, layout.model.probe_tokens, layout.model.is_quantized)
        if layout.model
        else FitVerdict()
    )


def _check_base(samples: WeightSamples, served: ServedModel) -> None:
    """Either side may have loaded the base in 16 bits, so values may differ by their rounding."""
    for name in sorted(samples.keys() & served.weight_samples.keys()):
        pairs = zip(samples[name], served.weight_samples[name], strict=False)  # a shard may be narrow
        if not all(
            math.isclose(*pair, rel_tol=_BFLOAT16_STEP, abs_tol=_FLOAT16_STEP_AT_ZERO) for pair in pairs
        ):
            raise BadWeights(
                f"The adapter sits on another base model than {served.name}, which the fleet would apply it "
                f"to: their {name} differ. Use a fleet whose spec.model is that base, or publish the whole "
                "model after merge_adapter()."
            )
