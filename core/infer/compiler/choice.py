"""Picks the kernel for a site: the candidate of highest rank that the device can run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from infer.backend import DeviceInfo, Limits
from infer.errors import InferError
from infer.kernels import Candidate, Launch, Site
from infer.lang import Kernel


@dataclass(frozen=True)
class Choice:
    candidate: Candidate
    launches: Sequence[Launch]
    instead_of: Candidate | None = None
    """The usual candidate, if tuning has chosen another."""


def accepting(site: Site[Any], candidates: Iterable[Candidate]) -> list[Candidate]:
    """The best first."""
    willing = (each for each in candidates if each.is_written_for(site) and each.accepts(site))
    return sorted(willing, key=lambda candidate: (-candidate.rank, candidate.name))


def attempt(site: Site[Any], candidate: Candidate, device: DeviceInfo) -> Choice | str:
    """The candidate's launches, or what it needs that the device lacks."""
    if lacking := candidate.needs - device.features:
        return " and ".join(sorted(lacking))
    launches = candidate.plan(site)
    excesses = (excess(launch.code, device.limits) for launch in launches if isinstance(launch.code, Kernel))
    return next(filter(None, excesses), None) or Choice(candidate, launches)


def choose(site: Site[Any], candidates: Iterable[Candidate], device: DeviceInfo) -> Choice:
    op, problem = type(site.op).__name__, "it has no kernel for it"
    for candidate in accepting(site, candidates):
        if isinstance(outcome := attempt(site, candidate, device), Choice):
            return outcome
        problem = f"its kernel {candidate.name!r} needs {outcome}, which {device.name} lacks"
        if site.settings.missing_feature == "fail":
            advice = "Set missing_feature to remap, to use a slower one."
            raise InferError(f"the {device.backend} backend will not run {op}: {problem}. {advice}")
    raise InferError(f"the {device.backend} backend cannot run {op}: {problem}. Try --backend cpu.")


def excess(kernel: Kernel, limits: Limits) -> str | None:
    """What it needs more of than the limits allow."""
    demands = [
        (kernel.workgroup, limits.workgroup, "invocations in a workgroup"),
        (kernel.shared_bytes, limits.shared, "bytes of workgroup memory"),
        (len(kernel.parameters), limits.bindings, "bindings"),
    ]
    return next((f"{needed} {what}" for needed, limit, what in demands if needed > limit), None)
