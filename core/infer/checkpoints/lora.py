"""An opened LoRA adapter, whether it came from PEFT's folder or from llama.cpp's GGUF file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from infer.checkpoints.base import Opaque, StoredTensor, clipped
from infer.errors import InferError

MERGE = "Merge it into its base model (`merge_and_unload` in PEFT), and load the result"


@dataclass(frozen=True)
class Update:
    """What an adapter adds to one matrix: `scale · second · first`, or the transpose of that to an embedding table."""

    first: StoredTensor
    """It is [rank, inputs]. For a table it is [rank, vocab], unless it `is_transposed`."""
    second: StoredTensor
    """It is [outputs, rank]. For a table it is [width, rank]."""
    scale: float
    is_lookup: bool = False
    is_transposed: bool = False

    @property
    def rank(self) -> int:
        return self.second.shape[1]

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the matrix that it was made for."""
        inputs = self.first.shape[0 if self.is_transposed else 1]
        outputs = self.second.shape[0]
        return (inputs, outputs) if self.is_lookup else (outputs, inputs)


@dataclass(frozen=True, eq=False)
class Adapter:
    """An adapter's tensors, each under the name of the base's tensor that it is for. They still lie in their file."""

    path: Path
    convention: Literal["gguf", "hf"]
    """Whether its names, and the order of its rows, are GGUF's or Hugging Face's."""
    updates: Mapping[str, Update] = field(repr=False)
    saved: Mapping[str, StoredTensor] = field(repr=False)
    """Whole tensors that take the place of the base's."""
    base: str | None
    """The path or hub id of the model that it was trained on, if it names one."""
    architecture: str | None = None
    """The `general.architecture` of a GGUF adapter."""
    untied: frozenset[str] = frozenset()
    """The `saved` tensors that were trained as copies, and so are no longer shared by the table and the head."""
    has_every_layer: bool = False
    """Whether its config says that a matrix is updated in all layers or in none."""
    modules: Sequence[Mapping[str, Any]] = ()
    """The pooling and the like, if sentence-transformers saved it. Their dense layers are among the `saved`."""

    def __post_init__(self) -> None:
        if not self.updates and not self.saved:
            raise unusable(self.path, "it has no tensors to apply", "Download it again, or use another")
        for tensor in self.tensors:
            if isinstance(tensor.format, Opaque):
                raise unusable(self.path, f"it stores {tensor.name} as {tensor.format.name}", "Save it as floats")
        for update in self.updates.values():
            first = update.first
            second = update.second
            are_matrices = len(first.shape) == len(second.shape) == 2
            if not are_matrices:
                raise unusable(self.path, f"{first.name} is for a stack of experts or a convolution, not a matrix")
            if 0 in (*first.shape, *second.shape) or first.shape[update.is_transposed] != update.rank:
                shapes = f"{first.name} {list(first.shape)} and {second.name} {list(second.shape)}"
                raise unusable(self.path, f"the tensors {shapes} do not go together", "Download or convert it again")

    @property
    def tensors(self) -> list[StoredTensor]:
        factors = (factor for update in self.updates.values() for factor in (update.first, update.second))
        return [*factors, *self.saved.values()]


def unusable(path: Path, problem: str, advice: str = MERGE) -> InferError:
    """The error that refuses an adapter. `problem` is a clause about it."""
    return InferError(f"cannot apply the adapter {path}: {clipped(problem)}. {advice}.")


def paired(
    path: Path, firsts: Mapping[str, StoredTensor], seconds: Mapping[str, StoredTensor]
) -> dict[str, tuple[StoredTensor, StoredTensor]]:
    """The two factors under each key. One without the other is refused."""
    for key in sorted(firsts.keys() ^ seconds.keys()):
        half = firsts.get(key) or seconds[key]
        raise unusable(path, f"it has the tensor {half.name} without its other half", "Download or convert it again")
    return {key: (first, seconds[key]) for key, first in firsts.items()}
