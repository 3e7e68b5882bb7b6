"""Bonsai: Qwen with one-bit or ternary weights, which from the second generation lie in a rotated basis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from infer import hookimpl

if TYPE_CHECKING:
    from infer.architecture import Family, WeightTransform
    from infer.conformance import Case


@hookimpl
def infer_architectures() -> list[Family]:
    from infer_bonsai.family import BONSAI

    return [BONSAI]


@hookimpl
def infer_weight_transforms() -> list[WeightTransform]:
    from infer_bonsai.rotation import Rotation

    return [Rotation()]


@hookimpl
def infer_ops() -> Sequence[Case]:
    from infer_bonsai.hadamard import CASES

    return CASES
