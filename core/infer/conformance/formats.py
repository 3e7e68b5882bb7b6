"""Holds a format's description to something other than itself. Kernels are then held to the description."""

from __future__ import annotations

import math

import numpy as np

from infer.compiler.trial import Mismatch
from infer.formats import Format

ROUND_TRIP = 0.8
"""The most error that `encode` may leave, as a share of the weights. One bit leaves 0.6, and a wrong order over 1."""


def check_format(format: Format) -> None:
    known = getattr(format, "known", None)
    if known is None or len(known.block) != format.nbytes:
        raise Mismatch(f"{format.name} needs a `known` answer, whose block has {format.nbytes} bytes")
    weights = format.decode(np.frombuffer(known.block, np.uint8)).astype(float)
    for what, terms, expected in (
        ("total", weights, known.total),
        ("moment", weights * np.arange(format.weights), known.moment),
    ):
        if not math.isclose(terms.sum(), expected, abs_tol=1e-6 * np.abs(terms).sum()):
            raise Mismatch(f"the known block of {format.name} has the {what} {terms.sum():.9g}, not {expected:.9g}")
    if format.encodes:
        _check_round_trip(format)


def _check_round_trip(format: Format) -> None:
    weights = np.random.default_rng(0).normal(0, 0.05, (64, format.weights)).astype(np.float32)
    weights[0] = 0
    data = format.encode(weights.copy())
    if data.dtype != np.uint8 or data.shape != (len(weights), format.nbytes):
        wanted = [len(weights), format.nbytes]
        raise Mismatch(f"the `encode` of {format.name} gives {data.dtype} {list(data.shape)}, not uint8 {wanted}")
    error = np.linalg.norm(format.decode(data) - weights.reshape(-1)) / np.linalg.norm(weights)
    if not error <= ROUND_TRIP:
        raise Mismatch(f"what {format.name} encodes comes back with an error of {error:.2g} of its size")
