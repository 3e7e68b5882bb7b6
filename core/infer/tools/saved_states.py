"""States to compare a run with, from an `.npz` file: a probe's, or what transformers gave."""

from __future__ import annotations

import difflib
import logging
import os
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infer.compiler.partitioning import PartitionedGraph
from infer.errors import InferError
from infer.model.probe import Values
from infer.model.stepping import Positions

log = logging.getLogger("infer")

Baseline = Mapping[str, tuple[Positions, Values]]
"""For each stage, rising positions and their rows."""


@dataclass(frozen=True)
class SavedStates:
    """The token ids and the arrays of an `.npz` file, before they are matched with a model's stages."""

    path: str
    token_ids: list[int]
    arrays: Mapping[str, NDArray[Any]]

    @staticmethod
    def read(path: str) -> SavedStates:
        try:
            with open(os.path.expanduser(path), "rb") as file:
                arrays = {name: np.asarray(array) for name, array in np.lib.npyio.NpzFile(file).items()}
        except OSError as error:
            raise InferError(f"cannot read {path}: {error.strerror or error}. Check the path.") from None
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
            raise InferError(f"{path} is not an .npz file of numbers. Write it with numpy.savez.") from None
        ids = arrays.pop("input_ids", np.empty(0))
        if ids.dtype.kind not in "iu" or not ids.size or ids.shape[-1:] != (ids.size,):
            raise InferError(f"{path} needs `input_ids`: the integer token ids of one sequence. Save them too.")
        return SavedStates(path, ids.reshape(-1).tolist(), arrays)

    def baseline(self, partitioned: PartitionedGraph) -> Baseline:
        """Arrays with fewer rows than there are tokens are of the last ones, unless the file has `positions`."""
        widths = {stage.name: activation.width for activation, stage in partitioned.stages.items()}
        outputs = [name for name in widths if name.endswith(".output")]
        arrays = {name: array for name, array in self.arrays.items() if name in widths}
        for stray in (name for name in self.arrays if name.startswith("layers.") and name not in widths):
            close = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(stray, widths, n=1))
            log.warning("%s in %s is no stage of this model, so it is not compared.%s", stray, self.path, close)
        # Transformers gives its last state after the final norm.
        for key, last in (("hidden", outputs[-1:]), ("hidden_states", ["norm"])):
            stack = self.arrays.get(key)
            if stack is not None:
                if stack.shape[:1] != (len(outputs) + 1,):
                    raise self._misfit(f"`{key}` has the shape {list(stack.shape)}, for {len(outputs)} layers")
                arrays |= dict(zip(["embedding", *outputs[:-1], *last], stack, strict=True))
        found = {name: self._rows(name, arrays[name], widths[name]) for name in widths if name in arrays}
        if not found:
            raise self._misfit("it has no `hidden_states`, no `logits`, and no array named for a stage")
        return found

    def _rows(self, name: str, array: NDArray[Any], width: int) -> tuple[Positions, Values]:
        count = len(self.token_ids)
        rows = array.size // width
        if array.dtype.kind != "f":
            raise self._misfit(f"{name} holds {array.dtype}, not floats")
        if array.shape[-1:] != (width,) or not 0 < rows <= count:
            raise self._misfit(f"{name} has the shape {list(array.shape)}, and should be [{count}, {width}]")
        positions = self.arrays.get("positions")
        if positions is None or rows != positions.size or name == "pooled":
            positions = np.arange(count - rows, count)
        elif positions.dtype.kind not in "iu" or positions.tolist() != np.intersect1d(positions, range(count)).tolist():
            raise self._misfit(f"`positions` should rise, from 0 or more to at most {count - 1}")
        return positions.astype(np.intp), array.reshape(rows, width).astype(np.float32)

    def _misfit(self, problem: str) -> InferError:
        return InferError(f"{self.path} does not fit this model: {problem}. Save whole rows, from the same model.")
