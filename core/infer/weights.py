"""A checkpoint's tensors as a forward sees them: by the entries of a table of names, and checked as they are taken."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from infer.checkpoints.base import Opaque, StoredTensor
from infer.checkpoints.views import as_matrix
from infer.config import Config
from infer.graph.ir import Constant, Graph, Origin, Weight, Wrapping, inputs_of
from infer.ops import Embed, MatMul

Tensors = Mapping[str, StoredTensor]


class Misfit(Exception):
    """A checkpoint's tensors are not what its config says. The message is a clause about it: `it lacks …`."""


@dataclass(frozen=True)
class Joined:
    """A matrix that a GGUF file may have in the place of several entries: their rows, in this order."""

    gguf: str
    entries: tuple[str, ...]


@dataclass(frozen=True)
class Reordering:
    """A permutation that the GGUF converter applies to a tensor's rows or columns, and that an op makes up for."""

    setting: str
    """The op's field that makes up for it."""
    order: Callable[[Any, Any, int], NDArray[np.intp] | None]
    """Takes (the Hugging Face config, GGUF's, the axis's length), and gives each index's source, or None.

    Sizes must come from GGUF's config. For an adapter on a GGUF file, the other is only the family's `tiny` one.
    """
    axis: Literal[0, -1] = 0


@dataclass(frozen=True)
class Name:
    """An entry in an architecture's table: a tensor's name in each kind of file, with `{}` for its layer."""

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
    """The attribute of the config that says whether a matrix must have a `.bias`. One that is there is always used."""
    flat: bool = False
    """Whether it is a constant in spite of having several axes."""
    typical: float = 1.0
    """What a constant's values lie around in GGUF, for models with random weights."""
    precision: Literal["usual", "high", "full"] = "usual"
    """What quantising gives a matrix: the model's format, at least six bits, or float32."""
    reordering: Reordering | None = None

    @property
    def is_constant(self) -> bool:
        return self.flat or len(self.shape) < 2

    def shape_in(self, sizes: object) -> tuple[int, ...]:
        return tuple(getattr(sizes, dimension) for dimension in self.shape)


@dataclass(frozen=True)
class TensorUse:
    """A tensor that a forward took, with what is needed to write it to GGUF. A matrix has no `constant`."""

    name: str
    """Its name among the checkpoint's tensors, after `Architecture.arrange`."""
    gguf: str
    listed: Name
    sizes: Any
    shape: tuple[int, ...]
    stored: StoredTensor
    constant: Constant | None


_BIAS = Name("", "", (), typical=0.0)

Invent = Callable[[str, Name, tuple[int, ...]], StoredTensor]
"""Makes up a tensor that a checkpoint lacks, from its name, its entry and its shape."""


class Weights:
    """The tensors of the table, as attributes: `w.embed`, and `layer.q` for each layer in `w.layers`."""

    def __init__(self, loader: WeightLoader, sizes: Any, index: int = -1) -> None:
        self._loader = loader
        self._sizes = sizes
        self.index = index

    @property
    def layers(self) -> list[Weights]:
        return list(map(self.at, range(self._sizes.layers)))

    def at(self, index: int, sizes: object = None) -> Weights:
        """The tensors of one layer. Their shapes are attributes of `sizes`, which is the config unless it is given."""
        return Weights(self._loader, sizes or self._sizes, index)

    def get(self, entry: str) -> Any:
        """A tensor that a checkpoint need not have, or None."""
        return getattr(self, entry) if self._loader.has(entry, self.index) else None

    def skip(self, *entries: str) -> None:
        """Let a checkpoint have these tensors although the forward does not use them."""
        for entry in entries:
            self._loader.drop(entry, self.index)

    def __getattr__(self, entry: str) -> Any:
        if entry not in self._loader.names:
            raise AttributeError(f"the table of tensor names has no {entry!r}")
        return self._loader.take(entry, self.index, self._sizes)


class WeightLoader:
    """Finds each tensor that a forward asks for, checks its shape, and keeps track of those that are left unused."""

    def __init__(
        self,
        names: Mapping[str, Name],
        tensors: Tensors,
        convention: str,
        config: Config,
        wrappings: Mapping[str, Wrapping],
        invent: Invent | None,
    ) -> None:
        self.names = names
        self._left = dict(tensors)
        self._wrappings = wrappings
        self._invent = invent
        self._hf = convention == "hf"
        self._tied = config.tied
        self._taken: dict[str, Weight | Constant] = {}
        self.uses: dict[str, TensorUse] = {}
        self.skipped: set[Origin] = set()
        for listed in names.values():
            if self._hf and self._tied and listed.tied_to and listed.hf in self._left:
                shared = names[listed.tied_to].hf
                if shared not in self._left:
                    self._left[shared] = self._left.pop(listed.hf)

    def has(self, entry: str, layer: int) -> bool:
        name = self._name(entry, layer)
        return name in self._left or name in self._taken

    def drop(self, entry: str, layer: int) -> None:
        self.skipped.add(Origin(entry, layer))
        for name in (self._name(entry, layer), bias_of(self._name(entry, layer))):
            self._left.pop(name, None)

    def take(self, entry: str, layer: int, sizes: Any) -> Weight | Constant:
        listed = self.names[entry]
        name = self._name(entry, layer)
        if name in self._taken:
            return self._taken[name]
        if name not in self._left and listed.tied_to and self._tied:
            return self._take_tied(listed, listed.tied_to, layer, sizes)
        if listed.part_of and not self._hf:
            self._split_joined(listed.part_of, layer, sizes)
        shape = listed.shape_in(sizes)
        stored = self._pop(name, listed, shape)
        origin = Origin(entry, layer if "{}" in listed.gguf else None)
        constant = replace(self._constant(stored, listed), origin=origin) if listed.is_constant else None
        use = self.uses[name] = TensorUse(name, listed.gguf.format(layer), listed, sizes, shape, stored, constant)
        wrapping = self._wrappings.get(stored.name)
        self._taken[name] = constant or Weight(as_matrix(stored, shape[-1]), self._bias(use), wrapping, origin)
        return self._taken[name]

    def check_use(self, graph: Graph) -> None:
        """Refuse a tensor that the graph does not use, or uses without the transform that it needs."""
        biases = {weight.bias for weight in inputs_of(graph.nodes, Weight)} - set(inputs_of(graph.nodes, Constant))
        unused = [*(tensor.name for tensor in self._left.values()), *(bias.name for bias in biases if bias)]
        if unused:
            more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise Misfit(f"it has the tensor {min(unused)}{more}, for which its architecture has no place")
        for node in graph.nodes:
            for weight in inputs_of([node], Weight):
                if weight.wrapping:
                    transforms = {MatMul: weight.wrapping.before_product, Embed: weight.wrapping.after_lookup}
                    if not transforms.get(type(node.op)):
                        raise _untransformed(weight.stored)

    def _name(self, entry: str, layer: int) -> str:
        return (self.names[entry].hf if self._hf else self.names[entry].gguf).format(layer)

    def _take_tied(self, listed: Name, entry: str, layer: int, sizes: Any) -> Weight | Constant:
        taken = self.take(entry, layer, sizes)
        use = self.uses[self._name(entry, layer)]
        if use.listed.precision == "usual":
            self.uses[use.name] = replace(use, listed=replace(use.listed, precision=listed.precision))
        return taken

    def _bias(self, matrix: TensorUse) -> Constant | None:
        name = bias_of(matrix.name)
        is_due = name in self._left or getattr(matrix.sizes, matrix.listed.biased or "", False)
        if len(matrix.shape) != 2 or not is_due:
            return None
        shape = matrix.shape[:1]
        stored = self._pop(name, _BIAS, shape)
        reordering = matrix.listed.reordering
        listed = replace(_BIAS, reordering=None if reordering and reordering.axis else reordering)
        self.uses[name] = TensorUse(
            name, bias_of(matrix.gguf), listed, matrix.sizes, shape, stored, self._constant(stored)
        )
        return self.uses[name].constant

    def _split_joined(self, joined: Joined, layer: int, sizes: object) -> None:
        shapes = {self._name(entry, layer): self.names[entry].shape_in(sizes) for entry in joined.entries}
        name = joined.gguf.format(layer)
        if name not in self._left or any(part in self._left or part in self._taken for part in shapes):
            return
        *starts, rows = itertools.accumulate((shape[0] for shape in shapes.values()), initial=0)
        columns = self.names[joined.entries[0]].shape_in(sizes)[-1]
        matrix = self._left.pop(name)
        bias = self._left.pop(bias_of(name), None)
        check_shape(matrix, (rows, columns))
        if bias and (bias.shape != (rows,) or bias.format.weights != 1):
            raise Misfit(f"the tensor {bias.name} is not the {rows} plain numbers that its config needs")
        for (part, shape), start in zip(shapes.items(), starts, strict=True):
            self._left[part] = as_matrix(matrix, columns).rows(start, start + shape[0])
            if bias:
                self._left[bias_of(part)] = bias.rows(start, start + shape[0])

    def _pop(self, name: str, listed: Name, shape: tuple[int, ...]) -> StoredTensor:
        if name not in self._left:
            if self._invent:
                return self._invent(name, listed, shape)
            raise Misfit(f"it lacks the tensor {name}")
        stored = self._left.pop(name)
        check_shape(stored, shape)
        return stored

    def _constant(self, stored: StoredTensor, listed: Name = _BIAS) -> Constant:
        if stored.name in self._wrappings:
            raise _untransformed(stored)
        offset = listed.hf_offset if self._hf else 0.0
        convert = listed.from_hf if self._hf else None

        def read() -> Any:
            values = stored.decode().reshape(-1) + np.float32(offset)
            stored.evict()
            return convert(values) if convert else values

        return Constant(stored.name, int(np.prod(stored.shape)), read)


def rename_tensors(tensors: Tensors, rename: Callable[[str], str]) -> Tensors:
    """The tensors under new names. Two that come to the same name are refused."""
    result: dict[str, StoredTensor] = {}
    for name, tensor in tensors.items():
        earlier = result.setdefault(rename(name), tensor)
        if earlier is not tensor:
            raise Misfit(f"it has both the tensors {earlier.name} and {tensor.name}, which mean the same")
    return result


def check_shape(stored: StoredTensor, shape: tuple[int, ...]) -> None:
    """Refuse a tensor that cannot give weights of this shape. Files differ in their axes of length 1."""
    if isinstance(stored.format, Opaque):
        raise Misfit(f"it stores the tensor {stored.name} as {stored.format.name}, which no installed plugin reads")
    if [n for n in stored.shape if n != 1] != [n for n in shape if n != 1]:
        raise Misfit(f"the tensor {stored.name} has the shape {list(stored.shape)}, and its config needs {list(shape)}")


def bias_of(name: str) -> str:
    return name.removesuffix("weight") + "bias"


def _untransformed(stored: StoredTensor) -> Misfit:
    return Misfit(f"the tensor {stored.name} is stored in another basis, and has a use for which it gives no transform")
