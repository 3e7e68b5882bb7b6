"""From a source to a graph: the checkpoint is opened and checked against its architecture. No weight is read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from infer.architecture import Architecture, Family, Vision
from infer.checkpoints import Checkpoint, StoredTensor
from infer.checkpoints.lora import Adapter
from infer.checkpoints.sources import Source, open_checkpoint
from infer.config import Config
from infer.errors import InferError, NoTokenizer
from infer.graph.ir import ExternalInput, Graph, Wrapping, inputs_of
from infer.graph.target import UnfitTarget
from infer.ops import Attend
from infer.plugins import Plugins
from infer.text import read_tokenizer

__all__ = ["Source", "TracedModel", "find_head", "members", "named_head", "trace", "trace_checkpoint", "trace_tower"]


@dataclass(frozen=True)
class TracedModel:
    """A checkpoint that has been checked against its architecture, with the graph of its forward."""

    checkpoint: Checkpoint
    architecture: Architecture
    config: Config
    graph: Graph
    adapter: Adapter | None = None
    base: TracedModel | None = None
    """The same model without its adapter."""
    image_rows: int = 0
    """The rows that a step must hold for an image, if the model has a tower and cannot take an image in pieces."""
    found_at: str | None = None
    """The checkpoint's source, if an adapter named it and the user did not."""

    @property
    def tensors(self) -> list[StoredTensor]:
        """The checkpoint's tensors, and the adapter's."""
        return [*self.checkpoint.tensors.values(), *(self.adapter.tensors if self.adapter else ())]


def trace(plugins: Plugins, source: Source, arch: str | None) -> TracedModel:
    """Open and trace a model. One on the hub is refused before its download, if its config or header shows a cause."""
    named = None if arch is None else plugins.architectures[arch]

    def architecture_for(checkpoint: Checkpoint) -> Architecture:
        if named is None:
            return _architecture_of(plugins, checkpoint)
        for member in members(plugins, named):
            if member.fits(checkpoint):
                return member
        raise InferError(f"{source} is a {checkpoint.architecture} model, not {named.name}. Leave out --arch.")

    def check(preview: Checkpoint) -> None:
        architecture = architecture_for(preview)
        if preview.convention == "gguf":
            trace_checkpoint(plugins, preview, architecture)
            with suppress(NoTokenizer):  # Logits need none.
                read_tokenizer(preview)
        else:  # Its tensors are not known yet.
            architecture.config.read(preview)

    checkpoint = _open(plugins, source, check)
    return trace_checkpoint(plugins, checkpoint, architecture_for(checkpoint))


def trace_checkpoint(plugins: Plugins, checkpoint: Checkpoint, architecture: Architecture) -> TracedModel:
    config = architecture.config.read(checkpoint)
    wrappings: dict[str, Wrapping] = {}
    for transform in plugins.transforms:
        more = transform.wrap(checkpoint)
        both = wrappings.keys() & more
        if both:
            raise InferError(f"{transform.name} and another plugin each transform {min(both)}. Uninstall one of them.")
        wrappings |= more
    return TracedModel(checkpoint, architecture, config, architecture.trace(checkpoint, config, wrappings))


class NoTower(InferError):
    """A model has no vision tower, and there is none beside it."""


def has_bidirectional_images(graph: Graph) -> bool:
    return any(isinstance(node.op, Attend) and node.op.bidirectional_images for node in graph.nodes)


def image_rows(source: Source, model: TracedModel, mmproj: str | None) -> int:
    """The rows that a step must hold for an image. No tower is opened, so any file that may be one counts."""
    vision = model.architecture.vision
    if vision is None or not has_bidirectional_images(model.graph):
        return 0
    with suppress(InferError):  # A request with an image reports it.
        from infer.checkpoints.towers import towers_for

        is_gguf = model.checkpoint.convention == "gguf"
        has_own = model.checkpoint.tower is not None or vision.has_tower(model.checkpoint)
        if mmproj or has_own or (is_gguf and towers_for(source, model.checkpoint)):
            return vision.tile_tokens(model.checkpoint)
    return 0


def trace_tower(
    plugins: Plugins, source: Source, model: TracedModel, vision: Vision, mmproj: str | None
) -> TracedModel:
    """Trace the tower that `mmproj` names, or else the model's own, or else the first beside it that belongs to it."""

    from infer.checkpoints.towers import TowerCandidate, towers_for

    def fitted(checkpoint: Checkpoint) -> TracedModel:
        architecture = vision.tower_in(checkpoint)
        config = architecture.config.read(checkpoint)
        tower = TracedModel(checkpoint, architecture, config, architecture.trace(checkpoint, config))
        gives = tower.graph.result.width
        needs = sum(each.width for each in inputs_of(model.graph.nodes, ExternalInput))
        if gives != needs:
            raise InferError(
                f"the vision tower in {checkpoint.path} gives {gives} values for a token, and {model.checkpoint.path} "
                f"takes {needs}. Use the tower that was published with the model."
            )
        return tower

    def checked(candidate: TowerCandidate, checkpoint: Checkpoint) -> TracedModel:
        if not vision.tower_in(checkpoint).fits(checkpoint):
            raise InferError(f"{candidate.source} is not a vision tower. Give the model's mmproj file.")
        tower = fitted(checkpoint)
        if not candidate.belongs(checkpoint):
            raise InferError(
                f"by its names, the vision tower {candidate.source} belongs to another model than "
                f"{model.checkpoint.path}. Put the model's own mmproj file beside it, or name one with --mmproj."
            )
        return tower

    def from_file(candidate: TowerCandidate) -> TracedModel:
        check = partial(checked, candidate)
        return check(_open(plugins, candidate.source, check))

    if mmproj is not None:
        return from_file(TowerCandidate(mmproj, belongs=lambda tower: True))
    if vision.has_tower(model.checkpoint):
        return fitted(model.checkpoint)
    if model.checkpoint.tower:
        return fitted(model.checkpoint.tower())
    failures = []
    for candidate in towers_for(source, model.checkpoint) if model.checkpoint.convention == "gguf" else ():
        try:
            return from_file(candidate)
        except InferError as error:
            failures.append(error)
    if failures:
        raise failures[0]
    raise NoTower(
        f"{model.checkpoint.path} has no vision tower, which images need. "
        "Put the model's mmproj file beside it, or name that with --mmproj."
    )


def find_head(plugins: Plugins, source: Source, model: TracedModel, *, other_repos: bool) -> TracedModel | None:
    """Trace the model's own multi-token head, or else the first beside it that fits. With none, return None."""
    head = model.architecture.multi_token_head
    if head is None or model.graph.has_pooling:
        return None
    if head.is_part_of(model.checkpoint):
        return _trace_head(plugins, model.checkpoint, model)
    from infer.checkpoints.heads import heads_for

    failures = []
    for candidate in heads_for(source, model.checkpoint, head.suffix, other_repos=other_repos):
        try:
            found = named_head(plugins, candidate, model)
        except InferError as error:
            if isinstance(candidate, str):  # If the hub cannot be reached, each would wait for it in turn.
                raise
            failures.append(error)
            continue
        if found:
            return found
    if failures:
        raise failures[0]
    return None


def named_head(plugins: Plugins, source: Source, model: TracedModel) -> TracedModel | None:
    """Trace a source as the model's multi-token head. If it is something else, download nothing and return None."""
    head = model.architecture.multi_token_head
    if head is None or model.graph.has_pooling:
        return None

    def check(checkpoint: Checkpoint) -> None:
        if not head.is_alone_in(checkpoint):
            raise _NotAHead

    try:
        checkpoint = _open(plugins, source, check)
        check(checkpoint)
    except _NotAHead:
        return None
    return _trace_head(plugins, checkpoint, model)


class _NotAHead(Exception):
    """Stops the opening of a checkpoint that is not a multi-token head."""


def _trace_head(plugins: Plugins, checkpoint: Checkpoint, model: TracedModel) -> TracedModel:
    from infer.graph.multi_token import check_head

    head = model.architecture.multi_token_head
    assert head
    try:
        traced = trace_checkpoint(plugins, checkpoint, head.drafting_for(model.architecture, model.graph))
        check_head(traced.graph, model.graph)
    except UnfitTarget as problem:
        raise InferError(
            f"the multi-token head in {checkpoint.path} cannot draft for {model.checkpoint.path}: {problem}. "
            "Use the head that was published with the model."
        ) from None
    return traced


def members(plugins: Plugins, named: Architecture | Family) -> Iterator[Architecture]:
    """The architectures that a name for `--arch` stands for."""
    for each in map(plugins.architectures.__getitem__, named.members) if isinstance(named, Family) else [named]:
        if isinstance(each, Architecture):
            yield each


def _open(plugins: Plugins, source: Source, check: Callable[[Checkpoint], object]) -> Checkpoint:
    def check_preview(preview: Checkpoint) -> None:
        check(translated(plugins, preview))

    checkpoint = open_checkpoint(source, plugins.readers.all, plugins.formats.all, check=check_preview)
    # If two formats answered to one type, the weights would be read by whichever came last.
    for used in {tensor.format.safetensors_dtype for tensor in checkpoint.tensors.values()} - {None}:
        rivals = [format.name for format in plugins.formats.all if format.safetensors_dtype == used]
        if len(rivals) > 1 and checkpoint.convention == "hf":
            raise InferError(
                f"the formats {' and '.join(rivals)} each claim the type {used} in {checkpoint.path}. "
                "Uninstall the plugin that you do not want."
            )
    return translated(plugins, checkpoint)


def translated(plugins: Plugins, checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint in the terms that architectures know, whichever converter wrote it."""
    results = {translator.name: translator.translate(checkpoint) for translator in plugins.translators}
    changed = {name: result for name, result in results.items() if result}
    if len(changed) > 1:
        raise InferError(f"{' and '.join(changed)} each translate {checkpoint.path}. Uninstall one of their plugins.")
    return next(iter(changed.values()), checkpoint)


def _architecture_of(plugins: Plugins, checkpoint: Checkpoint) -> Architecture:
    known = [each for each in plugins.architectures.candidates_for(checkpoint) if isinstance(each, Architecture)]
    names = sorted({each.name for each in known if each.fits(checkpoint)})
    if not names and checkpoint.architecture == "clip":
        raise InferError(f"{checkpoint.path} is a vision tower. Give its model, and name this file with --mmproj.")
    if not names:  # It may be the head of any architecture.
        known = [each for each in plugins.architectures.all if isinstance(each, Architecture)]
    if any(each.multi_token_head and each.multi_token_head.is_alone_in(checkpoint) for each in known):
        raise InferError(f"{checkpoint.path} is a multi-token head. Give its model, and name this with --speculate.")
    if not names:
        raise InferError(
            f"{checkpoint.path} has the architecture {checkpoint.architecture!r:.80}, which no installed plugin runs. "
            f"There are: {', '.join(plugins.architectures.names)}. See `infer doctor`."
        )
    if len(names) > 1 and checkpoint.architecture not in names:
        raise InferError(f"{' and '.join(names)} can each run {checkpoint.path}. Choose one with --arch.")
    return next(members(plugins, plugins.architectures[names[0] if len(names) == 1 else checkpoint.architecture]))
