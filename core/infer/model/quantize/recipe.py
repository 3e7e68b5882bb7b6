"""Chooses the format of each matrix when a model is quantised, by the rules of a mix."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from infer.checkpoints import StoredTensor
from infer.checkpoints.imatrix import Floats, ImportanceMatrix
from infer.errors import UsageError, unknown
from infer.formats import Format, FormatMix, MatrixSite
from infer.model.quantize.encoding import LazyImportance, check_encode, encoded, heeds_importance
from infer.model.quantize.importance import importance_of, stacked_names
from infer.model.quantize.importance_estimate import ImportanceEstimate
from infer.model.quantize.roles import matrix_sites
from infer.plugins import Plugins
from infer.weights import TensorUse

log = logging.getLogger("infer")


@dataclass(frozen=True)
class Quantization:
    """How a model is to be quantised."""

    mix: FormatMix
    base: Format
    imatrix: ImportanceMatrix | None = None
    chosen: Mapping[str, Format] = field(default_factory=dict)
    """Formats that take the place of the mix's, by the name of a matrix in its file."""

    @staticmethod
    def named(plugins: Plugins, name: str, *, pure: bool = False) -> Quantization:
        """Look up a mix, or else a format, in any letter case. With `pure`, the mix's rules are left out."""
        mixes = {mix.name: mix.base for mix in plugins.mixes.all if mix.base}
        bases = {each: each for each in plugins.formats.names} | mixes
        encoders = {format.name for format in plugins.formats.all if format.encodes}
        choices = sorted(each for each, base in bases.items() if base in encoders)
        matches = [each for each in bases if each.upper() == name.upper()]
        if not matches:
            raise unknown("format to quantize to", name, choices)
        name = name if name in matches else matches[0]
        base = plugins.formats[bases[name]]
        if not base.encodes:
            subject = name if name == base.name else f"{name} is made of {base.name}, which"
            raise UsageError(f"{subject} can be read, but has no encode. Choose from: {', '.join(choices)}.")
        check_encode(base)
        mix = plugins.mixes[name if name in mixes else FormatMix.PLAIN]
        file_type = base.file_type if mix.file_type is None else mix.file_type
        rules = () if pure else mix.rules
        return Quantization(replace(mix, name=name, base=base.name, rules=rules, file_type=file_type), base)


class Recipe:
    """The format of each tensor of a file, and the importance of its columns."""

    def __init__(self, plugins: Plugins, forwards: Iterable[Sequence[TensorUse]], quantization: Quantization) -> None:
        """`forwards` has the tensors that the model takes, and those that a multi-token head in the same file does."""
        self._formats = plugins.formats
        self._quantization = quantization
        self._last_resorts = quantization.mix.last_resorts or plugins.mixes[FormatMix.PLAIN].last_resorts
        self._chosen: dict[str, Format] = {}
        self._uses: dict[str, TensorUse] = {}
        self._misfits: dict[str, Format] = {}
        """The format that each matrix would have had, if its rows were whole blocks of it."""
        for uses in forwards:
            for use, site in matrix_sites(uses, has_imatrix=quantization.imatrix is not None):
                self._choose(use, site)
        self._firsts = {name: first for first, use in self._uses.items() for name in stacked_names(use)}
        """A file may have a tensor for each expert, and the stack of them goes by the name of the first."""
        self._by_kind = {_kind(name): format for name, format in self._chosen.items()}
        for format in {format for name, format in self._chosen.items() if format is not self._uses[name].stored.format}:
            check_encode(format)

    def warn(self) -> None:
        """Say where the result differs from what was asked for."""
        if self._misfits:
            name, ideal = next(iter(self._misfits.items()))
            log.warning(
                "the blocks of %s, of %d weights, do not divide the rows of %d of the %d matrices, which get another "
                "format. One is %s, whose rows of %d are in %s.",
                *(ideal.name, ideal.weights, len(self._misfits), len(self._chosen)),
                *(name, self._uses[name].shape[-1], self._chosen[name].name),
            )
        base = self._quantization.base
        if self._quantization.imatrix and not heeds_importance(base):
            log.warning("the encode of %s has no use for an importance matrix.", base.name)

    def covers(self, name: str) -> bool:
        """Whether a file's tensor is one of the model's matrices, or differs from one only by its numbers."""
        return _kind(name) in self._by_kind

    def format_of(self, tensor: StoredTensor) -> Format:
        """Constants, and tensors of kinds that the model never takes, stay as they are."""
        name = self._firsts.get(tensor.name, tensor.name)
        if name in self._chosen:
            return self._chosen[name]
        if self.covers(name) and len(tensor.shape) > 1:  # Part of a draft layer.
            return self._fitting(self._by_kind[_kind(name)], tensor.shape[-1])
        return tensor.format

    def encoded(self, tensor: StoredTensor, threads: int, estimate: ImportanceEstimate) -> StoredTensor:
        """A view of a file's tensor in its new format. The estimate is for one that the importance matrix lacks."""
        measured = self._importance_of(tensor)
        importance = self._estimate_for(tensor, estimate) if measured is None else measured
        return encoded(tensor, self.format_of(tensor), threads, importance)

    def _estimate_for(self, tensor: StoredTensor, estimate: ImportanceEstimate) -> LazyImportance | None:
        name = self._firsts.get(tensor.name, tensor.name)
        whole = estimate.of(name, tensor.shape[-1]) if name in self._uses else None
        if whole is None or tensor.name not in self._firsts:
            return whole
        # The experts' gates share one row of the estimate, and their downs have one each.
        expert = stacked_names(self._uses[name]).index(tensor.name)
        return replace(whole, read=lambda: whole.read().take([expert], axis=0, mode="clip"))

    def _importance_of(self, tensor: StoredTensor) -> Floats | None:
        use = self._uses.get(self._firsts.get(tensor.name, tensor.name))
        importance = importance_of(use, self._quantization.imatrix) if use else None
        if use and importance is not None and tensor.name in self._firsts:
            return importance[[stacked_names(use).index(tensor.name)]]
        return importance

    def _choose(self, use: TensorUse, site: MatrixSite) -> None:
        name = use.stored.name
        ideal = self._quantization.chosen.get(name) or self._ideal(use, site)
        format = self._fitting(ideal, use.shape[-1])
        if format is not ideal and site.role != "head":
            self._misfits[name] = ideal
        # Several entries may be rows of one tensor.
        self._chosen[name] = _widest([self._chosen.get(name, format), format])
        self._uses.setdefault(name, use)

    def _ideal(self, use: TensorUse, site: MatrixSite) -> Format:
        source = use.stored.format
        base = self._quantization.base
        if source.quant_method and site.is_expert and not base.float_kind:
            rows_fit = use.shape[-1] % base.weights == 0
            if not rows_fit or source.bits_per_weight <= base.bits_per_weight:
                return source  # The model was published so, and any other format would be larger and lose more.
        if not source.float_kind and source.bits_per_weight <= base.bits_per_weight:
            return base  # It has no precision left to protect.
        if use.listed.precision == "full":
            return self._formats["F32"]
        rules = [rule for rule in self._quantization.mix.rules if rule.matches(site)]
        floor = [] if any(rule.narrows for rule in rules) else [base]
        return _widest([*floor, *(self._formats[rule.format] for rule in rules)])

    def _fitting(self, ideal: Format, columns: int) -> Format:
        fallback = self._quantization.mix.fallbacks.get(ideal.name)
        for format in (ideal, self._formats[fallback]) if fallback else (ideal,):
            if columns % format.weights == 0:
                return format
        fitting = [each for each in map(self._formats.__getitem__, self._last_resorts) if columns % each.weights == 0]
        return next((each for each in fitting if each.bits_per_weight >= ideal.bits_per_weight), fitting[-1])


def _widest(formats: Sequence[Format]) -> Format:
    return max(formats, key=lambda format: format.bits_per_weight)


def _kind(name: str) -> str:
    return re.sub(r"\d+", "#", name)
