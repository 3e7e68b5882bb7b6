"""What every weight format has: blocks of bytes, and a description of each weight in them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from infer.errors import InferError
from infer.lang import Float, Int, Value, float_from_bits, float_from_half
from infer.lang.ir import Let

FloatKind = Literal["f32", "f16", "bf16"]


class Block:
    """The bytes of one block. Offsets count bytes, need no alignment, and fields are little-endian."""

    def __init__(self, byte: Callable[[Int], Int]) -> None:
        self._byte = byte

    def u8(self, offset: Int) -> Int:
        return self._byte(offset)

    def i8(self, offset: Int) -> Int:
        return (self.u8(offset) ^ 128) - 128

    def u16(self, offset: Int) -> Int:
        return self.u8(offset) | self.u8(offset + 1) << 8

    def i32(self, offset: Int) -> Int:
        return self.u16(offset) | self.u16(offset + 2) << 16

    def f16(self, offset: Int) -> Float:
        return float_from_half(self.u16(offset))

    def bf16(self, offset: Int) -> Float:
        return float_from_bits(self.u16(offset) << 16)

    def f32(self, offset: Int) -> Float:
        return float_from_bits(self.i32(offset))

    def after(self, start: Int) -> Block:
        return Block(lambda offset: self.u8(start + offset))

    @staticmethod
    def of(blocks: NDArray[np.uint8]) -> Block:
        """Many blocks at once, from [blocks, bytes]. A field comes out as [blocks, offsets]."""
        return _ArrayBlock(blocks)


class _ArrayBlock(Block):
    """Blocks in a NumPy array. A field at one offset is read whole, which is several times as fast as by bytes."""

    def __init__(self, blocks: NDArray[np.uint8]) -> None:
        self._blocks = blocks

    def u8(self, offset: Int) -> Int:
        if np.ndim(offset) == 2:
            return np.take_along_axis(self._blocks, offset, axis=1).astype(np.int32)
        return np.take(self._blocks, np.atleast_1d(offset), axis=1).astype(np.int32)

    def u16(self, offset: Int) -> Int:
        return self._field(offset, "<u2") if self._holds(offset, 2) else super().u16(offset)

    def i32(self, offset: Int) -> Int:
        return self._field(offset, "<i4") if self._holds(offset, 4) else super().i32(offset)

    def _holds(self, offset: Int, nbytes: int) -> bool:
        return isinstance(offset, int) and 0 <= offset <= self._blocks.shape[1] - nbytes

    def _field(self, offset: int, dtype: str) -> Int:
        data = self._blocks[:, offset : offset + np.dtype(dtype).itemsize]
        return np.ascontiguousarray(data, np.uint8).view(dtype).astype(np.int32)


@dataclass(frozen=True)
class KnownAnswer:
    """A test vector for a format: a block, with Σ w[i] and Σ i·w[i] of its weights from an independent decoder."""

    block: bytes
    total: float
    moment: float


class Format(ABC):
    """A way to store a row of weights: blocks of `weights` values in `nbytes` bytes. Its name is its class's."""

    weights: ClassVar[int]
    nbytes: ClassVar[int]
    known: ClassVar[KnownAnswer]
    ggml_id: ClassVar[int | None] = None
    safetensors_dtype: ClassVar[str | None] = None
    quant_method: ClassVar[str | None] = None
    """The `quant_method` of a config whose safetensors have it as pairs of `NAME_blocks` and `NAME_scales`."""
    file_type: ClassVar[int | None] = None
    """GGUF's `general.file_type` for a model that is mostly in this format."""

    @abstractmethod
    def value(self, block: Block, i: Int) -> Float:
        """Weight `i` of the block."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        return self.name

    def size_of(self, shape: tuple[int, ...]) -> int:
        """The number of bytes in a tensor of this shape."""
        return math.prod(shape) // self.weights * self.nbytes

    def run(self, row: Block, n: Int, count: int) -> list[Float]:
        """Traces the `n`th run of `count` weights in a row of blocks. What they have in common is worked out once."""
        columns = self.run_indices(n, count)
        return [self.value(row.after(i // self.weights * self.nbytes), i % self.weights) for i in columns]

    @staticmethod
    def run_indices(n: Int, count: int) -> list[Int]:
        """The indices of the `n`th run of `count` weights. Dividing them traces as little arithmetic as it can."""
        return [_index(n, count, i) for i in range(count)]

    def decode(self, data: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Dequantise complete blocks to a flat array."""
        blocks = data.reshape(-1, self.nbytes)
        decoded = np.empty((len(blocks), self.weights), np.float32)
        index = np.arange(self.weights, dtype=np.int32)
        batch = max(1, 2**16 // self.weights)  # Few enough blocks for the temporaries to stay in cache.
        with np.errstate(invalid="ignore", over="ignore"):
            for start in range(0, len(blocks), batch):
                decoded[start : start + batch] = self.value(Block.of(blocks[start : start + batch]), index)
        return decoded.reshape(-1)

    def encode(self, weights: NDArray[np.float32]) -> NDArray[np.uint8]:
        """Quantise finite [blocks, weights] to [blocks, nbytes], block by block. A format needs this to be written."""
        raise NotImplementedError(f"{self.name} has no encode")

    def from_parts(self, codes: NDArray[np.uint8], scales: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """For a `quant_method`: [blocks, nbytes] from [blocks, nbytes - 1] of codes and a byte of scale for each."""
        raise NotImplementedError(f"{self.name} has no from_parts")

    @property
    def encodes(self) -> bool:
        return type(self).encode is not Format.encode

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / self.weights

    @cached_property
    def float_kind(self) -> FloatKind | None:
        """The standard float that this format is, if it is one."""
        if self.weights == 1 and self.nbytes in (2, 4):
            block = _every_float(self.nbytes)
            kinds: tuple[FloatKind, ...] = ("f32",) if self.nbytes == 4 else ("f16", "bf16")
            with np.errstate(all="ignore"):
                for kind in kinds:
                    if np.array_equal(self.value(block, 0), getattr(block, kind)(0), equal_nan=True):
                        return kind
        return None


@lru_cache(64)
def check_description(format: Format) -> None:
    """Kernels follow `value`, so a `decode` that is overridden, or inherited from an override, must agree with it."""
    if type(format).decode is Format.decode:
        return
    blocks = sample_blocks(format.nbytes)
    with np.errstate(all="ignore"):
        decoded = format.decode(blocks.ravel())
        described = Format.decode(format, blocks.ravel())
        is_comparable = np.isfinite(described) & np.isfinite(decoded)
        agrees = np.allclose(decoded[is_comparable], described[is_comparable], rtol=1e-5, atol=0)
    if not agrees:
        raise InferError(
            f"the format {format.name} has a `decode` that disagrees with its description, which is what kernels "
            "follow. Put the change in its `value`, `code` or scales."
        )


class _Index(Value):
    """`run · length + offset`, where only the run is traced. Dividing it leaves as much as possible constant."""

    def __init__(self, run: Value, length: int, offset: int) -> None:
        self.kernel = run.kernel
        self._run = run
        self._length = length
        self._offset = offset

    @property
    def let(self) -> Let:  # type: ignore[override]
        return (self._run * self._length + self._offset).let

    def __floordiv__(self, n: Int) -> Int:
        common = math.gcd(n, self._length) if isinstance(n, int) else 1
        if common > 1:
            return _index(self._run, self._length // common, self._offset // common) // (n // common)
        return super().__floordiv__(n)

    def __mod__(self, n: Int) -> Int:
        if isinstance(n, int) and self._length % n == 0:
            return self._offset % n
        if isinstance(n, int) and n % self._length == 0:
            return _index(self._run % (n // self._length), self._length, self._offset)
        return super().__mod__(n)


def _index(run: Int, length: int, offset: int) -> Int:
    return _Index(run, length, offset) if isinstance(run, Value) and length > 1 else run * length + offset


@lru_cache(16)
def sample_blocks(nbytes: int) -> NDArray[np.uint8]:
    """Blocks of scrambled bytes, after one of each single value. The array is read-only."""
    state = np.arange(1024 * nbytes, dtype=np.uint32)
    for _ in range(3):
        state ^= state >> 15
        state *= np.uint32(2654435761)
    blocks = (state >> 24).astype(np.uint8).reshape(1024, nbytes)
    blocks[:256] = np.arange(256)[:, None]
    blocks.flags.writeable = False
    return blocks


def _every_float(nbytes: int) -> Block:
    """Every value of two bytes. Of four, every value of the upper two, over zeros and over scrambled bits."""
    upper = np.arange(1 << 16, dtype="<u4")
    scrambled = upper * 40503 & 0xFFFF
    floats = upper.astype("<u2") if nbytes == 2 else np.concatenate([upper << 16, upper << 16 | scrambled])
    return Block.of(floats.view(np.uint8).reshape(-1, nbytes))
