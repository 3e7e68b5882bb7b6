"""Looks for NaN and infinity in a model's weights. A step shows only those that its tokens happen to meet."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from infer.cache import cached_file, fingerprint, is_cached
from infer.checkpoints import StoredTensor
from infer.checkpoints.base import Opaque
from infer.checkpoints.files import damaged
from infer.checkpoints.mapped import files_of, unchanged
from infer.checkpoints.views import pieces
from infer.errors import InferError
from infer.formats import Block, BlockFormat, Format
from infer.graph.ir import Constant, Graph, Weight, inputs_of
from infer.host import memory_size
from infer.lang import Float, Int

_WORTH_REMEMBERING = 16 << 20
"""Bytes of weights. Fewer are read as quickly as the cache is."""
_PIECE = 1 << 20
"""Weights."""
_SIGN = 0x8000
_LARGE = 1e30
"""A scale that a code may carry past the largest float."""


def check_weights(graph: Graph, model: str | Path) -> None:
    """Large files are read once for as long as they do not change, and not at all if memory cannot hold them."""
    nodes = graph.nodes_for_result()  # A damaged multi-token head only makes wrong guesses.
    parts = (part for weight in inputs_of(nodes, Weight) for part in weight.stored.origins)
    tensors = list({(id(part.source), part.offset): part for part in parts}.values())
    size = sum(tensor.nbytes for tensor in tensors)
    if size > (memory_size() or size):
        return
    key = fingerprint(*sorted({file.version for file in files_of(tensors)}))
    if size >= _WORTH_REMEMBERING and is_cached("sound", key):
        return
    with unchanged(tensors):
        name = _first_unsound(tensors, inputs_of(nodes, Constant))
    if name:
        raise damaged(Path(model), f"the tensor {name} has weights that are not finite (NaN or infinity)")
    if size >= _WORTH_REMEMBERING:
        with suppress(InferError):  # They are read again the next time.
            cached_file("sound", key, Path.touch)


def is_finite(tensor: StoredTensor) -> bool:
    if isinstance(tensor.format, Opaque):  # It holds codes, whose scales are another tensor.
        return True
    with np.errstate(all="ignore"):
        return all(_blocks_are_finite(tensor.format, piece.data) for piece in pieces(tensor, _PIECE))


def _first_unsound(tensors: Sequence[StoredTensor], constants: Sequence[Constant]) -> str | None:
    with np.errstate(all="ignore"):
        name = next((constant.name for constant in constants if not np.isfinite(constant.read()).all()), None)
    return name or next((tensor.name for tensor in tensors if not is_finite(tensor)), None)


def _blocks_are_finite(format: Format, data: NDArray[np.uint8]) -> bool:
    blocks = data.reshape(-1, format.nbytes)
    fields = _fields_of(format)
    if not fields:  # Its scale is stored in a way of its own. Any weight shows a bad one.
        block = Block.of(blocks)
        scales = format.block_scale(block) if isinstance(format, BlockFormat) else format.value(block, 0)
        return bool(np.isfinite(format.decode(blocks[~(np.abs(scales).ravel() < _LARGE)])).all())
    for offset, infinity in fields:
        bits = np.ascontiguousarray(blocks[:, offset : offset + 2].view(np.uint16))
        if bits.view(np.int16).max() >= infinity or bits.max() >= _SIGN | infinity:
            return False
    return True


class _Field(NamedTuple):
    """The upper 16 bits of a float in a block, and what they are for infinity. Those of a NaN are no less."""

    offset: int
    infinity: int


class _Spy(Block):
    """Notes where a format's description reads floats."""

    def __init__(self, nbytes: int) -> None:
        super().__init__(Block.of(np.zeros((1, nbytes), np.uint8)).u8)
        self.fields: set[_Field] = set()

    def f16(self, offset: Int) -> Float:
        return self._noted(offset, 0x7C00)

    def bf16(self, offset: Int) -> Float:
        return self._noted(offset, 0x7F80)

    def f32(self, offset: Int) -> Float:
        return self._noted(offset + 2, 0x7F80)

    def _noted(self, offsets: Int, infinity: int) -> Float:
        self.fields.update(_Field(int(offset), infinity) for offset in np.ravel(offsets))
        return 1.0


@functools.lru_cache(64)
def _fields_of(format: Format) -> set[_Field]:
    spy = _Spy(format.nbytes)
    format.value(spy, np.arange(format.weights, dtype=np.int32))
    return spy.fields
