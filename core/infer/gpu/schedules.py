"""The schedules that `infer tune` tries beside the usual one. Each is some arguments of a candidate's plan.

They span what the makers' cards differ in: subgroups of 8 to 64 lanes, 64 to 255 registers to an invocation, and from
the 8 cores of a laptop's GPU to the 300 of a server's.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from infer.backend import DeviceInfo
from infer.gpu.matvec import TileConfig
from infer.kernels import Candidate

Schedules = dict[str, Mapping[str, Any]]

TILES: Schedules = {f"tiles of {tokens} tokens": {"tokens": tokens} for tokens in (32, 128)}
ATTENTION: Schedules = {
    **{f"about {busy} workgroups": {"busy": busy} for busy in (64, 1024)},
    **{f"{queries} queries together": {"queries": queries} for queries in (2, 4)},
}


def varied(candidate: Candidate, schedules: Schedules) -> Candidate:
    variants = (
        replace(candidate, name=f"{candidate.name}, {name}", plan=partial(candidate.plan, **arguments))
        for name, arguments in schedules.items()
    )
    return replace(candidate, variants=tuple(variants))


def workgroups(candidate: Candidate, device: DeviceInfo) -> Schedules:
    assert isinstance(candidate.plan, partial)
    usual = candidate.plan.keywords["schedule"]
    sizes = (size for size in (32, 64, 256) if device.subgroup <= size <= device.limits.workgroup)
    return {f"workgroups of {n}": {"schedule": replace(usual, workgroup=n)} for n in sizes if n != usual.workgroup}


def deals(usual: TileConfig) -> Schedules:
    changes = {
        "2 rows together": {"rows": 2},
        "8 rows together": {"rows": 8},
        "8 lanes to a row": {"lanes": 8},
        "16 lanes to a row, 2 rows together": {"lanes": 16, "rows": 2},
        "64 lanes to a row, 8 rows together": {"lanes": 64, "rows": 8},
        "2 tokens together": {"tokens": 2},
        "8 tokens, 2 rows together": {"tokens": 8, "rows": 2},
        "about 64 workgroups": {"workgroups": 64},
        "about 256 workgroups": {"workgroups": 256},
        "about 256 workgroups, 2 rows together": {"workgroups": 256, "rows": 2},
        "about 4096 workgroups": {"workgroups": 4096},
    }
    return {name: {"deal": replace(usual, **change)} for name, change in changes.items()}
