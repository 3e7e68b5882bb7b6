"""Finds the base's tensor for each of an adapter's, through the architecture's own `arrange` and table of names.

The two may differ in convention. The adapter's rows and values are then brought to the base's, as the converter does.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from infer.architecture import Architecture
from infer.checkpoints import Checkpoint, StoredTensor
from infer.checkpoints.lora import Adapter, Update, unusable
from infer.config import Config
from infer.errors import InferError
from infer.formats import Block, Format
from infer.graph.ir import Constant, Origin, Weight
from infer.lang import Float, Int
from infer.tracing import TracedModel
from infer.weights import Misfit, Tensors, TensorUse, bias_of

Indices = NDArray[np.intp]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class MatchedUpdate:
    """An update for one of the forward's matrices. Row i and column j of that are these of the update."""

    update: Update
    rows: Indices
    columns: Indices


@dataclass(frozen=True)
class MatchedTensor:
    """A whole tensor for one of the forward's. `read` gives its values as the base's own file would have them."""

    source: StoredTensor
    read: Callable[[], Floats] | None
    """It is None if the source can be used as it is."""


class _RowNumbers(Format):
    """The format of a stand-in for an update. A row is one block, which holds only that row's number."""

    nbytes: ClassVar[int] = 4

    def value(self, block: Block, i: Int) -> Float:
        raise Misfit("its architecture computes other weights from a matrix that the adapter updates")


class Matcher:
    """Matches one adapter to one traced model, which may be a vision tower."""

    def __init__(self, model: TracedModel, architecture: Architecture, adapter: Adapter) -> None:
        """`architecture` is the registered one. That of a model which is quantised at load arranges nothing."""
        self._model = model
        self._architecture = architecture
        self._adapter = adapter
        self.uses = {use.name: use for use in model.architecture.uses(model.checkpoint, model.config)}
        """The tensors that the forward takes, by their names in the base."""
        inputs = (each for node in model.graph.nodes for each in node.inputs)
        taken = {each.origin for each in inputs if isinstance(each, Weight | Constant) and each.origin}
        tied = {Origin(entry, None) for entry, listed in architecture.tensors.items() if listed.tied_to}
        self._origins = {self._name(origin, adapter.convention): origin for origin in taken | tied}

    def updates(self, vocab: int) -> dict[Origin, MatchedUpdate]:
        """The updates that `arrange` keeps, for a model that has so many tokens with the adapter."""
        by_name = {update.first.name: update for update in self._adapter.updates.values()}
        matched = {}
        for name, tensor in self._arranged(self._stand_ins).items():
            update = by_name[tensor.name]
            use = self._use_for(name, tensor)
            if use is None:
                continue
            if len(use.shape) > 2 or len({each.name for each in tensor.origins}) > 1:
                raise self._unsupported(
                    f"{tensor.name} updates a matrix that is run in a stack, by experts or by heads"
                )
            if use.constant or name not in self._origins or not isinstance(tensor.format, _RowNumbers):
                raise self._unsupported(f"it updates {name}, which the model does not use as a plain matrix")
            if _is_by_token(use):
                use = replace(use, shape=(vocab, *use.shape[1:]))
            self._check_shape(tensor, use.shape)
            rows = tensor.data.view("<u4")[self._order(use, 0)].astype(np.intp)
            matched[self._origins[name]] = MatchedUpdate(update, rows, self._order(use, -1))
        return matched

    def saved(self) -> dict[str, MatchedTensor]:
        """The whole tensors that `arrange` keeps, by their names in the base. The trace checks a table's rows."""
        matched = {}
        for name, tensor in self._arranged(self._adapter.saved).items():
            use = self._use_for(name, tensor)
            if use is None:
                continue
            self._check_shape(tensor, (*tensor.shape[:1], *use.shape[1:]) if _is_by_token(use) else use.shape)
            own_name = self.base_name(self._origins[name]) if name in self._origins else use.name
            matched[own_name] = MatchedTensor(tensor, self._conversion(tensor, use))
        return matched

    def has_other_parts(self) -> bool:
        """Whether `arrange` drops some of the adapter's tensors, as it does those for a vision tower."""
        for tensors in (self._stand_ins, self._adapter.saved):
            kept = {origin.name for tensor in self._arranged(tensors).values() for origin in tensor.origins}
            if any(tensor.name not in kept for tensor in tensors.values()):
                return True
        return False

    def base_name(self, origin: Origin) -> str:
        return self._name(origin, self._model.checkpoint.convention)

    def wrong_base(self, problem: str) -> InferError:
        trained_on = f", {self._adapter.base!r:.200}" if self._adapter.base else ""
        return InferError(
            f"the adapter {self._adapter.path} does not fit {self._model.checkpoint.path}: {problem:.400}. "
            f"Use the model that it was trained on{trained_on}."
        )

    def _name(self, origin: Origin, convention: str) -> str:
        listed = self._architecture.tensors[origin.entry]
        return (listed.hf if convention == "hf" else listed.gguf).format(origin.layer)

    @cached_property
    def _stand_ins(self) -> Tensors:
        return {name: _stand_in(update) for name, update in self._adapter.updates.items()}

    @cached_property
    def _uses_by_adapter_name(self) -> dict[str, TensorUse]:
        uses: dict[str, TensorUse] = {}
        for name, origin in self._origins.items():
            own = self.base_name(origin)
            tied_to = self._architecture.tensors[origin.entry].tied_to
            if own not in self.uses and tied_to:
                own = self.base_name(Origin(tied_to, None))
            pairs = (name, own), (bias_of(name), bias_of(own))
            uses |= {theirs: self.uses[ours] for theirs, ours in pairs if ours in self.uses}
        return uses

    @cached_property
    def _skipped(self) -> set[str]:
        model = self._model
        skipped = model.architecture.skipped(model.checkpoint, model.config)
        return {self._name(origin, self._adapter.convention) for origin in skipped}

    def _use_for(self, name: str, tensor: StoredTensor) -> TensorUse | None:
        """It is None for a tensor that the base may have and does not use."""
        use = self._uses_by_adapter_name.get(name)
        if use is None and name not in self._skipped:
            raise self.wrong_base(f"the model has no place for its tensor {tensor.name!r}")
        return use

    def _arranged(self, tensors: Tensors) -> Tensors:
        """The tensors under the table's names, each cut to the rows of its entry."""
        if not tensors:
            return {}
        try:
            arranged = dict(self._architecture.arrange(tensors, self._model.config))
        except Misfit as problem:
            raise self._unsupported(f"its tensors cannot be arranged as the model's are, since {problem}") from None
        for name in list(arranged) if self._adapter.convention == "gguf" else ():
            if name not in self._origins:
                arranged |= self._parts_of_joined(name, arranged)
        return arranged

    def _parts_of_joined(self, name: str, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Takes a matrix out of the tensors if GGUF has it in the place of several entries, and gives those."""
        for origin in self._origins.values():
            joined = self._architecture.tensors[origin.entry].part_of
            if joined and joined.gguf.format(origin.layer) == name:
                names = [self._name(Origin(entry, origin.layer), "gguf") for entry in joined.entries]
                shapes = [self._uses_by_adapter_name[part].shape for part in names]
                starts = list(itertools.accumulate((shape[0] for shape in shapes), initial=0))
                matrix = tensors.pop(name)
                self._check_shape(matrix, (starts[-1], shapes[0][1]))
                return {part: matrix.rows(*ends) for part, ends in zip(names, itertools.pairwise(starts), strict=True)}
        return {}

    def _check_shape(self, tensor: StoredTensor, shape: tuple[int, ...]) -> None:
        if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            raise self.wrong_base(
                f"its tensor {tensor.name!r} is for the shape {list(tensor.shape)}, and the model's is {list(shape)}"
            )

    def _conversion(self, tensor: StoredTensor, use: TensorUse) -> Callable[[], Floats] | None:
        """What the converter does to a tensor, or the inverse of that."""
        listed = use.listed
        conventions = self._adapter.convention, self._model.checkpoint.convention
        offset = {("hf", "gguf"): listed.hf_offset, ("gguf", "hf"): -listed.hf_offset}.get(conventions, 0.0)
        if listed.from_hf and conventions == ("gguf", "hf"):
            raise self._unsupported(f"the converter's change to {tensor.name} cannot be undone for this base")
        convert = listed.from_hf if conventions == ("hf", "gguf") else None
        axis = listed.reordering.axis if listed.reordering else 0
        order = self._order(use, axis)
        is_moved = (order != np.arange(len(order))).any()
        if not (offset or convert or is_moved):
            return None

        def read() -> Floats:
            values = tensor.decode().reshape(use.shape) + np.float32(offset)
            return np.take(convert(values) if convert else values, order, axis)

        return read

    def _order(self, use: TensorUse, axis: int) -> Indices:
        """For each index along an axis of the base's tensor, the same one in the adapter's."""
        order = np.arange(use.shape[axis])
        reordering = use.listed.reordering
        is_gguf = self._adapter.convention == "gguf"
        if reordering is None or reordering.axis != axis or is_gguf == self._is_in_gguf_order:
            return order
        target = self._model.config if self._is_in_gguf_order else self._gguf_config
        moved = reordering.order(self._hf_config, target, len(order))
        if moved is None:
            return order
        return np.argsort(moved) if is_gguf else moved

    @cached_property
    def _is_in_gguf_order(self) -> bool:
        """Quantising at load may give a Hugging Face checkpoint GGUF's order, and with it GGUF's config."""
        return self._model.checkpoint.convention == "gguf" or self._hf_config != self._model.config

    @cached_property
    def _hf_config(self) -> Config:
        """For a GGUF base it is the family's tiny one, which has other sizes but the same conventions."""
        checkpoint = self._model.checkpoint
        architecture = self._architecture
        if checkpoint.convention == "gguf":
            if not architecture.model_types or not architecture.tiny or "general.architecture" in architecture.tiny:
                raise self._unsupported("the order of its rows in this GGUF file is not known")
            checkpoint = Checkpoint(checkpoint.path, "hf", architecture.model_types[0], architecture.tiny, {})
        return architecture.config.read(checkpoint)

    @cached_property
    def _gguf_config(self) -> Config:
        name = self._architecture.name
        try:
            keys = {f"{name}.{key}": value for key, value in self._model.config.to_gguf().items()}
            return self._architecture.config.read(Checkpoint(self._model.checkpoint.path, "gguf", name, keys, {}))
        except (Misfit, InferError):
            problem = "the order of its rows is not known, since GGUF cannot state the model's config"
            raise unusable(self._adapter.path, problem, "Use it with a GGUF file of the model") from None

    def _unsupported(self, problem: str) -> InferError:
        return unusable(self._adapter.path, problem)


def _is_by_token(use: TensorUse) -> bool:
    return use.listed.shape[:1] == ("vocab",)


def _stand_in(update: Update) -> StoredTensor:
    """A tensor with the shape of the update's matrix. However `arrange` cuts it, each row still says which it was."""
    rows, columns = update.shape
    format = type("an adapter's update", (_RowNumbers,), {"weights": columns})()
    return StoredTensor(update.first.name, update.shape, format, np.arange(rows, dtype="<u4").tobytes())
