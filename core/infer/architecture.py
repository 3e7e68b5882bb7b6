"""An architecture: a config, a table of tensor names, and a forward over symbolic tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from infer.checkpoints import Checkpoint, StoredTensor
from infer.config import Config
from infer.errors import InferError
from infer.graph.builder import Step, Tensor
from infer.graph.ir import Constant, Graph, Weight, inputs_of


@dataclass(frozen=True)
class Name:
    """What a tensor is called, with `{}` for its layer. A `.bias` beside a matrix's `.weight` comes with it."""

    hf: str
    gguf: str
    shape: tuple[str, ...]
    """Attributes of the config. A vector has one, and a matrix (outputs, inputs)."""
    hf_offset: float = 0.0
    """Added to a vector from a Hugging Face checkpoint. The GGUF converter has added it already."""
    tied_to: str | None = None
    """The entry that it may share a tensor with, if the config allows. A Hugging Face file has either name."""


@dataclass(frozen=True)
class Architecture:
    name: str
    """As GGUF has it."""
    model_types: tuple[str, ...]
    """As `config.json` has it."""
    config: type[Config]
    tensors: Mapping[str, Name]
    forward: Callable[[Weights, Any, Step], Tensor]
    """(weights, config, step) to each token's logits."""
    default_model: str | None = None
    rename: Callable[[str], str | None] = lambda name: name
    """From a checkpoint's name for a tensor to the table's, or to None if it plays no part."""
    tiny: Mapping[str, Any] = field(default_factory=dict)
    """The `config.json` of a very small model, which conformance fills with random weights."""

    def fits(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.architecture in (self.model_types if checkpoint.convention == "hf" else (self.name,))

    def trace(self, checkpoint: Checkpoint, config: Config, *, refuse_unused: bool = True) -> Graph:
        """The graph of the forward. No weight is read, but a missing, misshapen or unused one is refused."""
        shelf, step = _Shelf(self, checkpoint, config), Step()
        logits = self.forward(Weights(shelf), config, step)
        graph = step.graph(logits)
        if refuse_unused:
            shelf.refuse_leftovers(graph)
        return graph


class Weights:
    """The tensors of the table, as attributes: `w.embed`, and `layer.q` for each layer in `w.layers`."""

    def __init__(self, shelf: _Shelf, index: int = -1) -> None:
        self._shelf, self.index = shelf, index

    @property
    def layers(self) -> Iterator[Weights]:
        return (Weights(self._shelf, index) for index in range(self._shelf.config.layers))

    def __getattr__(self, entry: str) -> Any:
        if entry not in self._shelf.names:
            raise AttributeError(f"the table of tensor names has no {entry!r}")
        return self._shelf.take(entry, self.index)


class _Shelf:
    """A checkpoint's tensors, checked as the forward takes them."""

    def __init__(self, architecture: Architecture, checkpoint: Checkpoint, config: Config) -> None:
        self.names, self.config, self._checkpoint = architecture.tensors, config, checkpoint
        renamed = ((architecture.rename(name), tensor) for name, tensor in checkpoint.tensors.items())
        self._left = {name: tensor for name, tensor in renamed if name is not None}
        self._taken: dict[str, Weight | Constant] = {}
        for listed in self.names.values():
            if listed.tied_to and config.tied and listed.hf in self._left:
                shared = self.names[listed.tied_to].hf
                if checkpoint.convention == "hf" and shared not in self._left:
                    self._left[shared] = self._left.pop(listed.hf)

    def take(self, entry: str, layer: int) -> Weight | Constant:
        listed, hf = self.names[entry], self._checkpoint.convention == "hf"
        name = (listed.hf if hf else listed.gguf).format(layer)
        if name not in self._taken:
            if name not in self._left and listed.tied_to and self.config.tied:
                return self.take(listed.tied_to, layer)
            shape = tuple(getattr(self.config, dimension) for dimension in listed.shape)
            stored, bias = self._pop(name, shape), name.removesuffix("weight") + "bias"
            if len(shape) == 1:
                self._taken[name] = _constant(stored, listed.hf_offset if hf else 0.0)
            else:
                self._taken[name] = Weight(
                    stored, _constant(self._pop(bias, shape[:1])) if bias in self._left else None
                )
        return self._taken[name]

    def refuse_leftovers(self, graph: Graph) -> None:
        biases = {weight.bias for weight in inputs_of(graph.nodes, Weight)} - set(inputs_of(graph.nodes, Constant))
        if left := [*self._left, *(bias.name for bias in biases if bias)]:
            more = f" and {len(left) - 1} more" if len(left) > 1 else ""
            raise self._error(f"it has the tensor {min(left)}{more}, for which its architecture has no place")

    def _pop(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        if not self._checkpoint.tensors:
            raise self._error("it has no weights")
        if name not in self._left:
            raise self._error(f"it lacks the tensor {name}")
        stored = self._left.pop(name)
        if stored.shape != shape:
            raise self._error(
                f"the tensor {name} has the shape {list(stored.shape)}, and its config needs {list(shape)}"
            )
        return stored

    def _error(self, problem: str) -> InferError:
        return InferError(f"cannot run {self._checkpoint.path}: {problem}. Use another file of the model.")


def _constant(stored: StoredTensor, offset: float = 0.0) -> Constant:
    def read() -> Any:
        values = stored.decode() + np.float32(offset)
        stored.evict()
        return values

    return Constant(stored.name, stored.shape[0], read)
