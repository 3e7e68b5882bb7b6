"""Random weights in any format, made from its description alone."""

import math
from functools import partialmethod

import numpy as np
from numpy.typing import NDArray

from infer.formats import Block, Format
from infer.formats.base import FloatKind
from infer.lang import Float, Int


def random_weights(format: Format, shape: tuple[int, ...], std: float, rng: np.random.Generator) -> NDArray[np.uint8]:
    """A tensor's bytes, flat. Its weights have a mean of 0 and about this standard deviation."""
    count = math.prod(shape) // format.weights
    if format.float_kind:
        return _encode(rng.standard_normal(count, np.float32) * std, format.float_kind).reshape(-1)

    # Random bytes make good codes but bad scales, so the floats of a block are found and set.
    finder = _FloatFinder(format.nbytes)
    format.value(finder, np.arange(format.weights, dtype=np.int32))
    fields = finder.fields.items()
    if not fields:
        return rng.choice(_nearest_blocks(format, std, rng), count).reshape(-1)

    def blocks(count: int, values: NDArray[np.floating]) -> NDArray[np.uint8]:
        data = rng.integers(0, 256, (count, format.nbytes), np.uint8)
        for (offset, kind), column in zip(fields, np.broadcast_to(values, (count, len(fields))).T, strict=True):
            encoded = _encode(column, kind)
            data[:, offset : offset + encoded.shape[1]] = encoded
        return data

    ratios = np.ones(len(fields))
    if len(fields) == 2:  # A scale and a minimum, which should cancel on average.
        first, second = (format.decode(blocks(512, alone)).mean() for alone in np.eye(2))
        ratios[1] = -first / second
    spread = np.sqrt(np.mean(format.decode(blocks(512, ratios)).astype(float) ** 2))
    sizes = rng.uniform(0.5, 1.5, (count, 1)) * rng.choice([-1, 1], (count, 1))
    return blocks(count, sizes * ratios * (std / spread)).reshape(-1)


def _nearest_blocks(format: Format, std: float, rng: np.random.Generator) -> NDArray[np.uint8]:
    """For a format that builds its scale from bits: of many random blocks, the 256 that come nearest in size."""
    blocks = rng.integers(0, 256, (max(2**21 // format.weights, 4096), format.nbytes), np.uint8)
    with np.errstate(all="ignore"):
        sizes = np.mean((format.decode(blocks).reshape(len(blocks), -1) / std) ** 2, axis=1)
        return blocks[np.argsort(np.abs(np.log(sizes)), kind="stable")[:256]]  # NaNs sort last.


class _FloatFinder(Block):
    """A block of zeros that notes where floats are read from it."""

    def __init__(self, nbytes: int) -> None:
        super().__init__(Block.of(np.zeros((1, nbytes), np.uint8)).u8)
        self.fields: dict[int, FloatKind] = {}

    def _note(self, offset: Int, kind: FloatKind) -> Float:
        self.fields.update(dict.fromkeys(np.unique(offset).tolist(), kind))
        return np.float32(0)

    f16 = partialmethod(_note, kind="f16")
    bf16 = partialmethod(_note, kind="bf16")
    f32 = partialmethod(_note, kind="f32")


def _encode(values: NDArray[np.floating], kind: FloatKind) -> NDArray[np.uint8]:
    """The bytes of each value as a float of this kind: [values, bytes]."""
    data = values.astype("<f2" if kind == "f16" else "<f4")[:, None].view(np.uint8)
    return np.ascontiguousarray(data[:, 2:]) if kind == "bf16" else data
