"""The cells of the matrix. Each is the result of a run, never a declaration."""

from __future__ import annotations

import math
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from infer.architecture import Architecture
from infer.backend import Device, DeviceInfo, Unavailable
from infer.compiler.kernel_choice import KernelChoice, attempt, matching_candidates
from infer.compiler.trial import Mismatch, Trial
from infer.conformance.heads import head_results_on, tiny_head
from infer.conformance.models import compare, results_on, tiny_model
from infer.conformance.tile_bounds import tile_overrun
from infer.formats import Format
from infer.kernels import Operand, Site
from infer.lang import Kernel
from infer.model.loading import resolve_settings
from infer.ops import Floats
from infer.ops.cases import Cached, Case, Weights
from infer.placement.devices import choose_device, open_device
from infer.plugins import Plugins
from infer.settings import Settings
from infer.tensor import Matrix, Pages, Rows, Spec

PRESETS = ("exact", "default")
"""The strictest first: code that has passed under one is not run again under the next."""
ARCHITECTURE = "arch/"
HEAD = "mtp/"
ROUND_TRIP = 0.8
"""The most error that `encode` may leave, as a share of the weights. One bit leaves 0.6, and a wrong order over 1."""


@dataclass(frozen=True)
class Cell:
    """The outcome of running one subject, such as `matmul/Q4_K` or `arch/llama`, on one backend."""

    backend: str
    subject: str
    status: Literal["pass", "fail", "unsupported", "emulated"]
    detail: str


class Suite:
    """Runs the cells of the matrix. It finds its subjects through the hooks, so it covers any installed plugin."""

    def __init__(self, plugins: Plugins | None = None, settings: Mapping[str, object] | None = None) -> None:
        self._plugins = plugins or Plugins()
        self._settings = [resolve_settings(self._plugins, preset, settings or {}) for preset in PRESETS]
        self._cases: defaultdict[str, list[Case]] = defaultdict(list)
        for case in self._plugins.cases():
            self._cases[case.name].append(case)
        self._devices: dict[str, DeviceInfo] = {}

    @property
    def subjects(self) -> list[str]:
        architectures = self._plugins.architectures
        heads = {each.name for each in architectures.all if isinstance(each, Architecture) and each.multi_token_head}
        models = [ARCHITECTURE + name for name in architectures.names]
        return [*sorted(self._cases), *models, *(HEAD + name for name in sorted(heads))]

    def device(self, backend: str) -> DeviceInfo:
        if backend not in self._devices:
            settings = self._settings[0]
            self._devices[backend] = choose_device(self._plugins, backend, settings.device).restricted(settings)
        return self._devices[backend]

    def describe(self, backend: str) -> str:
        """The device that a backend's cells run on, or why there is none."""
        try:
            info = self.device(backend)
        except Unavailable as error:
            return str(error)
        label = {"software": "a software driver", "emulated": "emulated"}.get(info.kind)
        return ", ".join(filter(None, [info.name, info.driver, label]))

    def cell(self, backend: str, subject: str) -> Cell:
        try:
            info = self.device(backend)
        except Unavailable as error:
            return Cell(backend, subject, "unsupported", str(error))
        try:
            if subject.startswith((ARCHITECTURE, HEAD)):
                detail = self._architecture(info, subject.partition("/")[2], with_head=subject.startswith(HEAD))
            else:
                detail = self._kernels(info, self._cases[subject])
        except _Unsupported as error:
            return Cell(backend, subject, "unsupported", str(error))
        except Exception as error:  # Whatever a kernel or a driver does wrong is this cell's failure alone.
            kind = "" if isinstance(error, Mismatch) else f"{type(error).__name__}{_where(error)}: "
            return Cell(backend, subject, "fail", ": ".join([*getattr(error, "__notes__", []), f"{kind}{error}"]))
        return Cell(backend, subject, "emulated" if info.kind == "emulated" else "pass", detail)

    def _architecture(self, info: DeviceInfo, name: str, *, with_head: bool) -> str:
        architecture = self._plugins.architectures[name]
        if not architecture.tiny:
            raise _Unsupported("the architecture gives no tiny config to try it with")
        model = tiny_model(self._plugins, architecture)
        results: Callable[[DeviceInfo, Settings], Floats] = partial(results_on, self._plugins, model)
        if with_head:
            results = partial(head_results_on, self._plugins, model.text, tiny_head(self._plugins, model.text))
        # Unfused, so that fusion is checked as well.
        plain = resolve_settings(self._plugins, "exact", {"fuse": False})
        expected = results(self._plugins.backends["reference"].devices()[0], plain)
        return "; ".join(
            f"{preset}: {compare(results(info, settings), expected, exact=preset == 'exact')}"
            for preset, settings in zip(PRESETS, self._settings, strict=True)
        )

    def _kernels(self, info: DeviceInfo, cases: Sequence[Case]) -> str:
        """Run every candidate that accepts a case, not only the one that would be chosen."""
        for format in dict.fromkeys(x.format for case in cases for x in case.inputs if isinstance(x, Weights)):
            _check_format(format)
        candidates = self._plugins.kernels(info)
        lacking: dict[str, str] = {}
        with closing(open_device(self._plugins, info, self._settings[0])) as device:
            runs: dict[tuple[int, int, str], tuple[Trial, KernelChoice]] = {}
            for number, site in self._sites(device, cases):
                trial = Trial(site, cases[number].pages)
                outcomes = {each.name: attempt(site, each, info) for each in matching_candidates(site, candidates)}
                lacking |= {name: need for name, need in outcomes.items() if isinstance(need, str)}
                choices = [choice for choice in outcomes.values() if isinstance(choice, KernelChoice)]
                if not choices:
                    raise _Unsupported("; ".join(_needs(lacking)) or f"no kernel for {type(site.op).__name__}")
                for choice in choices:
                    runs.setdefault((number, site.max_rows, device.identify(choice.launches)), (trial, choice))

            device.prepare(
                [launch for _, choice in runs.values() for launch in choice.launches],
                [(stored, operand.spec) for trial, _ in runs.values() for operand, stored in trial.matrices.items()],
            )
            for trial, choice in runs.values():
                try:
                    _check_tiles(choice)
                    trial.check(trial.run(device, choice.launches), trial.definition, choice.candidate)
                except Exception as error:
                    error.add_note(f"{choice.candidate.name}, up to {trial.site.max_rows} rows")
                    raise
        ran = sorted({choice.candidate.name for _, choice in runs.values()})
        return "; ".join([*ran, *_needs({name: need for name, need in lacking.items() if name not in ran})])

    def _sites(self, device: Device, cases: Sequence[Case]) -> Iterator[tuple[int, Site[Any]]]:
        for settings in self._settings:
            for number, case in enumerate(cases):
                inputs = tuple(Operand(f"in{i}", _spec(given, device, settings)) for i, given in enumerate(case.inputs))
                widths = case.op.widths(*(x.rows if isinstance(x, Weights) else x.width for x in case.inputs))
                outputs = tuple(Operand(f"out{i}", Rows(width)) for i, width in enumerate(widths))
                yield from ((number, Site(case.op, inputs, outputs, rows, settings)) for rows in case.max_rows)


class _Unsupported(Exception):
    pass


def _needs(lacking: Mapping[str, str]) -> list[str]:
    return [f"not run: {name} (needs {need})" for name, need in sorted(lacking.items())]


def _spec(given: Weights | Cached | Spec, device: Device, settings: Settings) -> Spec:
    if isinstance(given, Weights):
        return Matrix(given.rows, given.columns, device.layout(given.format, multiplied=given.multiplied))
    if isinstance(given, Cached):
        return Pages.of(given.kv_dtype or settings.kv_dtype, given.width, given.head_dim)
    return given


def _where(error: Exception) -> str:
    """The last line outside the core on the way to an error, which is most often a plugin author's own."""
    places = [(frame.f_globals.get("__name__", ""), line) for frame, line in traceback.walk_tb(error.__traceback__)]
    outside = [f" in {module}, line {line}" for module, line in places if module.partition(".")[0] != "infer"]
    return outside[-1] if outside else ""


def _check_tiles(choice: KernelChoice) -> None:
    for launch in choice.launches:
        overrun = tile_overrun(launch.code) if isinstance(launch.code, Kernel) else None
        if overrun:
            raise Mismatch(overrun)


def _check_format(format: Format) -> None:
    """Hold a format's description to something other than itself. Kernels are then held to the description."""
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
