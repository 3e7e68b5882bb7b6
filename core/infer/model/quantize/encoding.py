"""Encodes a tensor in another format, piece by piece, when its bytes are read."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from infer.checkpoints import StoredTensor
from infer.checkpoints.views import by_rows, pieces
from infer.errors import InferError
from infer.formats import Format

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

_IN_CACHE = 2**16
"""Weights that are encoded at once. Several threads take up to four times as many, so as to wait less for the GIL."""
_IN_MEMORY = 2**22
"""Weights whose source is resident at once."""
_SAFE = 2**12
"""Larger weights could overflow a 16-bit scale."""


@dataclass(frozen=True)
class LazyImportance:
    """The importance of a tensor's columns, which is worked out only if the tensor is encoded."""

    read: Callable[[], Floats]
    identity: str | None
    """Names all that it depends on, if that is known. The encoded tensor can then be cached."""


def encoded(
    source: StoredTensor, format: Format, threads: int = 1, importance: Floats | LazyImportance | None = None
) -> StoredTensor:
    """Return a view of the tensor in the format. Reading it fails on a weight that is NaN, or too large to encode.

    `importance` is [matrices, columns], for a tensor whose rows are those of so many equal matrices.
    """
    importance = importance if heeds_importance(format) and format is not source.format else None

    def fill(first: int, stop: int, out: Bytes) -> None:
        by_matrix = importance.read() if isinstance(importance, LazyImportance) else importance

        def recode(start: int, data: Bytes) -> None:
            rows = np.arange(start, start + len(data))
            costs = None if by_matrix is None else by_matrix[rows * len(by_matrix) // math.prod(source.shape[:-1])]
            out[start - first : start - first + len(data)] = _recode(source, data, format, costs).reshape(len(data), -1)

        done = first
        with ThreadPoolExecutor(threads) as pool:
            for piece in pieces(source, _IN_MEMORY, first, stop):
                rows, columns = piece.shape
                step = max(_IN_CACHE * min(threads, 4) // columns, 1)
                chunks = np.split(piece.data.reshape(rows, -1), range(step, rows, step))
                mapper = pool.map if threads > 1 and len(chunks) > 1 else map
                list(mapper(recode, range(done, done + rows, step), chunks))
                done += rows

    if isinstance(importance, LazyImportance):
        return by_rows(source, format, fill, importance.identity and f"encoded by {importance.identity}")
    return by_rows(source, format, fill, "encoded" if importance is None else None)


def heeds_importance(format: Format) -> bool:
    return "importance" in inspect.signature(format.encode).parameters


def decoded(format: Format, data: Bytes) -> Floats:
    """As `Format.decode`, which is slow for plain floats, since it builds them from their bytes."""
    match format.float_kind:
        case "f32" | "f16":
            return data.view(f"<f{format.nbytes}").astype(np.float32).ravel()
        case "bf16":
            return (data.view("<u2").astype(np.uint32) << 16).view(np.float32).ravel()
    return format.decode(data)


def _recode(tensor: StoredTensor, data: Bytes, format: Format, importance: Floats | None) -> Bytes:
    weights = decoded(tensor.format, data)
    peak = np.abs(weights).max()
    if not np.isfinite(peak):
        raise InferError(
            f"the tensor {tensor.name} has weights that are NaN or infinite. Download the model again, or use another."
        )
    if format is tensor.format:
        return data
    result = _encode(format, weights, importance)
    if peak > _SAFE and not np.abs(format.decode(result) - weights).max() < peak:
        raise InferError(
            f"the tensor {tensor.name} has a weight of {peak:.3g}, which {format.name} cannot hold. Use BF16 or F32."
        )
    return result


def _encode(format: Format, weights: Floats, importance: Floats | None = None) -> Bytes:
    given = {} if importance is None else {"importance": importance.reshape(-1, format.weights)}
    with np.errstate(all="ignore"):
        return np.ascontiguousarray(format.encode(weights.reshape(-1, format.weights), **given))


@lru_cache(64)
def check_encode(format: Format) -> None:
    """A plugin's `encode` may disagree with its description, not least if it is inherited."""
    if not format.encodes:
        raise InferError(f"the mix asks for {format.name}, which has no encode. Mend its plugin, or choose another.")
    weights = np.sin(np.arange(16 * max(format.weights, 32), dtype=np.float32) ** 2)
    data = _encode(format, weights)
    size = format.size_of(weights.shape)
    if data.dtype != np.uint8 or data.size != size:
        fault = f"gives {data.size} values of {data.dtype} for {weights.size} weights, in place of {size} of uint8"
    elif not np.mean((format.decode(data) - weights) ** 2) < 0.75 * np.mean(weights**2):
        fault = "gives blocks that do not decode to the weights that it was given"
    else:
        return
    raise InferError(f"the encode of the format {format.name} {fault}. Mend its plugin, or choose another format.")
