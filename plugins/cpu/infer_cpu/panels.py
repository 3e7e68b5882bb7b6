"""Which code multiplies a matrix, as `kernels/panel.h` lays down. Dense products and experts share it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from infer import Settings
from infer.formats import Format
from infer.kernels import Candidate
from infer.tensor import Matrix
from infer_cpu import in_place
from infer_cpu.codebook_tiles import CodebookTiles
from infer_cpu.native import Native, prefers_one_stream
from infer_cpu.tiles import CodeTiles, Tiles

_ANY_ROWS = 2**31 - 1


@dataclass(frozen=True)
class PanelKernel:
    """The C function that multiplies a panel of one matrix, and what the launch must know of it."""

    code: Native
    tile_bytes: int
    takes_int8: bool
    memory_bound: bool = False
    """Whether one token waits on memory, and can read it as one stream. Narrow codes and look-ups take longer."""
    in_place: bool = False

    @property
    def wide_codes(self) -> bool:
        """Whether its codes go above 127, which `quantize.h` must know."""
        return self.takes_int8 and int(dict(self.code.defines)["LARGEST_CODE"]) > 127


def has_panels(matrix: Matrix) -> bool:
    return isinstance(matrix.layout, Tiles) or in_place.fits(matrix)


def panel_kernel(matrix: Matrix, lanes: int, settings: Settings) -> PanelKernel:
    layout = matrix.layout
    tile_bytes = layout.nbytes(lanes, matrix.columns)
    if not isinstance(layout, Tiles):
        return _in_place(layout.format, lanes, tile_bytes, settings)
    takes_int8 = isinstance(layout, CodeTiles) and settings.activations == "int8"
    name = "panel_int8" if takes_int8 else "panel_float"
    code = Native(f"{name}.c", name, tuple(layout.defines.items()))
    memory_bound = takes_int8 and int(layout.defines["BITS"]) > 2 and not isinstance(layout, CodebookTiles)
    return PanelKernel(code, tile_bytes, takes_int8, memory_bound)


def _in_place(format: Format, lanes: int, tile_bytes: int, settings: Settings) -> PanelKernel:
    if settings.activations == "int8" and in_place.takes_int8(format):
        return PanelKernel(in_place.int8_panel(format, lanes), tile_bytes, takes_int8=True, in_place=True)
    code = in_place.float_panel(format, lanes) if format.float_kind else in_place.decoding_panel(format)
    return PanelKernel(code, tile_bytes, takes_int8=False, in_place=True)


def one_stream_rows(kernels: Sequence[PanelKernel], preferred: bool) -> int:
    """The most rows in a step for which these matrices are read as one stream.

    In place that is always best, since each stream starts with a tile that nothing has prefetched.
    """
    if all(each.in_place for each in kernels):
        return _ANY_ROWS
    return int(preferred and all(each.memory_bound for each in kernels))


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
