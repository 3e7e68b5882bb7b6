"""Checks a native kernel against the portable one, the first time that it is used on a device and driver."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from infer.backend import Device
from infer.cache import cached_file, fingerprint, is_cached
from infer.compiler.kernel_choice import KernelChoice, attempt, matching_candidates
from infer.errors import InferError
from infer.kernels import Candidate, Site
from infer.tensor import Matrix, Rows

log = logging.getLogger("infer")

_MAX_ROWS = 67
"""The rows of a check, which are enough for a second tile."""


def faulty_candidates(
    choices: Mapping[Site[Any], KernelChoice], device: Device, candidates: Sequence[Candidate]
) -> list[Candidate]:
    """The chosen candidates that give wrong results. Each gets a warning, and the verdicts are cached on disk."""
    info = device.info
    native = {
        fingerprint(info.backend, info.name, info.driver, choice.candidate.name, device.identify(choice.launches)): site
        for site, choice in choices.items()
        if choice.candidate.native
    }
    unchecked = [site for key, site in native.items() if not is_cached("verdicts", key)]
    if unchecked:
        _compile_together([_Check(site, choices[site], device, candidates) for site in unchecked], choices, device)

    def write_verdict(site: Site[Any], file: Path) -> None:
        file.write_text(_Check(site, choices[site], device, candidates).fault(), encoding="utf-8")

    dropped: list[Candidate] = []
    for key, site in native.items():
        candidate = choices[site].candidate
        if candidate in dropped:
            continue
        fault = cached_file("verdicts", key, partial(write_verdict, site)).read_text(encoding="utf-8")
        if fault:
            log.warning("the kernel %r is wrong on %s, so a slower one is used: %s.", candidate.name, info.name, fault)
            dropped.append(candidate)
    return dropped


def _compile_together(checks: Sequence[_Check], choices: Mapping[Site[Any], KernelChoice], device: Device) -> None:
    """The checks share most of their code with the model, and it all compiles faster at once."""
    launches = [launch for check in checks for launch in (*check.native, *(check.portable or ()))]
    matrices = [(stored, operand.spec) for check in checks for operand, stored in check.trial.matrices.items()]
    device.prepare([*launches, *(launch for choice in choices.values() for launch in choice.launches)], matrices)


class _Check:
    """A small version of a site, with the native and the portable launches to compare on it."""

    def __init__(self, site: Site[Any], choice: KernelChoice, device: Device, candidates: Sequence[Candidate]) -> None:
        from infer.compiler.trial import Trial

        op, specs = site.op.shrunk([operand.spec for operand in site.inputs])
        inputs = [replace(operand, spec=spec) for operand, spec in zip(site.inputs, specs, strict=True)]
        widths = op.widths(*(o.spec.rows if isinstance(o.spec, Matrix) else o.spec.width for o in inputs))
        outputs = [replace(o, spec=Rows(width)) for o, width in zip(site.outputs, widths, strict=True)]
        small = Site(op, inputs, outputs, min(site.max_rows, _MAX_ROWS), site.settings)
        self.trial = Trial(small)
        self._device = device
        portable = (each for each in reversed(matching_candidates(small, candidates)) if not each.native)
        attempts = (attempt(small, each, device.info) for each in portable)
        self.portable = next((each.launches for each in attempts if isinstance(each, KernelChoice)), None)
        self.native = choice.candidate.plan(small)

    def fault(self) -> str:
        """How the results differ, or "" if they agree. With no portable kernel, the NumPy definition is expected."""
        from infer.compiler.trial import Mismatch

        try:
            expected = self.trial.definition if self.portable is None else self.trial.run(self._device, self.portable)
        except Mismatch as error:
            raise InferError(f"{self._device.info.name} runs kernels wrongly: {error}. Try another backend.") from None
        try:
            self.trial.check(self.trial.run(self._device, self.native), expected)
        except Mismatch as error:
            return str(error)
        finally:
            self._device.pool.trim()
        return ""
