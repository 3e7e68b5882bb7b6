"""Finds the format for each matrix that gives the least KL divergence within a file size.

Rounding errors are small and independent, so the KL that they cause adds up over matrices, and grows with their
squares. So it is enough to measure one factor for each group of matrices, by quantising that group alone, and to
encode a few rows of each matrix in each format. The number of runs does not grow with the model.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from infer.checkpoints import StoredTensor
from infer.checkpoints.imatrix import ImportanceMatrix
from infer.checkpoints.views import as_matrix, by_rows, pieces
from infer.errors import UsageError, format_bytes
from infer.formats import CodebookFormat, Format, FormatMix, MatrixSite
from infer.model.quantize.encoding import decoded, encoded
from infer.model.quantize.importance import importance_of
from infer.model.quantize.recipe import Quantization
from infer.model.quantize.roles import matrix_sites
from infer.plugins import Plugins
from infer.tools.quantize.allocation import Option, allocate
from infer.tools.quantize.divergence import Reference, Windows, kept_reference
from infer.tools.quantize.plan import Planner
from infer.tools.quantize.runner import Runner, logits
from infer.tracing import trace_checkpoint
from infer.weights import TensorUse

MEASURED = "measured"
"""The name of the mix that the search makes."""

_SAMPLE_RUNS = 4
_SAMPLE_WEIGHTS = 2**12
"""A matrix's error in a format is estimated from so many runs of rows, of about so many weights each."""
_PROBE_WINDOWS = 2
_PROBE_TOKENS = 256
_LEAST_ERROR = 1e-6
"""A smaller one would move the logits too little to measure."""
_IMATRIX_KEY_BYTES = 512
"""The most that the keys which name the importance matrix add to a file."""
_SHARED_GROUPS = {"key": "query", "up": "gate"}
"""These pairs are multiplied together, so an equal relative error in either does equal harm."""


@dataclass(frozen=True)
class Candidate:
    """A way to quantise the whole model that fits, with its size and its measured KL."""

    quantization: Quantization
    nbytes: int
    kl: float


class SizeSearch:
    """Whatever can be refused without running the model is refused when this is made."""

    def __init__(self, planner: Planner, size: int) -> None:
        if planner.model.graph.has_pooling:
            raise UsageError(
                "--size goes by the KL of logits, and an embedding model or a cross-encoder has none. Give --format."
            )
        self._planner = planner
        self._size = size
        self._mixes = [Quantization.named(planner.plugins, mix.name) for mix in _usable_mixes(planner.plugins)]
        self._uses: dict[str, list[TensorUse]] = {}
        """Several entries may be rows of one tensor."""
        self._groups = defaultdict[tuple[str, bool, int], list[str]](list)
        for use, site in matrix_sites(planner.uses, has_imatrix=True):
            if use.listed.precision != "full":
                if use.stored.name not in self._uses:
                    self._groups[_group_of(site)].append(use.stored.name)
                self._uses.setdefault(use.stored.name, []).append(use)
        ladder = _formats_in_mixes(planner.plugins)
        self._formats = {
            name: [format for format in ladder if uses[0].shape[-1] % format.weights == 0]
            for name, uses in self._uses.items()
        }
        self._narrowest = min(self._mixes, key=self._bytes_of)
        self.smallest = replace(self._narrowest, chosen={name: each[0] for name, each in self._formats.items()})
        """Every matrix in its narrowest format."""
        least = planner.plan(self.smallest).size + _IMATRIX_KEY_BYTES
        if least > size:
            raise UsageError(
                f"the model does not fit in {format_bytes(size)}, even in its narrowest formats. "
                f"Give --size at least {least} bytes ({format_bytes(least)})."
            )

    @property
    def runs(self) -> int:
        """How often a model is loaded and run: the source, once for each group, and two candidates."""
        return len(self._groups) + 3

    def run(
        self, runner: Runner, imatrix: ImportanceMatrix, windows: Windows, advance: Callable[[int], None]
    ) -> list[Candidate]:
        """Measure the mix that was found, and the most promising named one that fits. The better comes first."""
        errors = {name: self._errors(name, imatrix) for name in self._uses}
        with self._reference(runner, windows) as reference:
            advance(1)
            options: dict[str, list[Option]] = {}
            for names in self._groups.values():
                factor = self._kl_per_error(runner, reference, imatrix, {name: errors[name] for name in names})
                for name in names:
                    options[name] = [
                        Option(format, self._nbytes(name, format), factor * error)
                        for format, error in errors[name].items()
                    ]
                advance(1)
            named = self._best_named(options, imatrix)
            found = self._fitted(options, replace(named or self._narrowest, imatrix=imatrix))
            candidates = []
            for quantization in (found, named):
                if quantization:
                    plan = self._planner.plan(quantization)
                    tensors = [tensor for shard in plan.shards for tensor in shard.tensors]
                    candidates.append(Candidate(quantization, plan.size, self._kl(runner, reference, tensors)))
                advance(1)
        return sorted(candidates, key=lambda candidate: (candidate.kl, candidate.nbytes))

    def _errors(self, name: str, imatrix: ImportanceMatrix) -> dict[Format, float]:
        """In each format, the expected square of the error in a matrix's products, as a share of their own."""
        use = self._uses[name][0]
        matrix = as_matrix(use.stored, use.shape[-1])
        rows, columns = matrix.shape
        length = min(max(_SAMPLE_WEIGHTS // columns, 2), rows)
        starts = np.linspace(0, rows - length, _SAMPLE_RUNS + 2)[1:-1].astype(int)
        data = b"".join(matrix.rows(start, start + length).data.tobytes() for start in starts.tolist())
        matrix.evict()
        sample = StoredTensor(name, (_SAMPLE_RUNS * length, columns), matrix.format, data)
        weights = decoded(sample.format, sample.data).reshape(sample.shape).astype(np.float64)
        importance = importance_of(use, imatrix)
        if importance is not None:
            importance = importance[np.add.outer(starts, range(length)).ravel() * len(importance) // rows]
        # A few columns may have massive activations, on one token of a text. They would hide all other tokens' errors.
        costs = 1.0 if importance is None else np.minimum(importance, np.quantile(importance, 0.99))
        total = float(np.sum(costs * weights**2)) or 1.0
        errors = {}
        for format in self._formats[name]:
            rounded = decoded(format, encoded(sample, format, importance=importance).data).reshape(sample.shape)
            errors[format] = float(np.sum(costs * (rounded - weights) ** 2)) / total
        return errors

    def _kl_per_error(
        self,
        runner: Runner,
        reference: Reference,
        imatrix: ImportanceMatrix,
        errors: Mapping[str, Mapping[Format, float]],
    ) -> float:
        """Quantise only these matrices, about as finely as the result will be, and see how far the logits move."""
        bits = 8 * self._size / sum(math.prod(use.shape) for uses in self._uses.values() for use in uses)
        chosen = {}
        for name, by_format in errors.items():
            quick = [format for format in by_format if not isinstance(format, CodebookFormat)]  # To encode.
            lossy = [format for format in quick if by_format[format] > _LEAST_ERROR]
            if lossy:
                narrow_enough = [format for format in lossy if format.bits_per_weight <= bits]
                chosen[name] = min(narrow_enough, key=by_format.__getitem__, default=lossy[0])
        if not chosen:
            return 1.0
        kept = {name: uses[0].stored.format for name, uses in self._uses.items()}
        recipe = self._planner.recipe(replace(self._narrowest, imatrix=imatrix, chosen=kept | chosen))
        threads = self._planner.threads
        estimate = self._planner.estimate
        tensors = [
            tensor if recipe.format_of(tensor) is tensor.format else recipe.encoded(tensor, threads, estimate)
            for tensor in self._planner.model.checkpoint.tensors.values()
        ]
        kl = self._kl(runner, reference, tensors, is_probe=True)
        return max(kl, 1e-12) / sum(errors[name][format] for name, format in chosen.items())

    def _best_named(self, options: Mapping[str, Sequence[Option]], imatrix: ImportanceMatrix) -> Quantization | None:
        def expected_kl(quantization: Quantization) -> float:
            recipe = self._planner.recipe(quantization)
            formats = {name: recipe.format_of(uses[0].stored) for name, uses in self._uses.items()}
            return sum(option.loss for name in options for option in options[name] if option.format is formats[name])

        mixes = [replace(mix, imatrix=imatrix) for mix in self._mixes]
        likely = sorted((mix for mix in mixes if self._bytes_of(mix) <= self._size), key=expected_kl)
        return next((mix for mix in likely if self._planner.plan(mix).size <= self._size), None)

    def _fitted(self, options: Mapping[str, Sequence[Option]], others: Quantization) -> Quantization:
        """`others` gives the formats of the tensors that have no options."""
        budget = self._size
        while True:
            chosen = allocate(options, budget)
            formats = {name: option.format for name, option in chosen.items()}
            mix = replace(others.mix, name=MEASURED, file_type=_commonest(chosen.values()).file_type)
            quantization = replace(others, mix=mix, chosen=formats)
            excess = self._planner.plan(quantization).size - self._size
            if excess <= 0 or budget <= 0:
                return quantization
            budget = min(budget, sum(option.nbytes for option in chosen.values())) - excess

    @contextmanager
    def _reference(self, runner: Runner, windows: Windows) -> Iterator[Reference]:
        with kept_reference(self._planner.out.parent) as reference:
            with runner.load(self._planner.model, windows) as engine:
                reference.record(windows, partial(logits, engine))
            yield reference

    def _kl(
        self, runner: Runner, reference: Reference, tensors: Sequence[StoredTensor], *, is_probe: bool = False
    ) -> float:
        model = self._planner.model
        if runner.settings.repack:
            tensors = list(map(_uncached, tensors))
        checkpoint = replace(model.checkpoint, tensors={tensor.name: tensor for tensor in tensors})
        windows = reference.windows
        if is_probe:
            windows = [ids[: _PROBE_TOKENS + 1] for ids in windows[:_PROBE_WINDOWS]]
        with runner.load(trace_checkpoint(runner.plugins, checkpoint, model.architecture), windows) as engine:
            return reference.compare(windows, partial(logits, engine)).kl or 0.0

    def _nbytes(self, name: str, format: Format) -> int:
        return sum(format.size_of(use.shape) for use in self._uses[name])

    def _bytes_of(self, quantization: Quantization) -> int:
        """The size of the weights alone, which is quicker to work out than a plan."""
        recipe = self._planner.recipe(quantization)
        tensors = self._planner.model.checkpoint.tensors.values()
        return sum(recipe.format_of(tensor).size_of(tensor.shape) for tensor in tensors)


def _group_of(site: MatrixSite) -> tuple[str, bool, int]:
    """A role, and whether the layer is in the first fifth, in the last, or between them."""
    fifth = math.ceil(site.layers / 5)
    depth = (site.layer >= fifth) + (site.layer >= site.layers - fifth)
    return _SHARED_GROUPS.get(site.role, site.role), site.is_expert, depth


def _commonest(options: Iterable[Option]) -> Format:
    """The format that most weights are in."""
    weights = Counter[Format]()
    for option in options:
        weights[option.format] += option.nbytes // option.format.nbytes * option.format.weights
    return weights.most_common(1)[0][0]


def _usable_mixes(plugins: Plugins) -> list[FormatMix]:
    writable = {format.name for format in plugins.formats.all if format.encodes and format.ggml_id is not None}
    return [mix for mix in plugins.mixes if {mix.base, *(rule.format for rule in mix.rules)} <= writable]


def _formats_in_mixes(plugins: Plugins) -> list[Format]:
    """The formats to choose from, from the narrowest. A format that no mix names may be one that only infer reads."""
    names = {*plugins.mixes[FormatMix.PLAIN].last_resorts}
    for mix in _usable_mixes(plugins):
        names |= {str(mix.base), *mix.fallbacks.values(), *(rule.format for rule in mix.rules)}
    return sorted(map(plugins.formats.__getitem__, sorted(names)), key=lambda format: format.bits_per_weight)


def _uncached(tensor: StoredTensor) -> StoredTensor:
    """A copy that the cache of repacked weights does not know, so that it does not fill up with variants."""

    def fill(first: int, stop: int, out: NDArray[np.uint8]) -> None:
        for piece in pieces(tensor, 2**22, first, stop):
            out[: piece.shape[0]] = piece.data.reshape(piece.shape[0], -1)
            out = out[piece.shape[0] :]

    return by_rows(tensor, tensor.format, fill) if len(tensor.shape) > 1 else tensor
