"""The setting `quantize`: each matrix is encoded as it is loaded, to the weights that `infer quantize` writes."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from infer.errors import InferError
from infer.graph.ir import Weight, inputs_of
from infer.host import core_count
from infer.plugins import Plugins
from infer.tracing import TracedModel


def converted(plugins: Plugins, traced: TracedModel, format: str, threads: int | None = None) -> TracedModel:
    """Return the model with its matrices in another format or mix. They are encoded later, when they are read."""
    from infer.model.quantize.conversion import as_gguf, in_gguf_order
    from infer.model.quantize.encoding import encoded
    from infer.model.quantize.importance_estimate import ImportanceEstimate
    from infer.model.quantize.recipe import Quantization, Recipe

    checkpoint = traced.checkpoint
    config = traced.config
    threads = threads or core_count()
    uses = traced.architecture.uses(checkpoint, config)
    recipe = Recipe(plugins, [uses], Quantization.named(plugins, format))
    recipe.warn()
    tensors = {use.name: use.stored for use in uses}
    if checkpoint.convention == "hf" and any(use.listed.reordering and use.listed.reordering.axis for use in uses):
        # A file's order of columns decides which weights share a block. If there can be no file, any order will do.
        with suppress(InferError):
            config = as_gguf(plugins, traced).config
            tensors = {use.name: in_gguf_order(use, use.stored, config) for use in uses}
    architecture = replace(traced.architecture, arrange=lambda *_: tensors)
    wrappings = {w.stored.name: w.wrapping for w in inputs_of(traced.graph.nodes, Weight) if w.wrapping}
    estimate = ImportanceEstimate([architecture.trace(checkpoint, config, wrappings)], uses)

    matrices = {use.name: replace(tensors[use.name], shape=use.shape) for use in uses if not use.constant}
    for name, matrix in matrices.items():
        chosen = recipe.format_of(matrix)
        if chosen is not matrix.format:
            importance = estimate.of(matrix.name, matrix.shape[-1])
            tensors[name] = matrices[name] = encoded(matrix, chosen, threads, importance)

    others = {name: tensor for name, tensor in checkpoint.tensors.items() if not recipe.covers(tensor.name)}
    return replace(
        traced,
        checkpoint=replace(checkpoint, tensors=others | matrices),
        architecture=architecture,
        config=config,
        graph=architecture.trace(checkpoint, config, wrappings),
    )
