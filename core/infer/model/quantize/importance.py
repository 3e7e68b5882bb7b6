"""Matches the entries of an importance matrix with a model's matrices."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Sequence

from infer.checkpoints.imatrix import ColumnSums, Floats, ImportanceMatrix
from infer.errors import InferError
from infer.model.quantize.roles import is_table
from infer.weights import TensorUse

log = logging.getLogger("infer")


def importance_of(use: TensorUse, imatrix: ImportanceMatrix | None) -> Floats | None:
    """What an error costs in each column of a matrix, or of each matrix of a stack: [matrices, columns]."""
    entry = _entry_for(use, imatrix) if imatrix else None
    return entry.means(use.shape[-1]) if entry else None


def entry_name(use: TensorUse) -> str:
    """The name under which llama.cpp counts a matrix of a GGUF model: its tensor's, or else that of its stack."""
    return use.gguf if stacked_names(use) else use.stored.name


def stacked_names(use: TensorUse) -> list[str]:
    """The names of the experts' own tensors, if a file has one for each. Their stack goes by the first."""
    names = list(dict.fromkeys(origin.name for origin in use.stored.origins))
    is_stack = len(use.shape) == 3 and len(names) == use.shape[0] > 1
    return names if is_stack and names[0] == use.stored.name else []


def check_imatrix(imatrix: ImportanceMatrix, uses: Sequence[TensorUse]) -> None:
    """Raise if the importance matrix is another model's, and warn if it leaves out some of this one's layers."""
    matrices = [use for use in uses if not use.listed.is_constant]
    missing = [use for use in matrices if _entry_for(use, imatrix) is None]
    if len(missing) == len(matrices):
        raise _of_another_model(imatrix, "it has none of this model's matrices")
    due = [use for use in missing if use.listed.precision == "usual" and not is_table(use)]
    if due:
        log.warning(
            "the importance matrix has no entry for %d of the %d matrices, which are encoded without one. One is %s.",
            *(len(due), len(matrices), due[0].gguf),
        )


def _entry_for(use: TensorUse, imatrix: ImportanceMatrix) -> ColumnSums | None:
    """A table has none, even if it is the head too, since all its columns count when a row is looked up."""
    if is_table(use):
        return None
    # The importance matrix may be of a file that has this matrix joined with others, which have the same inputs.
    names = [use.stored.name, use.gguf, re.sub(r"ffn_(gate|up)_exps", "ffn_gate_up_exps", use.gguf)]
    if use.listed.part_of:
        names.append(use.listed.part_of.gguf.format(*filter(str.isdigit, use.gguf.split("."))))
    name = next(filter(imatrix.entries.__contains__, names), None)
    if name is None:
        return None
    entry = imatrix.entries[name]
    matrices = math.prod(use.shape[:-2])
    needed = matrices * use.shape[-1]
    if len(entry.squares) != needed or len(entry.counts) not in (1, matrices):
        found = f"{len(entry.squares)} values in {len(entry.counts)} runs"
        raise _of_another_model(imatrix, f"its entry for {name} has {found}, and the model needs {needed} values")
    return entry


def _of_another_model(imatrix: ImportanceMatrix, problem: str) -> InferError:
    return InferError(
        f"{imatrix.path or 'the importance matrix'} was made for another model: {problem}. "
        "Make one for this model, with `infer imatrix` or --imatrix-text."
    )
