"""Converts a Hugging Face checkpoint to GGUF's keys and tensor names, from what its architecture declares.

The result is traced, and refused unless its graph is the original's. No weight is read until it is written.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from infer.checkpoints import Checkpoint, StoredTensor
from infer.checkpoints.base import Unusable
from infer.checkpoints.views import computed, reordered
from infer.config import Config
from infer.errors import InferError
from infer.formats import Format
from infer.graph.ir import Graph, Weight, inputs_of
from infer.model.quantize.encoding import encoded
from infer.model.quantize.graph_equality import difference
from infer.plugins import Plugins
from infer.tracing import TracedModel
from infer.weights import Misfit, TensorUse


def as_gguf(plugins: Plugins, source: TracedModel) -> TracedModel:
    """Convert a model, without its tokenizer. Matrices keep their format, and constants are float32."""
    try:
        return _convert(source, plugins.formats["F32"])
    except Misfit as problem:
        raise InferError(
            f"cannot write {source.checkpoint.path} as GGUF: {problem}. Load it as it is, with --quantize."
        ) from None


def in_gguf_order(use: TensorUse, tensor: StoredTensor, config: Config) -> StoredTensor:
    """A Hugging Face tensor with its rows or columns where a model with this config, from GGUF, expects them."""
    reordering = use.listed.reordering
    if reordering is None:
        return tensor
    order = reordering.order(use.sizes, config, use.shape[reordering.axis])
    return tensor if order is None else reordered(replace(tensor, shape=use.shape), reordering.axis, order)


def _convert(source: TracedModel, f32: Format) -> TracedModel:
    architecture = source.architecture
    config = source.config
    for weight in inputs_of(source.graph.nodes, Weight):
        if weight.wrapping:
            raise Misfit(f"the tensor {weight.stored.name} is in another basis, which the file would not say")
    uses = architecture.uses(source.checkpoint, config)
    keys = {f"{architecture.name}.{k}": v for k, v in config.to_gguf().items() if k not in config.unread_in_gguf}
    implied = {
        name: StoredTensor(name, values.shape, f32, values.astype("<f4").tobytes())
        for name, values in config.gguf_constants().items()
        if name not in config.unread_in_gguf
    }

    def checkpoint_of(tensors: Mapping[str, StoredTensor]) -> Checkpoint:
        named = {name: replace(t, name=name) for name, t in architecture.restore(tensors, config).items()}
        metadata = {"general.architecture": architecture.name, **keys}
        return Checkpoint(source.checkpoint.path, "gguf", architecture.name, metadata, implied | named)

    plain = {use.gguf: _as_stored(use, f32) for use in uses}
    for name, count in Counter(use.gguf for use in uses).items():
        if count > 1:
            raise Misfit(f"its architecture gives several tensors the name {name}")
    try:
        theirs = architecture.config.read(checkpoint_of(plain))
        ordered = {use.gguf: in_gguf_order(use, plain[use.gguf], theirs) for use in uses}
        checkpoint = checkpoint_of(ordered)
        graph = architecture.trace(checkpoint, theirs)
    except Unusable as error:
        raise Misfit(f"the file cannot state all of its config, and would be refused since {error.problem}") from None
    moved = [use.listed.reordering for use in uses if ordered[use.gguf] is not plain[use.gguf]]
    _check_same(source, theirs, graph, {use.stored.name for use in uses}, {how.setting for how in moved if how})
    return TracedModel(checkpoint, architecture, theirs, graph)


def _as_stored(use: TensorUse, f32: Format) -> StoredTensor:
    constant = use.constant
    if constant:
        return computed(replace(use.stored, format=f32), use.shape, lambda: constant.read().view(np.uint8))
    matrix = replace(use.stored, shape=use.shape)
    return encoded(matrix, f32) if use.listed.precision == "full" else matrix


def _check_same(
    source: TracedModel, theirs: Config, graph: Graph, stored: Collection[str], excused: Collection[str]
) -> None:
    """Raise if the graphs differ. The setting to blame is one whose value from GGUF makes that difference alone."""
    found = difference(source.graph, graph, stored, excused)
    if found is None:
        return
    for name, field in type(theirs).model_fields.items():
        value = getattr(theirs, name)
        if getattr(source.config, name) != value:
            with suppress(InferError, ValueError):
                changed = source.architecture.trace(source.checkpoint, source.config.model_copy(update={name: value}))
                if difference(source.graph, changed, stored, excused) == found:
                    key = getattr(field.validation_alias, "choices", [name])[0]
                    raise Misfit(f"the file cannot state its setting {key}, so {found}")
    raise Misfit(f"the file cannot state all of its config, so {found}")
