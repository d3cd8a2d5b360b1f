"""A MoE layer's experts are saved either fused or one by one. Both hold the same bytes, in the same order.

`experts.gate_up_proj` is [experts, 2 * inner, hidden], and `experts.down_proj` is [experts, hidden, inner].
"""

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

Shape = tuple[int, ...]

_SINGLE = re.compile(r"(.+\.experts)\.([0-9]{1,6})\.(gate_proj|up_proj|down_proj)\.weight")
_FUSED = re.compile(r"(.+\.experts)\.(gate_up_proj|down_proj)")
_HALVES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Cut(NamedTuple):
    """Elements of a saved tensor."""

    name: str
    start: int
    end: int


class Recipe(NamedTuple):
    """A tensor of this shape is these cuts, end to end."""

    shape: Shape
    cuts: tuple[Cut, ...]


def find_recipes(wanted: Iterable[str], saved: Mapping[str, Shape]) -> dict[str, Recipe]:
    """For each wanted tensor that is saved only in the other way."""
    recipes = ((name, _split(name, saved) or _join(name, saved)) for name in wanted if name not in saved)
    return {name: recipe for name, recipe in recipes if recipe}


def fused_name(name: str) -> str:
    """Of the fused tensor that this one is a part of. Any other name stays as it is."""
    if not (single := _SINGLE.fullmatch(name)):
        return name
    return f"{single[1]}.{'down_proj' if single[3] == 'down_proj' else 'gate_up_proj'}"


def _split(name: str, saved: Mapping[str, Shape]) -> Recipe | None:
    single, source = _SINGLE.fullmatch(name), fused_name(name)
    if single is None or len(saved.get(source, ())) != 3:
        return None
    (experts, rows, columns), halves = saved[source], _HALVES[source.rpartition(".")[2]]
    if int(single[2]) >= experts or rows % len(halves):
        return None
    shape = rows // len(halves), columns
    start = (int(single[2]) * len(halves) + halves.index(single[3])) * math.prod(shape)
    return Recipe(shape, (Cut(source, start, start + math.prod(shape)),))


def _join(name: str, saved: Mapping[str, Shape]) -> Recipe | None:
    if not (fused := _FUSED.fullmatch(name)):
        return None
    halves = _HALVES[fused[2]]
    every = ([f"{fused[1]}.{number}.{half}.weight" for half in halves] for number in itertools.count())
    experts = list(itertools.takewhile(lambda parts: all(part in saved for part in parts), every))
    shapes = {saved[part] for parts in experts for part in parts}
    if len(shapes) != 1 or len(shape := shapes.pop()) != 2:
        return None
    cuts = tuple(Cut(part, 0, math.prod(shape)) for parts in experts for part in parts)
    return Recipe((len(experts), len(halves) * shape[0], shape[1]), cuts)
