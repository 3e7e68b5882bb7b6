"""Which code multiplies a matrix, as `kernels/panel.h` lays down. Dense products and experts share it."""

from __future__ import annotations

from dataclasses import dataclass

from infer.settings import Settings
from infer.tensor import Matrix
from infer_cpu import in_place
from infer_cpu.native import Native
from infer_cpu.tiles import CodeTiles, Tiles


@dataclass(frozen=True)
class Panels:
    code: Native
    tile_bytes: int
    takes_int8: bool


def has_panels(matrix: Matrix) -> bool:
    return isinstance(matrix.layout, Tiles) or in_place.fits(matrix)


def panels_of(matrix: Matrix, lanes: int, settings: Settings) -> Panels:
    layout, tile_bytes = matrix.layout, matrix.layout.nbytes(lanes, matrix.columns)
    if not isinstance(layout, Tiles):
        return Panels(in_place.panel(layout.format), tile_bytes, takes_int8=False)
    takes_int8 = isinstance(layout, CodeTiles) and settings.activations == "int8"
    name = "panel_int8" if takes_int8 else "panel_float"
    return Panels(Native(f"{name}.c", name, tuple(layout.defines.items())), tile_bytes, takes_int8)
