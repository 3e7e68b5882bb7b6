"""What the matmul candidates ask about a site, and the three ops that each of them runs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from infer.gpu.layout import has_levels, has_whole_units
from infer.kernels import Candidate, Site
from infer.ops import Experts, GatedMatMul, MatMul, Op
from infer.tensor import Matrix


def matrices_of(site: Site[Any]) -> list[Matrix]:
    return [operand.spec for operand in site.inputs if isinstance(operand.spec, Matrix)]


def is_readable(site: Site[Any]) -> bool:
    return all(map(has_whole_units, matrices_of(site)))


def takes_int8(site: Site[Any]) -> list[bool]:
    """For each matrix, whether it may be multiplied by int8 activations."""
    return [site.settings.activations == "int8" and has_levels(matrix.layout) for matrix in matrices_of(site)]


def for_each_matmul_op(candidates: Iterable[Candidate]) -> list[Candidate]:
    def written_for(op: type[Op], candidate: Candidate) -> Candidate:
        options = frozenset({"first", "gating", "biases"} if op is Experts else ())
        variants = tuple(written_for(op, variant) for variant in candidate.variants)
        return replace(candidate, op=op, options=options, variants=variants)

    return [written_for(op, candidate) for candidate in candidates for op in (MatMul, GatedMatMul, Experts)]
