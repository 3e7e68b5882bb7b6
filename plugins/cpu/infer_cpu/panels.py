"""Which code multiplies a matrix, as `kernels/panel.h` lays down. Dense products and experts share it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from infer.kernels import Candidate
from infer.settings import Settings
from infer.tensor import Matrix
from infer_cpu import in_place
from infer_cpu.native import Native, prefers_one_stream
from infer_cpu.tiles import CodeTiles, Tiles


@dataclass(frozen=True)
class Panels:
    code: Native
    tile_bytes: int
    takes_int8: bool
    memory_bound: bool = False
    """Whether one token waits on memory, and can read it as one stream. The narrowest codes wait on their unpacking."""


def has_panels(matrix: Matrix) -> bool:
    return isinstance(matrix.layout, Tiles) or in_place.fits(matrix)


def panels_of(matrix: Matrix, lanes: int, settings: Settings) -> Panels:
    layout, tile_bytes = matrix.layout, matrix.layout.nbytes(lanes, matrix.columns)
    if not isinstance(layout, Tiles):
        return Panels(in_place.panel(layout.format), tile_bytes, takes_int8=False)
    takes_int8 = isinstance(layout, CodeTiles) and settings.activations == "int8"
    name = "panel_int8" if takes_int8 else "panel_float"
    code = Native(f"{name}.c", name, tuple(layout.defines.items()))
    return Panels(code, tile_bytes, takes_int8, memory_bound=takes_int8 and int(layout.defines["BITS"]) > 2)


def in_both_orders(candidate: Candidate, lanes: int) -> Candidate:
    """A candidate whose plan takes `one_stream`: as this processor prefers it, with the other way as a variant."""
    usual = prefers_one_stream(lanes)
    other = replace(
        candidate,
        name=f"{candidate.name}, {'four streams' if usual else 'one stream'}",
        plan=partial(candidate.plan, one_stream=not usual),  # type: ignore[call-arg]
        same_bits=True,
    )
    return replace(candidate, plan=partial(candidate.plan, one_stream=usual), variants=(other,))  # type: ignore[call-arg]
