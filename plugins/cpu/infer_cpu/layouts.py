"""Chooses the layout in which the CPU holds a matrix that it multiplies."""

from __future__ import annotations

from infer import Settings
from infer.formats import CodebookFormat, Format
from infer.tensor import InPlace, Layout, packable_codebook
from infer_cpu.codebook_tiles import CodebookTiles
from infer_cpu.threads import thread_count
from infer_cpu.tiles import CodeTiles, Tiles, tuned_layout

_LARGEST_GROWTH = 1.25
_LARGEST_EXPANSION = 1.7
"""The narrowest formats would more than double. They have no signs, and their look-ups cost the least."""
_FEW_THREADS = 8
"""Expanding pays while each core can read over about 6 GB/s. With more cores than this, memory is seldom so fast."""


def layout_for(format: Format, lanes: int, settings: Settings) -> Layout:
    if not settings.repack:
        return InPlace(format)
    return _codebook_layout(format, lanes, settings) if packable_codebook(format) else tuned_layout(format, lanes)


def _codebook_layout(format: CodebookFormat, lanes: int, settings: Settings) -> Layout:
    """A code for each weight is faster while cores are scarcer than bandwidth. Every choice gives the same bits."""

    def growth(tiles: Tiles) -> float:
        return tiles.block_bytes / (format.nbytes * lanes)

    expands = {"on": True, "off": False, "auto": thread_count(settings) <= _FEW_THREADS}[settings.expand_codebooks]
    expanded = CodeTiles(format, lanes)
    if growth(expanded) <= (_LARGEST_EXPANSION if expands else 1):
        return expanded
    compact = CodebookTiles(format, lanes)
    return compact if CodebookTiles.can_hold(format) and growth(compact) <= _LARGEST_GROWTH else InPlace(format)
