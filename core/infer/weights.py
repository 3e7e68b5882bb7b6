"""A checkpoint's tensors as a forward sees them: by the entries of a table of names, and checked as they are taken."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from infer.checkpoints import StoredTensor
from infer.checkpoints.opaque import Opaque
from infer.checkpoints.views import as_matrix
from infer.config import Config
from infer.graph.ir import Constant, Graph, Origin, Weight, Wrapping, inputs_of
from infer.ops import Embed, MatMul


class Misfit(Exception):
    """A checkpoint's tensors are not what its config says. The message is a clause about it: `it lacks …`."""


@dataclass(frozen=True)
class Joined:
    """A matrix that a GGUF file may have in the place of several entries: their rows, in this order."""

    gguf: str
    entries: tuple[str, ...]


@dataclass(frozen=True)
class Reordering:
    """How a tensor's rows or columns lie in GGUF, if a model from there is run with another setting of some op."""

    setting: str
    """The op's field that makes up for it."""
    order: Callable[[Any, Any, int], NDArray[np.intp] | None]
    """(the Hugging Face config, GGUF's, the axis's length) to where each entry comes from, or None if none moves."""
    axis: Literal[0, -1] = 0


@dataclass(frozen=True)
class Name:
    """What a tensor is called, with `{}` for its layer. A `.bias` beside a matrix's `.weight` comes with it."""

    hf: str
    gguf: str
    shape: tuple[str, ...]
    """Attributes of the config, leaving out axes of length 1. A matrix is (outputs, inputs), after any others."""
    hf_offset: float = 0.0
    """Added to a constant from a Hugging Face checkpoint. The GGUF converter has added it already."""
    from_hf: Callable[[NDArray[np.float32]], NDArray[np.float32]] | None = None
    """Whatever else the converter does to a constant."""
    tied_to: str | None = None
    """The entry that it may share a tensor with, if the config allows. A Hugging Face file has either name."""
    part_of: Joined | None = None
    biased: str | None = None
    """The attribute of the config that says whether the bias must be there."""
    flat: bool = False
    """Whether it is a constant in spite of having several axes."""
    typical: float = 1.0
    """What a constant's values lie around in GGUF, for models with random weights."""
    precision: Literal["usual", "high", "full"] = "usual"
    """Of a matrix in a quantised model: the model's format, at least six bits, or float32."""
    reordering: Reordering | None = None

    @property
    def is_constant(self) -> bool:
        return self.flat or len(self.shape) < 2

    def shape_in(self, sizes: object) -> tuple[int, ...]:
        return tuple(getattr(sizes, dimension) for dimension in self.shape)


@dataclass(frozen=True)
class Use:
    """A tensor that a forward took."""

    name: str
    """Among the arranged tensors of its checkpoint."""
    gguf: str
    listed: Name
    sizes: Any
    shape: tuple[int, ...]
    stored: StoredTensor
    constant: Constant | None
    """Unless it is a matrix."""


_BIAS = Name("", "", (), typical=0.0)

Invent = Callable[[str, Name, tuple[int, ...]], StoredTensor]
"""Makes up a tensor that a checkpoint lacks, from its name, its entry and its shape."""


class Weights:
    """The tensors of the table, as attributes: `w.embed`, and `layer.q` for each layer in `w.layers`."""

    def __init__(self, loader: WeightLoader, sizes: Any, index: int = -1) -> None:
        self._shelf, self._sizes, self.index = loader, sizes, index

    @property
    def layers(self) -> list[Weights]:
        return list(map(self.at, range(self._sizes.layers)))

    def at(self, index: int, sizes: object = None) -> Weights:
        """One layer. Its shapes are attributes of `sizes`, if they are not the config's."""
        return Weights(self._shelf, sizes or self._sizes, index)

    def get(self, entry: str) -> Any:
        """A tensor that a checkpoint need not have, or None."""
        return getattr(self, entry) if self._shelf.has(entry, self.index) else None

    def skip(self, *entries: str) -> None:
        """Tensors that a checkpoint may have, and that play no part."""
        for entry in entries:
            self._shelf.drop(entry, self.index)

    def __getattr__(self, entry: str) -> Any:
        if entry not in self._shelf.names:
            raise AttributeError(f"the table of tensor names has no {entry!r}")
        return self._shelf.take(entry, self.index, self._sizes)


class WeightLoader:
    def __init__(
        self,
        names: Mapping[str, Name],
        tensors: Mapping[str, StoredTensor],
        convention: str,
        config: Config,
        wrappings: Mapping[str, Wrapping],
        invent: Invent | None,
    ) -> None:
        self.names, self._left, self._wrappings, self._invent = names, dict(tensors), wrappings, invent
        self._hf, self._tied = convention == "hf", config.tied
        self._taken: dict[str, Weight | Constant] = {}
        self.uses: dict[str, Use] = {}
        for listed in names.values():
            if self._hf and self._tied and listed.tied_to and listed.hf in self._left:
                shared = names[listed.tied_to].hf
                if shared not in self._left:
                    self._left[shared] = self._left.pop(listed.hf)

    def has(self, entry: str, layer: int) -> bool:
        return (name := self._name(entry, layer)) in self._left or name in self._taken

    def drop(self, entry: str, layer: int) -> None:
        for name in (self._name(entry, layer), _bias_of(self._name(entry, layer))):
            self._left.pop(name, None)

    def take(self, entry: str, layer: int, sizes: Any) -> Weight | Constant:
        listed, name = self.names[entry], self._name(entry, layer)
        if name not in self._taken:
            if name not in self._left and listed.tied_to and self._tied:
                return self._share(listed, listed.tied_to, layer, sizes)
            if listed.part_of and not self._hf:
                self._separate(listed.part_of, layer, sizes)
            shape = listed.shape_in(sizes)
            stored, origin = self._pop(name, listed, shape), Origin(entry, layer if "{}" in listed.gguf else None)
            constant = replace(self._constant(stored, listed), origin=origin) if listed.is_constant else None
            use = self.uses[name] = Use(name, listed.gguf.format(layer), listed, sizes, shape, stored, constant)
            self._taken[name] = constant or Weight(
                as_matrix(stored, shape[-1]), self._bias(use), self._wrappings.get(stored.name), origin
            )
        return self._taken[name]

    def check_use(self, graph: Graph) -> None:
        biases = {weight.bias for weight in inputs_of(graph.nodes, Weight)} - set(inputs_of(graph.nodes, Constant))
        if left := [*(tensor.name for tensor in self._left.values()), *(bias.name for bias in biases if bias)]:
            more = f" and {len(left) - 1} more" if len(left) > 1 else ""
            raise Misfit(f"it has the tensor {min(left)}{more}, for which its architecture has no place")
        for node in graph.nodes:
            for weight in inputs_of([node], Weight):
                if wrapping := weight.wrapping:
                    uses = {MatMul: wrapping.before_product, Embed: wrapping.after_lookup}
                    if not uses.get(type(node.op)):
                        raise _untransformed(weight.stored)

    def _name(self, entry: str, layer: int) -> str:
        return (self.names[entry].hf if self._hf else self.names[entry].gguf).format(layer)

    def _share(self, listed: Name, entry: str, layer: int, sizes: Any) -> Weight | Constant:
        taken = self.take(entry, layer, sizes)
        if (use := self.uses[self._name(entry, layer)]).listed.precision == "usual":
            self.uses[use.name] = replace(use, listed=replace(use.listed, precision=listed.precision))
        return taken

    def _bias(self, matrix: Use) -> Constant | None:
        name, shape, how = _bias_of(matrix.name), matrix.shape[:1], matrix.listed.reordering
        is_due = name in self._left or getattr(matrix.sizes, matrix.listed.biased or "", False)
        if len(matrix.shape) != 2 or not is_due:
            return None
        stored, listed = self._pop(name, _BIAS, shape), replace(_BIAS, reordering=None if how and how.axis else how)
        self.uses[name] = Use(name, _bias_of(matrix.gguf), listed, matrix.sizes, shape, stored, self._constant(stored))
        return self.uses[name].constant

    def _separate(self, joined: Joined, layer: int, sizes: object) -> None:
        shapes = {self._name(entry, layer): self.names[entry].shape_in(sizes) for entry in joined.entries}
        name = joined.gguf.format(layer)
        if name not in self._left or any(part in self._left or part in self._taken for part in shapes):
            return
        *starts, rows = itertools.accumulate((shape[0] for shape in shapes.values()), initial=0)
        columns = self.names[joined.entries[0]].shape_in(sizes)[-1]
        matrix, bias = self._left.pop(name), self._left.pop(_bias_of(name), None)
        check_shape(matrix, (rows, columns))
        if bias and (bias.shape != (rows,) or bias.format.weights != 1):
            raise Misfit(f"the tensor {bias.name} is not the {rows} plain numbers that its config needs")
        for (part, shape), start in zip(shapes.items(), starts, strict=True):
            self._left[part] = as_matrix(matrix, columns).rows(start, start + shape[0])
            if bias:
                self._left[_bias_of(part)] = bias.rows(start, start + shape[0])

    def _pop(self, name: str, listed: Name, shape: tuple[int, ...]) -> StoredTensor:
        if name not in self._left:
            if self._invent:
                return self._invent(name, listed, shape)
            raise Misfit(f"it lacks the tensor {name}")
        stored = self._left.pop(name)
        check_shape(stored, shape)
        return stored

    def _constant(self, stored: StoredTensor, listed: Name | None = None) -> Constant:
        if stored.name in self._wrappings:
            raise _untransformed(stored)
        offset, convert = (listed.hf_offset, listed.from_hf) if listed and self._hf else (0.0, None)

        def read() -> Any:
            values = stored.decode().reshape(-1) + np.float32(offset)
            stored.evict()
            return convert(values) if convert else values

        return Constant(stored.name, int(np.prod(stored.shape)), read)


def check_shape(stored: StoredTensor, shape: tuple[int, ...]) -> None:
    """Refuse a tensor that cannot give weights of this shape. Files differ in their axes of length 1."""
    if isinstance(stored.format, Opaque):
        raise Misfit(f"it stores the tensor {stored.name} as {stored.format.name}, which no installed plugin reads")
    if [n for n in stored.shape if n != 1] != [n for n in shape if n != 1]:
        raise Misfit(f"the tensor {stored.name} has the shape {list(stored.shape)}, and its config needs {list(shape)}")


def _bias_of(name: str) -> str:
    return name.removesuffix("weight") + "bias"


def _untransformed(stored: StoredTensor) -> Misfit:
    return Misfit(f"the tensor {stored.name} is stored in another basis, and has a use for which it gives no transform")
