"""Tiny models with random weights, made from an architecture's own config and forward."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from infer.architecture import Architecture, Family, Name, PreparedImage, TiledImage
from infer.backend import DeviceInfo
from infer.checkpoints import Checkpoint, StoredTensor
from infer.compiler.trial import Mismatch
from infer.engine.batcher import Batcher
from infer.engine.engine import BatchEntry, Engine
from infer.engine.media import Media
from infer.engine.prefill_jobs import Embedding
from infer.graph.ir import ExternalInput, inputs_of
from infer.model.loading import fit_chunk, start_auxiliary, start_engine
from infer.model.vision.encoder import VisionEncoder
from infer.ops import Floats
from infer.plugins import Plugins
from infer.settings import Settings
from infer.synthetic import random_weights
from infer.tracing import TracedModel, has_bidirectional_images, members, trace_checkpoint

PROMPT = 70
DECODED = 3
_TOKENS_A_SIDE = 5
"""The size of the image, whose tokens each have two patches a side."""
TOLERANCES = {"max": 1e-3, "rms": 0.05}
"""The error allowed in float32 and with narrower types, in standard deviations of the expected logits."""


@dataclass(frozen=True)
class TinyModel:
    """A traced model with random weights, and its vision tower if it has one."""

    text: TracedModel
    tower: TracedModel | None


def tiny_model(plugins: Plugins, named: Architecture | Family) -> TinyModel:
    """Build a model from an architecture's `tiny` config. Matrices are in Q8_0 where their rows allow it."""
    path = Path(f"tiny {named.name}")
    choices = list(members(plugins, named))
    gguf_name = named.tiny.get("general.architecture")
    if gguf_name:
        checkpoint = Checkpoint(path, "gguf", gguf_name, named.tiny, {})
    else:
        checkpoint = Checkpoint(path, "hf", choices[0].model_types[0], named.tiny, {})
    architecture = next(each for each in choices if each.fits(checkpoint))
    rng = np.random.default_rng(0)
    vision = architecture.vision if "vision_config" in named.tiny else None
    text = with_random_weights(plugins, architecture, checkpoint, rng)
    if vision is None:
        return TinyModel(text, None)
    tower = with_random_weights(plugins, vision.tower_in(checkpoint), checkpoint, rng)
    return TinyModel(replace(text, image_rows=_TOKENS_A_SIDE**2 if has_bidirectional_images(text.graph) else 0), tower)


def with_random_weights(
    plugins: Plugins, architecture: Architecture, checkpoint: Checkpoint, seed: int | np.random.Generator
) -> TracedModel:
    """Traces a checkpoint that has only a config, with a random tensor for each that the forward takes."""
    q8 = plugins.formats["Q8_0"]
    rng = np.random.default_rng(seed)
    tensors: dict[str, StoredTensor] = {}

    def invent(name: str, listed: Name, shape: tuple[int, ...]) -> StoredTensor:
        format = plugins.formats["F32"] if listed.is_constant or shape[-1] % q8.weights else q8
        data: Floats
        if listed.is_constant:
            mean = listed.typical - (listed.hf_offset if checkpoint.convention == "hf" else 0)
            data = np.asarray(rng.normal(mean, 0.2, shape), "<f4")
        else:
            data = random_weights(format, shape, shape[-1] ** -0.5, rng)
        return tensors.setdefault(name, StoredTensor(name, shape, format, data.tobytes()))

    architecture.trace(checkpoint, architecture.config.read(checkpoint), invent=invent)
    as_they_are = replace(architecture, arrange=lambda tensors, config: tensors)
    return trace_checkpoint(plugins, replace(checkpoint, tensors=tensors), as_they_are)


def results_on(plugins: Plugins, model: TinyModel, device: DeviceInfo, settings: Settings) -> Floats:
    """The logits of a prompt, with an image if it takes one, and of a few tokens decoded one by one; or embeddings."""
    tokens: list[int] = np.random.default_rng(1).integers(0, model.text.config.vocab, PROMPT + DECODED).tolist()
    engine = start_engine(plugins, model.text, device, fit_chunk(settings, model.text))
    try:
        if model.text.graph.has_pooling:
            return _embed(engine, [tokens[:PROMPT], tokens[PROMPT:]])
        media = None
        vision = model.text.architecture.vision
        tower = model.tower
        if tower and vision:
            start = partial(start_auxiliary, plugins, engine, settings)
            encoder = VisionEncoder(vision, engine, lambda: tower, start, PROMPT)
            picture = _random_picture(tower)
            media = encoder.media([0] * 3 + [1] * len(picture.tokens), 1, [TiledImage(vision.markup, [picture])])
        return _logits(engine, tokens, media)
    finally:
        engine.close()


def compare(actual: Floats, expected: Floats, *, exact: bool) -> str:
    errors = (actual - expected) / expected.std()
    measure = "max" if exact else "rms"
    error = np.abs(errors).max() if exact else np.sqrt(np.mean(errors**2))
    limit = TOLERANCES[measure]
    if not error <= limit:
        raise Mismatch(f"the {measure} error of the logits is {error:.2g} standard deviations, over {limit}")
    return f"{measure} error {error:.1g}"


def _logits(engine: Engine, tokens: Sequence[int], media: Media | None) -> Floats:
    rows = []
    with engine.sequence() as table:
        while (start := table.length) < len(tokens):
            end = max(min(start + engine.token_budget(start), PROMPT), start + 1)
            chunk = tokens[start : media.step_end(start, end) if media else end]
            with engine.step([BatchEntry(table, chunk, len(chunk), media=media)]) as logits:
                rows.append(logits.copy())
    return np.concatenate(rows)


def _random_picture(tower: TracedModel) -> PreparedImage:
    """A picture that is made directly as the tower's inputs, so that conformance needs no image library."""
    rng = np.random.default_rng(2)
    inputs = inputs_of(tower.graph.nodes, ExternalInput)
    sides = 2 * _TOKENS_A_SIDE, _TOKENS_A_SIDE
    patches, tokens = (np.indices((1, side, side), np.int32).reshape(3, -1).T for side in sides)
    rows = {each.name: rng.random((len(patches), each.width), np.float32) for each in inputs}
    return PreparedImage(rows, patches, tokens)


def _embed(engine: Engine, texts: Sequence[Sequence[int]]) -> Floats:
    jobs = [Embedding(ids, can_chunk=not engine.takes_whole_sequences) for ids in texts]
    Batcher(engine, Settings.model_validate({})).finish(jobs)
    return np.array([job.result for job in jobs])
