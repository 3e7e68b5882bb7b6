"""Finds the kernels that a driver cannot compile or runs wrongly, the first time that they are used on it.

A native kernel is compared with the portable one, or with NumPy, on any device. On a real GPU, so is every kernel that
needs a feature. The kernel itself is run, since a driver may get a feature right in a probe and wrong after divergent
code.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from infer.backend import Device, DeviceInfo, DeviceLost
from infer.buffers import OutOfMemory
from infer.cache import cached_file, fingerprint, is_cached
from infer.compiler.kernel_choice import KernelChoice, attempt, matching_candidates
from infer.errors import InferError
from infer.kernels import Candidate, Launch, Site
from infer.tensor import Matrix, Rows

if TYPE_CHECKING:
    from infer.compiler.trial import Trial

log = logging.getLogger("infer")

Choices = Mapping[Site[Any], KernelChoice]

_MAX_ROWS = 67
"""The rows of a check, which are enough for a second tile."""
_MAX_ROWS_ON_A_GPU = 131
"""A GPU's tiles have up to 128 rows."""


def needs_vetting(candidate: Candidate, device: DeviceInfo) -> bool:
    return candidate.native or (device.kind == "gpu" and bool(candidate.needs))


def verdict_key(device: DeviceInfo, *about: str) -> str:
    return fingerprint(device.backend, device.name, device.driver, *about)


def cached_verdict(key: str, judge: Callable[[], str]) -> str:
    """What is wrong with a kernel, or "". It is judged only once, and then read from the disk."""
    entry = cached_file("verdicts", key, lambda file: file.write_text(judge(), encoding="utf-8"), "Checking kernels")
    return entry.read_text(encoding="utf-8")


def compile_error(device: Device, launches: Iterable[Launch]) -> InferError | None:
    """Why the launches do not compile, if they do not. The cause may pass, so it is never cached."""
    try:
        device.prepare(list(launches), [])
    except (DeviceLost, OutOfMemory):
        raise
    except InferError as error:
        return error
    return None


def uncompilable_candidates(choices: Choices, device: Device, candidates: Sequence[Candidate]) -> list[Candidate]:
    """The chosen candidates that do not compile, each with a warning. If nothing can replace one, it is an error."""
    dropped: list[Candidate] = []
    for site, choice in choices.items():
        error = None if choice.candidate in dropped else compile_error(device, choice.launches)
        if error:
            portable = _portable_launches(site, candidates, device.info)
            if portable is None or compile_error(device, portable):
                raise error
            name = choice.candidate.name
            log.warning(
                "the kernel %r does not compile on %s, so a slower one is used: %s", name, device.info.name, error
            )
            dropped.append(choice.candidate)
    return dropped


def faulty_candidates(choices: Choices, device: Device, candidates: Sequence[Candidate]) -> list[Candidate]:
    """The chosen candidates that give wrong results. Each gets a warning, and the verdicts are cached on disk."""
    info = device.info
    suspects = {
        verdict_key(info, choice.candidate.name, device.identify(choice.launches)): site
        for site, choice in choices.items()
        if needs_vetting(choice.candidate, info) and site.outputs
    }
    checks: dict[tuple[Site[Any], str], _Check] = {}

    def check_of(site: Site[Any]) -> _Check:
        """Sites that differ only in what is shrunk share a check."""
        small = _shrunk(site, info)
        candidate = choices[site].candidate
        if (small, candidate.name) not in checks:
            checks[small, candidate.name] = _Check(small, candidate, device, candidates)
        return checks[small, candidate.name]

    unchecked = [check_of(site) for key, site in suspects.items() if not is_cached("verdicts", key)]
    if unchecked and not info.is_remote:
        _compile_together(unchecked, choices, device)
    elif unchecked and compile_error(device, (launch for check in unchecked for launch in check.launches)):
        dropped = uncompilable_candidates({check.site: check.suspect for check in unchecked}, device, candidates)
        if dropped:
            return dropped

    dropped = []
    for key, site in suspects.items():
        candidate = choices[site].candidate
        if candidate in dropped:
            continue
        fault = cached_verdict(key, lambda site=site: check_of(site).fault)  # type: ignore[misc]
        if fault:
            where = f"in {type(site.op).__name__}, {fault}"
            log.warning("the kernel %r is wrong on %s, so a slower one is used: %s.", candidate.name, info.name, where)
            dropped.append(candidate)
    return dropped


def disagreement(
    trial: Trial,
    device: Device,
    suspect: Sequence[Launch],
    trusted: Sequence[Launch] | None,
    candidate: Candidate | None = None,
) -> str:
    """How the results differ, or "" if they agree. With no trusted launches, the NumPy definition is expected."""
    from infer.compiler.trial import Mismatch

    try:
        with trial.stored(device) as weights:
            try:
                expected = trial.definition if trusted is None else trial.run(device, trusted, weights)
            except Mismatch as error:
                raise InferError(f"{device.info.name} runs kernels wrongly: {error}. Try another backend.") from None
            actual = trial.run(device, suspect, weights)
        # Random inputs may lie outside the domain of a plugin's op.
        for outputs in zip(actual, expected, strict=True):
            for got, wanted in zip(*outputs, strict=True):
                undefined = ~np.isfinite(wanted)
                got[undefined] = 0
                wanted[undefined] = 0
        trial.check(actual, expected, candidate)
    except Mismatch as error:
        return str(error)
    finally:
        device.pool.trim()
    return ""


def _compile_together(checks: Sequence[_Check], choices: Choices, device: Device) -> None:
    """On the CPU the checks share most of their code with the model, and it all compiles faster at once."""
    launches = [launch for check in checks for launch in check.launches]
    matrices = [(stored, operand.spec) for check in checks for operand, stored in check.trial.matrices.items()]
    device.prepare([*launches, *(launch for choice in choices.values() for launch in choice.launches)], matrices)


def _shrunk(site: Site[Any], device: DeviceInfo) -> Site[Any]:
    op, specs = site.op.shrunk([operand.spec for operand in site.inputs])
    inputs = [replace(operand, spec=spec) for operand, spec in zip(site.inputs, specs, strict=True)]
    widths = op.widths(*(o.spec.rows if isinstance(o.spec, Matrix) else o.spec.width for o in inputs))
    outputs = [replace(o, spec=Rows(width)) for o, width in zip(site.outputs, widths, strict=True)]
    max_rows = _MAX_ROWS_ON_A_GPU if device.kind == "gpu" else _MAX_ROWS
    return Site(op, inputs, outputs, min(site.max_rows, max_rows), site.settings)


def _portable_launches(site: Site[Any], candidates: Sequence[Candidate], device: DeviceInfo) -> Sequence[Launch] | None:
    """The launches of the humblest candidate, which rests on nothing that a driver is likely to get wrong."""
    trusted = (each for each in reversed(matching_candidates(site, candidates)) if not needs_vetting(each, device))
    attempts = (attempt(site, each, device) for each in trusted)
    return next((each.launches for each in attempts if isinstance(each, KernelChoice)), None)


class _Check:
    """A small site, with the suspect and the portable launches to compare on it."""

    def __init__(self, site: Site[Any], candidate: Candidate, device: Device, candidates: Sequence[Candidate]) -> None:
        self.site = site
        self.suspect = KernelChoice(candidate, candidate.plan(site))
        self._device = device
        # On the host, NumPy multiplies several times as fast as a portable kernel, and needs no compiling.
        by_definition = not device.info.is_remote and any(isinstance(each.spec, Matrix) for each in site.inputs)
        self._portable = None if by_definition else _portable_launches(site, candidates, device.info)
        # Most ops trace to the same code with subgroups as without.
        self._is_portable = device.identify(self.suspect.launches) == device.identify(self._portable or ())

    @property
    def launches(self) -> list[Launch]:
        return [] if self._is_portable else [*self.suspect.launches, *(self._portable or ())]

    @cached_property
    def trial(self) -> Trial:
        from infer.compiler.trial import Trial

        return Trial(self.site)

    @cached_property
    def fault(self) -> str:
        if self._is_portable:
            return ""
        fault = disagreement(self.trial, self._device, self.suspect.launches, self._portable, self.suspect.candidate)
        del self.trial  # Its inputs are large, and a model has dozens of checks.
        return fault
