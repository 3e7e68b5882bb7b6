"""Encodes a tensor in another format, piece by piece, when its bytes are read."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from infer.checkpoints import StoredTensor
from infer.checkpoints.views import by_rows, pieces
from infer.errors import InferError, UsageError, unknown
from infer.formats import Format
from infer.plugins import Plugins

_IN_CACHE = 2**16
"""Weights that are encoded at once."""
_IN_MEMORY = 2**22
"""Weights whose source is resident at once."""
_SAFE = 2**12
"""Larger weights could overflow a 16-bit scale."""


def writable_format(plugins: Plugins, name: str) -> Format:
    """The format of this name, in either case, if it can encode."""
    choices = sorted({format.name for format in plugins.formats.all if format.encodes})
    matches = [known for known in plugins.formats.names if known.upper() == name.upper()]
    if not matches:
        raise unknown("format to quantize to", name, choices)
    format = plugins.formats[name if name in matches else matches[0]]
    if not format.encodes:
        raise UsageError(f"{format.name} can be read, but has no encode. Choose from: {', '.join(choices)}.")
    _try_out(format)
    return format


def encoded(source: StoredTensor, format: Format, threads: int = 1) -> StoredTensor:
    """Return a view of the tensor in the format. Reading it fails on a weight that is NaN, or too large to encode."""

    def fill(first: int, stop: int, out: NDArray[np.uint8]) -> None:
        with ThreadPoolExecutor(threads) as pool:
            for piece in pieces(source, _IN_MEMORY, first, stop):
                rows, columns = piece.shape
                step = max(_IN_CACHE // columns, 1)
                chunks = np.split(piece.data.reshape(rows, -1), range(step, rows, step))
                mapper = pool.map if threads > 1 and len(chunks) > 1 else map
                np.concatenate(list(mapper(recode, chunks)), out=out[:rows])
                out = out[rows:]

    def recode(rows: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return _recode(source, rows, format).reshape(len(rows), -1)

    return by_rows(source, format, fill, "encoded")


def _recode(tensor: StoredTensor, data: NDArray[np.uint8], format: Format) -> NDArray[np.uint8]:
    weights = tensor.format.decode(data)
    peak = np.abs(weights).max()
    if not np.isfinite(peak):
        raise InferError(
            f"the tensor {tensor.name} has weights that are NaN or infinite. Download the model again, or use another."
        )
    if format is tensor.format:
        return data
    result = _encode(format, weights)
    if peak > _SAFE and not np.isfinite(format.decode(result)).all():
        raise InferError(
            f"the tensor {tensor.name} has a weight of {peak:.3g}, which {format.name} cannot hold. Use BF16 or F32."
        )
    return result


def _encode(format: Format, weights: NDArray[np.float32]) -> NDArray[np.uint8]:
    with np.errstate(all="ignore"):
        return np.ascontiguousarray(format.encode(weights.reshape(-1, format.weights)))


def _try_out(format: Format) -> None:
    """A plugin's `encode` may disagree with its description, not least if it is inherited."""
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
