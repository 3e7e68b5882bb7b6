"""Tiny models with random weights, made from an architecture's own config and table of tensor names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from infer.architecture import Architecture
from infer.backend import DeviceInfo
from infer.checkpoints import Checkpoint, StoredTensor
from infer.conformance.trial import Mismatch
from infer.engine.engine import Feed
from infer.formats import Format
from infer.loading import Traced, start_engine
from infer.ops import Floats
from infer.plugins import Plugins
from infer.settings import Settings
from infer.synthetic import random_weights

PROMPT, DECODED = 70, 3
# In standard deviations of the expected logits.
FLOAT32_MAX, NARROW_RMS = 1e-3, 0.05


def tiny_model(architecture: Architecture, floats: Format, matrices: Format) -> Traced:
    """Matrices are in the second format, where their rows are whole blocks of it."""
    checkpoint = Checkpoint(Path(f"tiny {architecture.name}"), "hf", architecture.model_types[0], architecture.tiny, {})
    config, rng, tensors = architecture.config.read(checkpoint), np.random.default_rng(0), {}
    for listed in architecture.tensors.values():
        shape = tuple(getattr(config, dimension) for dimension in listed.shape)
        for name in sorted({listed.hf.format(layer) for layer in range(config.layers)}):
            if len(shape) == 1:
                format, data = floats, (rng.normal(1 - listed.hf_offset, 0.2, shape)).astype(np.float32)
            else:
                format = floats if shape[1] % matrices.weights else matrices
                data = random_weights(format, shape, shape[1] ** -0.5, rng)  # type: ignore[assignment]
            tensors[name] = StoredTensor(name, shape, format, data.tobytes())
    checkpoint = replace(checkpoint, tensors=tensors)
    return Traced(checkpoint, architecture, config, architecture.trace(checkpoint, config, refuse_unused=False))


def logits_on(plugins: Plugins, traced: Traced, device: DeviceInfo, settings: Settings) -> Floats:
    """Those of a prompt, and then of a few tokens decoded one by one."""
    tokens: Sequence[int] = np.random.default_rng(1).integers(0, traced.config.vocab, PROMPT + DECODED).tolist()
    engine, rows = start_engine(plugins, traced, device, settings), []
    try:
        with engine.sequence() as table:
            while (start := table.length) < len(tokens):
                chunk = tokens[start : max(min(start + engine.room(start), PROMPT), start + 1)]
                with engine.step([Feed(table, chunk, len(chunk))]) as logits:
                    rows.append(logits.copy())
    finally:
        engine.close()
    return np.concatenate(rows)


def compare(actual: Floats, expected: Floats, *, exact: bool) -> str:
    errors = (actual - expected) / expected.std()
    measure, error, limit = (
        ("max", np.abs(errors).max(), FLOAT32_MAX) if exact else ("rms", np.sqrt(np.mean(errors**2)), NARROW_RMS)
    )
    if not error <= limit:
        raise Mismatch(f"the {measure} error of the logits is {error:.2g} standard deviations, over {limit}")
    return f"{measure} error {error:.1g}"
