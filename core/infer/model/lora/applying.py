"""The setting `lora`: a traced model with an adapter's updates in its graph. The base's weights stay as they are."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from pydantic import ValidationError

from infer.checkpoints import Checkpoint, StoredTensor, computed
from infer.checkpoints.lora import Adapter, unusable
from infer.formats import Format
from infer.graph.ir import Graph, Node, Origin, Weight, inputs_of
from infer.graph.lora import LowRank, with_updates
from infer.layers import Pooling
from infer.model.lora.matching import Floats, MatchedTensor, MatchedUpdate, Matcher
from infer.ops import Embed, MatMul
from infer.plugins import Plugins
from infer.settings import explain
from infer.tracing import TracedModel, members

log = logging.getLogger("infer")

_RANK_MULTIPLE = 8
"""A rank is padded with zeros to a multiple of this, which the tuned kernels need."""


def adapted(plugins: Plugins, base: TracedModel, adapter: Adapter) -> TracedModel:
    """The model with the adapter applied. What that has for a vision tower waits for `adapted_tower`."""
    name = base.architecture.name
    matcher = matcher_for(plugins, base, adapter)
    if adapter.architecture not in (None, name):
        raise matcher.wrong_base(f"it is for the architecture {adapter.architecture!r:.80}, not {name}")
    _check_pooling(base, adapter)
    _warn_of_lone_template(adapter)
    model = _applied(plugins, base, matcher, adapter)
    if model is base and not base.architecture.vision:
        raise matcher.wrong_base(f"none of its tensors, such as {adapter.tensors[0].name!r}, is for a part that is run")
    return replace(model, adapter=adapter, base=base)


def adapted_tower(plugins: Plugins, tower: TracedModel, adapter: Adapter) -> TracedModel:
    """The vision tower with what the adapter has for it, which may be nothing."""
    return _applied(plugins, tower, Matcher(tower, tower.architecture, adapter), adapter)


def matcher_for(plugins: Plugins, base: TracedModel, adapter: Adapter) -> Matcher:
    return Matcher(base, next(members(plugins, plugins.architectures[base.architecture.name])), adapter)


def tokenizer_source(model: TracedModel) -> Checkpoint:
    """The adapter's folder, if that has a tokenizer with a chat template or maybe new tokens. Otherwise the base."""
    adapter = model.adapter
    if adapter is None or not (adapter.path / "tokenizer.json").is_file():
        return model.checkpoint
    base = model.checkpoint
    metadata = {**(base.metadata if base.convention == "hf" else {}), "vocab_size": model.config.vocab}
    own = Checkpoint(adapter.path, "hf", base.architecture, metadata, {}, base.generation)
    # New tokens often take rows that only padded the table, and so leave the size of the vocabulary as it was.
    saves_table = any(tensor.shape[:1] == (model.config.vocab,) for tensor in adapter.saved.values())
    updates_table = any(update.is_lookup for update in adapter.updates.values())
    return own if saves_table or updates_table or _has_chat_template(adapter) else base


def _has_chat_template(adapter: Adapter) -> bool:
    from infer.text.hf import Files

    return any(Files.of(Checkpoint(adapter.path, "hf", "", {}, {})).templates().values())


def _warn_of_lone_template(adapter: Adapter) -> None:
    if adapter.path.is_dir() and not (adapter.path / "tokenizer.json").is_file() and _has_chat_template(adapter):
        message = "the chat template in %s is not used, since no tokenizer.json is beside it. Add the base's."
        log.warning(message, adapter.path)


def _check_pooling(base: TracedModel, adapter: Adapter) -> None:
    """sentence-transformers saves a pooling and dense layers with an adapter. The base's graph must have the same."""
    files = Checkpoint(adapter.path, "hf", "", {"modules": adapter.modules}, {})
    stated = Pooling.gather(files, {})
    if stated is None:
        return
    try:
        theirs = _steps_of(Pooling.model_validate(stated))
    except ValidationError as error:
        raise unusable(adapter.path, f"its modules.json cannot be run: {explain(error.errors()[0])}") from None
    pooling = getattr(base.config, "pooling", None)
    ours = _steps_of(pooling) if pooling and not pooling.classifier else "no such modules"
    if theirs != ours:
        raise unusable(adapter.path, f"its modules.json has {theirs}, and its base has {ours}")


def _steps_of(pooling: Pooling) -> str:
    steps = [f"Pooling ({pooling.pooling_mode})"]
    for dense in pooling.dense:
        bias = "with" if dense.bias else "without"
        steps.append(f"Dense {dense.inputs} to {dense.outputs} ({dense.activation_function}, {bias} a bias)")
    return ", ".join(steps)


def _applied(plugins: Plugins, base: TracedModel, matcher: Matcher, adapter: Adapter) -> TracedModel:
    f32 = plugins.formats["F32"]
    saved = matcher.saved()
    updates = matcher.updates(vocab=_vocab_of(base, matcher, saved))
    if not saved and not updates:
        return base
    model = _with_saved(base, matcher, adapter, saved, f32) if saved else base
    if adapter.has_every_layer:
        _warn_of_missing_layers(model, adapter, updates)
    return replace(model, graph=_with_updates(model, adapter, updates, f32))


def _vocab_of(base: TracedModel, matcher: Matcher, saved: Mapping[str, MatchedTensor]) -> int:
    """An adapter that adds tokens has saved the tables that grew."""
    entries = (entry for entry, listed in base.architecture.tensors.items() if listed.shape[:1] == ("vocab",))
    names = (matcher.base_name(Origin(entry, None)) for entry in entries)
    return max((saved[name].source.shape[0] for name in names if name in saved), default=base.config.vocab)


def _with_saved(
    base: TracedModel, matcher: Matcher, adapter: Adapter, saved: Mapping[str, MatchedTensor], f32: Format
) -> TracedModel:
    """Traces the model again, with the adapter's whole tensors in the place of its own."""
    own = {name: use.stored for name, use in matcher.uses.items()}
    new = {
        name: _in_floats(each.source, each.source.shape, each.read, f32) if each.read else each.source
        for name, each in saved.items()
    }
    copies = {adapter.saved[name].name for name in adapter.untied}
    for entry, listed in base.architecture.tensors.items():
        head = matcher.base_name(Origin(entry, None))
        table = listed.tied_to and matcher.base_name(Origin(listed.tied_to, None))
        if not table or table not in own or head in own or base.graph.has_pooling:
            continue
        if any(new[name].name in copies for name in (head, table) if name in new):
            new.setdefault(head, own[table])
        elif head in new:  # The two are still one tensor.
            new.setdefault(table, new.pop(head))
    tensors = own | new
    architecture = replace(base.architecture, arrange=lambda *_: tensors)
    config = base.config.model_copy(update={"vocab": _vocab_of(base, matcher, saved)})
    wrappings = {w.stored.name: w.wrapping for w in inputs_of(base.graph.nodes, Weight) if w.wrapping}
    graph = architecture.trace(replace(base.checkpoint, path=adapter.path), config, wrappings)
    return replace(base, config=config, graph=graph)


def _with_updates(model: TracedModel, adapter: Adapter, updates: Mapping[Origin, MatchedUpdate], f32: Format) -> Graph:
    heads = {listed.tied_to: entry for entry, listed in model.architecture.tensors.items() if listed.tied_to}

    def update_for(node: Node, weight: Weight) -> LowRank | None:
        origin = weight.origin
        if origin and origin.entry in heads and type(node.op) is MatMul:  # A tied head has an update of its own.
            origin = Origin(heads[origin.entry], origin.layer)
        matched = updates.get(origin) if origin else None
        if matched is None:
            return None
        if weight.rows is not None:
            matched = replace(matched, rows=matched.rows[list(weight.rows)])
        is_plain = weight.stored.shape == (len(matched.rows), len(matched.columns)) and len(node.outputs) == 1
        if not is_plain or type(node.op) is not (Embed if matched.update.is_lookup else MatMul):
            name = matched.update.first.name
            raise unusable(
                adapter.path, f"{name} updates a matrix that the op {type(node.op).__name__} reads in its own way"
            )
        return _factors(matched, f32)

    return with_updates(model.graph, update_for)


def _factors(matched: MatchedUpdate, f32: Format) -> LowRank:
    """The update's two factors in the base's order, with the scale in the second. They are made when they are read."""
    update = matched.update
    padding = -update.rank % _RANK_MULTIPLE
    rank = update.rank + padding
    outputs = matched.columns if update.is_lookup else matched.rows

    def first() -> Floats:
        by_rank = update.first.decode().T if update.is_transposed else update.first.decode()
        padded = np.pad(by_rank, ((0, padding), (0, 0)))
        return padded.T[matched.rows] if update.is_lookup else padded[:, matched.columns]

    def second() -> Floats:
        return np.pad(update.second.decode()[outputs] * np.float32(update.scale), ((0, 0), (0, padding)))

    shape = (len(matched.rows), rank) if update.is_lookup else (rank, len(matched.columns))
    return LowRank(
        _in_floats(update.first, shape, first, f32), _in_floats(update.second, (len(outputs), rank), second, f32)
    )


def _in_floats(source: StoredTensor, shape: tuple[int, ...], read: Callable[[], Floats], f32: Format) -> StoredTensor:
    return replace(computed(source, shape, lambda: np.ravel(read()).astype("<f4").view(np.uint8)), format=f32)


def _warn_of_missing_layers(model: TracedModel, adapter: Adapter, updates: Mapping[Origin, MatchedUpdate]) -> None:
    """A model with the same widths and more layers takes every tensor of an adapter that was not made for it."""
    entries = {origin.entry for origin in updates}
    origins = (weight.origin for weight in inputs_of(model.graph.nodes, Weight) if weight.origin)
    missing = [each for each in origins if each.entry in entries and each.layer is not None and each not in updates]
    if missing:
        message = "the adapter %s has nothing for layer %d of %s, though its config says so. Is that its base model?"
        log.warning(message, adapter.path, missing[0].layer, model.checkpoint.path)
