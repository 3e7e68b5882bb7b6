"""Picks the kernel for a site: the candidate of highest rank that the device can run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from infer.backend import DeviceInfo, Limits
from infer.errors import InferError
from infer.kernels import Candidate, Launch, Operand, Site
from infer.lang import Kernel
from infer.tensor import Rows, Scratch

Planner = Callable[[Candidate, Site[Any]], Sequence[Launch]]
"""Gives what `candidate.plan(site)` would."""


@dataclass(frozen=True)
class KernelChoice:
    """The candidate that runs a site, and the launches that it has planned for it."""

    candidate: Candidate
    launches: Sequence[Launch]
    instead_of: Candidate | None = None
    """The default candidate, if tuning has chosen another."""

    @cached_property
    def transients(self) -> list[Operand[Any]]:
        """The activations and the scratch that the launches touch, whose buffers are free again afterwards."""
        operands = (each for launch in self.launches for each in launch.arguments if isinstance(each, Operand))
        return list(dict.fromkeys(each for each in operands if isinstance(each.spec, Rows | Scratch)))


def matching_candidates(site: Site[Any], candidates: Iterable[Candidate]) -> list[Candidate]:
    """The candidates that accept a site, with the best first."""
    matching = (each for each in candidates if each.is_written_for(site) and each.accepts(site))
    return sorted(matching, key=lambda candidate: (-candidate.rank, candidate.name))


def attempt(
    site: Site[Any], candidate: Candidate, device: DeviceInfo, plan: Planner | None = None
) -> KernelChoice | str:
    """Plan the candidate's launches, or say what it needs that the device lacks."""
    if not candidate.needs <= device.features:
        return " and ".join(sorted(candidate.needs - device.features))
    launches = plan(candidate, site) if plan else candidate.plan(site)
    exceeded = (exceeded_limit(launch.code, device.limits) for launch in launches if isinstance(launch.code, Kernel))
    return next(filter(None, exceeded), None) or KernelChoice(candidate, launches)


def choose(
    site: Site[Any], candidates: Iterable[Candidate], device: DeviceInfo, plan: Planner | None = None
) -> KernelChoice:
    op = type(site.op).__name__
    problem = "it has no kernel for it"
    for candidate in matching_candidates(site, candidates):
        outcome = attempt(site, candidate, device, plan)
        if isinstance(outcome, KernelChoice):
            return outcome
        problem = f"its kernel {candidate.name!r} needs {outcome}, which {device.name} lacks"
        if site.settings.missing_feature == "fail":
            advice = "Set missing_feature to remap, to use a slower one."
            raise InferError(f"the {device.backend} backend will not run {op}: {problem}. {advice}")
    raise InferError(f"the {device.backend} backend cannot run {op}: {problem}. Try --backend cpu.")


def exceeded_limit(kernel: Kernel, limits: Limits) -> str | None:
    """What the kernel needs more of than the device allows, if anything."""
    demands = [
        (kernel.workgroup, limits.workgroup, "invocations in a workgroup"),
        (kernel.shared_bytes, limits.shared, "bytes of workgroup memory"),
        (len(kernel.parameters), limits.bindings, "bindings"),
    ]
    return next((f"{needed} {what}" for needed, limit, what in demands if needed > limit), None)
