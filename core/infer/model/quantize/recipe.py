"""Chooses the format of each matrix when a model is quantised."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable

from infer.checkpoints import StoredTensor
from infer.formats import Format
from infer.plugins import Plugins
from infer.weights import TensorUse

log = logging.getLogger("infer")

_SUBSTITUTES = ("Q4_0", "Q5_0", "Q8_0", "F16", "F32")
"""The formats for rows that the wanted format's blocks do not divide, from the narrowest."""
_HIGH_PRECISION = "Q6_K"
_FULL_PRECISION = "F32"


class Recipe:
    """The format of each matrix: the wanted one, or a wider one if the matrix is sensitive or its rows do not fit."""

    def __init__(self, plugins: Plugins, uses: Iterable[TensorUse], wanted: Format, *, pure: bool = False) -> None:
        """With `pure`, the matrices that ask for high precision are treated as the others."""
        self._formats = plugins.formats
        self._wanted = wanted
        self._pure = pure
        self._chosen: dict[str, Format] = {}
        misfits = {}
        for use in (use for use in uses if not use.listed.is_constant):
            ideal = self._ideal(use)
            format = self._fitting(ideal, use.shape[-1])
            if ideal is wanted and format is not wanted:
                misfits[use.stored.name] = f"{use.stored.name}, whose rows of {use.shape[-1]} are in {format.name}"
            # Several entries may be rows of one tensor.
            earlier = self._chosen.get(use.stored.name, format)
            self._chosen[use.stored.name] = max(earlier, format, key=lambda each: each.bits_per_weight)
        self._by_kind = {_kind(name): format for name, format in self._chosen.items()}
        if misfits:
            log.warning(
                "the blocks of %s, of %d weights, do not divide the rows of %d of the %d matrices, which get a wider "
                "format. One is %s.",
                *(wanted.name, wanted.weights, len(misfits), len(self._chosen), next(iter(misfits.values()))),
            )

    def covers(self, name: str) -> bool:
        """Whether a file's tensor is one of the model's matrices, or differs from one only by its numbers."""
        return _kind(name) in self._by_kind

    def format_of(self, tensor: StoredTensor) -> Format:
        """Constants, and tensors of kinds that the model never takes, stay as they are."""
        if tensor.name in self._chosen:
            return self._chosen[tensor.name]
        if self.covers(tensor.name) and len(tensor.shape) > 1:  # A later expert, or part of a draft layer.
            return self._fitting(self._by_kind[_kind(tensor.name)], tensor.shape[-1])
        return tensor.format

    def _ideal(self, use: TensorUse) -> Format:
        source = use.stored.format
        wanted = self._wanted
        if not source.float_kind and source.bits_per_weight <= wanted.bits_per_weight:
            return wanted  # It has no precision left to protect.
        if use.listed.precision == "full":
            return self._formats[_FULL_PRECISION]
        if use.listed.precision == "high" and not self._pure:
            return max(wanted, self._formats[_HIGH_PRECISION], key=lambda each: each.bits_per_weight)
        return wanted

    def _fitting(self, ideal: Format, columns: int) -> Format:
        if columns % ideal.weights == 0:
            return ideal
        fitting = [each for each in map(self._formats.__getitem__, _SUBSTITUTES) if columns % each.weights == 0]
        return next((each for each in fitting if each.bits_per_weight >= ideal.bits_per_weight), fitting[-1])


def _kind(name: str) -> str:
    return re.sub(r"\d+", "#", name)
