"""An architecture: a config, a table of tensor names, and a forward over symbolic tensors."""

from __future__ import annotations

import hashlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from infer.checkpoints import Checkpoint
from infer.config import Config
from infer.graph.builder import Step, Tensor
from infer.graph.ir import Constant, ExternalInput, Graph, Origin, State, Transform, Wrapping
from infer.graph.target import Target
from infer.ops import Floats
from infer.weights import Invent, Misfit, Name, Reordering, Tensors, TensorUse, WeightLoader, Weights, check_shape

if TYPE_CHECKING:
    from PIL.Image import Image

__all__ = [
    "Architecture",
    "Constant",
    "ExternalInput",
    "Family",
    "LazyArchitecture",
    "Misfit",
    "MultiTokenHead",
    "Name",
    "PreparedImage",
    "Reordering",
    "State",
    "Target",
    "Tensors",
    "TiledImage",
    "Transform",
    "Vision",
    "WeightTransform",
    "Weights",
    "Wrapping",
    "check_shape",
]


@dataclass(frozen=True)
class Architecture:
    """A model family that a plugin registers. It names no backend and no weight format, and runs on all of them."""

    name: str
    """The `general.architecture` of its GGUF files, and its name for `--arch`."""
    model_types: tuple[str, ...]
    """Each `model_type` that its `config.json` may have."""
    config: type[Config]
    tensors: Mapping[str, Name]
    forward: Callable[[Weights, Any, Step], Tensor]
    """Takes (weights, config, step), and gives each token's logits or a sequence's embedding."""
    default_model: str | None = None
    arrange: Callable[[Tensors, Any], Tensors] = lambda tensors, config: tensors
    """Gives a checkpoint's tensors under the table's names, without those that play no part. It may raise `Misfit`."""
    tiny: Mapping[str, Any] = field(default_factory=dict)
    """The `config.json` or GGUF metadata of a very small model, which conformance fills with random weights."""
    claims: Callable[[Mapping[str, Any]], bool] = lambda config: True
    """Whether a `config.json` is its own, where architectures share a model type."""
    vision: Vision | None = None
    restore: Callable[[Tensors, Any], Tensors] = lambda tensors, config: tensors
    """Undoes `arrange` for writing GGUF, if that changes tensors which a GGUF file has too."""
    multi_token_head: MultiTokenHead | None = None
    aliases: tuple[str, ...] = ()
    """Other values of `general.architecture` that GGUF files of it have."""

    def fits(self, checkpoint: Checkpoint) -> bool:
        if checkpoint.convention == "gguf":
            return checkpoint.architecture in (self.name, *self.aliases)
        return checkpoint.architecture in self.model_types and self.claims(checkpoint.metadata)

    def trace(
        self,
        checkpoint: Checkpoint,
        config: Config,
        wrappings: Mapping[str, Wrapping] | None = None,
        invent: Invent | None = None,
    ) -> Graph:
        """The graph of the forward. No weight is read, but a missing, misshapen or unused one is refused."""
        return self._run(checkpoint, config, wrappings or {}, invent)[0]

    def uses(self, checkpoint: Checkpoint, config: Config) -> list[TensorUse]:
        """The tensors that the forward takes, in its order."""
        return list(self._run(checkpoint, config, {}, None)[1].uses.values())

    def skipped(self, checkpoint: Checkpoint, config: Config) -> set[Origin]:
        """The tensors that the forward lets a checkpoint have, and does not take."""
        return self._run(checkpoint, config, {}, None)[1].skipped

    def _run(
        self, checkpoint: Checkpoint, config: Config, wrappings: Mapping[str, Wrapping], invent: Invent | None
    ) -> tuple[Graph, WeightLoader]:
        try:
            tensors = self.arrange(checkpoint.tensors, config)
            loader = WeightLoader(self.tensors, tensors, checkpoint.convention, config, wrappings, invent)
            step = Step()
            graph = step.graph(self.forward(Weights(loader, config), config, step))
            loader.check_use(graph)
        except Misfit as problem:
            raise checkpoint.unusable(str(problem) if checkpoint.tensors or invent else "it has no weights") from None
        return graph, loader


@dataclass(frozen=True)
class LazyArchitecture:
    """Registers an `Architecture` without importing it, so that a plugin with many of them slows no other model."""

    name: str
    path: str
    """Where the architecture is defined, as `package.module:ATTRIBUTE`."""
    model_types: tuple[str, ...]
    aliases: tuple[str, ...] = ()

    def may_fit(self, checkpoint: Checkpoint) -> bool:
        names = (self.name, *self.aliases) if checkpoint.convention == "gguf" else self.model_types
        return checkpoint.architecture in names

    def load(self) -> Architecture:
        loaded: Architecture = pkgutil.resolve_name(self.path)
        if loaded.name != self.name or set(loaded.model_types) != set(self.model_types):
            raise ValueError(
                f"{self.path} is {loaded.name!r} with the model types {loaded.model_types}, "
                f"and is registered as {self.name!r} with {self.model_types}"
            )
        if set(loaded.aliases) != set(self.aliases):
            raise ValueError(f"{self.path} has the aliases {loaded.aliases}, and is registered with {self.aliases}")
        return loaded


@dataclass(frozen=True)
class MultiTokenHead:
    """A second, small forward that guesses a model's later tokens from its hidden state, for speculation."""

    config: type[Config]
    """It is read from the checkpoint that holds the head."""
    tensors: Mapping[str, Name]
    forward: Callable[[Weights, Any, Target], tuple[Tensor, Tensor]]
    """Takes (weights, config, target), and gives the next token's logits and the hidden state to go on from."""
    arrange: Callable[[Tensors, Any], Tensors] = lambda tensors, config: tensors
    """Gives the head's own tensors under the table's names, without any others."""
    is_part_of: Callable[[Checkpoint], bool] = lambda model: False
    """Whether a model's checkpoint holds the head too."""
    is_alone_in: Callable[[Checkpoint], bool] = lambda checkpoint: False
    """Whether a checkpoint is such a head and no model."""
    name: str | None = None
    """The `general.architecture` of its own GGUF files, if that is not the model's."""
    suffix: str | None = None
    """What the name of its own Hugging Face folder or repository adds to the model's."""
    gguf_keys: Callable[[dict[str, Any]], dict[str, Any]] = lambda keys: {}
    """From the keys that `Config.to_gguf` gives for a file that holds it, those to change or add for its sake."""
    tiny: Mapping[str, Any] = field(default_factory=dict)
    """Where its config differs from the architecture's `tiny` one."""

    def drafting_for(self, model: Architecture, graph: Graph) -> Architecture:
        """The head as an architecture of its own, given the traced graph of its target."""

        def forward(w: Weights, config: Any, step: Step) -> Tensor:
            logits, hidden = self.forward(w, config, Target(step, graph))
            step.keep_hidden(hidden)
            return logits

        return Architecture(self.name or model.name, (), self.config, self.tensors, forward, arrange=self.arrange)


@dataclass(frozen=True)
class Family:
    """A name for `--arch` that stands for other architectures. Their files are left to them."""

    name: str
    members: tuple[str, ...]
    default_model: str | None = None
    tiny: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class PreparedImage:
    """A preprocessed image, ready for the vision tower. Coordinates are (time, row, column), from 0."""

    external: Mapping[str, Floats]
    """For each `ExternalInput` of the tower, a row for each patch."""
    patches: NDArray[np.int32]
    """The coordinates of each patch."""
    tokens: NDArray[np.int32]
    """The coordinates of each token, which is made from an equal run of patches. For plain positions, token n has n on
    every axis."""

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for values in (self.patches, *self.external.values()):
            digest.update(np.ascontiguousarray(values).data)
        return digest.digest()


@dataclass(frozen=True)
class TiledImage:
    """An image that goes through the tower once for each of its tiles, and has markup of its own."""

    markup: str
    """What takes the place of `Vision.markup` before the prompt is encoded. It has the placeholder for each tile."""
    tiles: Sequence[PreparedImage]


@dataclass(frozen=True)
class Vision:
    """How a model takes images. Each goes through the tower, whose results stand in for placeholder tokens."""

    tower: Architecture | Callable[[Checkpoint], Architecture]
    """Its result is, for each token of an image, its row of every `ExternalInput` of the text model, side by side.

    A function gives the tower for the checkpoint that holds it. It may choose among several, and import it only then.
    """
    prepare: Callable[[Image, Any, int], PreparedImage | TiledImage]
    """Makes the tower's input from (an RGB image, the tower's config, the most tokens that it may come to)."""
    placeholder: str
    markup: str
    """How a prompt says that an image goes here. It has the placeholder once, unless `prepare` gives a `TiledImage`."""
    has_tower: Callable[[Checkpoint], bool]
    """Whether a checkpoint holds the tower itself. If not, that is looked for in an `mmproj` file."""
    is_optional: bool = False
    """Whether the family also has text-only models. A tower is then not even checked until an image comes."""
    padding: str | None = None
    """A token that the model reads in place of each placeholder. It is the placeholder if a vocabulary lacks that."""
    tile_tokens: Callable[[Checkpoint], int] = lambda model: 0
    """If the tokens of a tile attend to each other, how many a step must hold, as the model's checkpoint tells it."""

    def tower_in(self, checkpoint: Checkpoint) -> Architecture:
        return self.tower if isinstance(self.tower, Architecture) else self.tower(checkpoint)


class WeightTransform(Protocol):
    """Finds the matrices of a checkpoint that are stored in another basis, whatever its architecture."""

    @property
    def name(self) -> str: ...

    def wrap(self, checkpoint: Checkpoint) -> Mapping[str, Wrapping]:
        """The transforms of each such matrix, by its name in the checkpoint. No weight is read."""
