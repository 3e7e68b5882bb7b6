"""Checks a native kernel against the portable one, the first time that it is used on a device and driver."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from infer.backend import Device
from infer.cache import cached_file, fingerprint, is_cached
from infer.compiler.choice import Choice, accepting, attempt
from infer.errors import InferError
from infer.kernels import Candidate, Site
from infer.tensor import Matrix, Rows

log = logging.getLogger("infer")

_ROWS = 67
"""Enough for a second tile."""


def faulty(choices: Mapping[Site[Any], Choice], device: Device, candidates: Sequence[Candidate]) -> list[Candidate]:
    """The chosen candidates that must be dropped. Each is warned of."""
    info = device.info
    native = {
        fingerprint(info.backend, info.name, info.driver, choice.candidate.name, device.identify(choice.launches)): site
        for site, choice in choices.items()
        if choice.candidate.native
    }
    if any(not is_cached("verdicts", key) for key in native):
        # The checks share most of their code with the model, and it all compiles faster together.
        new = [
            _Check(site, choices[site].candidate, device, candidates)
            for key, site in native.items()
            if not is_cached("verdicts", key)
        ]
        launches = [launch for check in new for choice in check.choices for launch in choice.launches]
        matrices = [(stored, operand.spec) for check in new for operand, stored in check.trial.matrices.items()]
        device.prepare([*launches, *(launch for choice in choices.values() for launch in choice.launches)], matrices)

    dropped: list[Candidate] = []
    for key, site in native.items():
        candidate = choices[site].candidate

        def judge(file: Path, site: Site[Any] = site, candidate: Candidate = candidate) -> None:
            file.write_text(_Check(site, candidate, device, candidates).fault(), encoding="utf-8")

        if candidate not in dropped and (fault := cached_file("verdicts", key, judge).read_text(encoding="utf-8")):
            log.warning("the kernel %r is wrong on %s, so a slower one is used: %s.", candidate.name, info.name, fault)
            dropped.append(candidate)
    return dropped


class _Check:
    """The site with few rows and few outputs, and the two ways to run it."""

    def __init__(self, site: Site[Any], candidate: Candidate, device: Device, candidates: Sequence[Candidate]) -> None:
        from infer.compiler.trial import Trial

        op, specs = site.op.shrunk([operand.spec for operand in site.inputs])
        inputs = tuple(replace(operand, spec=spec) for operand, spec in zip(site.inputs, specs, strict=True))
        widths = op.widths(*(o.spec.rows if isinstance(o.spec, Matrix) else o.spec.width for o in inputs))
        outputs = tuple(replace(o, spec=Rows(width)) for o, width in zip(site.outputs, widths, strict=True))
        small = replace(site, op=op, inputs=inputs, outputs=outputs, max_rows=min(site.max_rows, _ROWS))
        self.trial, self._device = Trial(small), device
        portable = (attempt(small, each, device.info) for each in accepting(small, candidates)[::-1] if not each.native)
        baseline = next((choice for choice in portable if isinstance(choice, Choice)), None)
        self.choices = [Choice(candidate, candidate.plan(small)), *([baseline] if baseline else [])]

    def fault(self) -> str:
        """Nothing, if they agree. A backend with no portable kernel is held to the definition."""
        from infer.compiler.trial import Mismatch

        native, *baseline = (choice.launches for choice in self.choices)
        try:
            expected = self.trial.run(self._device, baseline[0]) if baseline else self.trial.definition
        except Mismatch as error:
            raise InferError(f"{self._device.info.name} runs kernels wrongly: {error}. Try another backend.") from None
        try:
            self.trial.check(self.trial.run(self._device, native), expected)
        except Mismatch as error:
            return str(error)
        finally:
            self._device.pool.trim()
        return ""
