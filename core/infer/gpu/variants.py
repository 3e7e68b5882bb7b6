"""The schedule that kernels are traced with, and the variants of a candidate that `infer tune` tries.

Variants span what the makers' cards differ in: subgroups of 8 to 64 lanes, 64 to 255 registers to an invocation, and
from the 8 cores of a laptop's GPU to the 300 of a server's.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from infer.backend import DeviceInfo
from infer.gpu.driver import Feature
from infer.kernels import Candidate
from infer.lang import Schedule

WORKGROUP = 128

Variants = dict[str, Mapping[str, Any]]
"""Arguments for a candidate's plan, by the variant's name. Tuning results are stored under these names."""


def schedule_for(device: DeviceInfo, *, subgroups: bool = True) -> Schedule:
    """The schedule that the shared kernels are traced with on a device, unless tuning has found a better one."""
    workgroup = min(WORKGROUP, 1 << device.limits.workgroup.bit_length() - 1)
    subgroup = device.subgroup if subgroups and device.subgroup <= workgroup else 0
    return Schedule(
        workgroup,
        subgroup,
        words_only=True,
        tile=device.tile,
        permutes=Feature.PERMUTE in device.features,
        prefetches=Feature.PREFETCH in device.features,
    )


def with_variants(candidate: Candidate, variants: Variants) -> Candidate:
    return replace(candidate, variants=tuple(_variant(candidate, *each) for each in variants.items()))


def with_subgroups(candidate: Candidate, device: DeviceInfo) -> Candidate:
    variant = _variant(candidate, "subgroups", {"schedule": schedule_for(device)})
    return replace(variant, rank=candidate.rank + 1, needs=candidate.needs | {Feature.SUBGROUPS})


def workgroup_variants(candidate: Candidate, device: DeviceInfo) -> Variants:
    assert isinstance(candidate.plan, partial)
    usual = candidate.plan.keywords["schedule"]
    sizes = (size for size in (32, 64, 256) if device.subgroup <= size <= device.limits.workgroup)
    return {f"workgroups of {n}": {"schedule": replace(usual, workgroup=n)} for n in sizes if n != usual.workgroup}


def _variant(candidate: Candidate, name: str, arguments: Mapping[str, Any]) -> Candidate:
    return replace(candidate, name=f"{candidate.name}, {name}", plan=partial(candidate.plan, **arguments))
