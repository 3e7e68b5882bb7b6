"""The candidates for attention."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from infer.backend import DeviceInfo
from infer.gpu.attention.plan import AttentionPlanner, fits
from infer.gpu.variants import Variants, schedule_for, with_subgroups, with_variants
from infer.kernels import Candidate, Launch, Site
from infer.lang import Schedule
from infer.ops import Attend

_OPTIONS = frozenset({"rotary", "cap", "causal", "v_norm"})
_SPLIT_VARIANTS: Variants = {
    "half the workgroups": {"oversubscription": 0.5},
    "twice the workgroups": {"oversubscription": 2.0},
}
_FLASH_VARIANTS: Variants = {f"{count} queries together": {"decode_queries": count} for count in (2, 4)}
_FLASH_VARIANTS |= {f"tiles of {count} queries": {"queries": count} for count in (16, 64)}


def attention_candidates(device: DeviceInfo) -> list[Candidate]:
    return [with_variants(each, _SPLIT_VARIANTS | _FLASH_VARIANTS) for each in _flash_candidates(device)]


def _flash_candidates(device: DeviceInfo) -> Iterator[Candidate]:
    schedule = schedule_for(device, subgroups=False)
    plan = partial(_plan_flash, device=device, schedule=schedule, queries=8 if device.kind == "software" else 32)
    accepts = partial(fits, schedule=schedule)
    # Appending to the cache while preparing the queries takes more bindings than the smallest devices have.
    for name, rank, fuse in (("flash", 12, True), ("flash, separate store", 10, False)):
        flash = Candidate(name, Attend, partial(plan, fuse=fuse), rank, accepts=accepts, options=_OPTIONS)
        yield flash
        yield with_subgroups(flash, device)


def _plan_flash(
    site: Site[Attend], device: DeviceInfo, schedule: Schedule, queries: int, **tuning: Any
) -> list[Launch]:
    planner = AttentionPlanner(site, device, schedule, **tuning)
    return planner.launches(planner.decode_kernel(), planner.tiled_kernel(queries))
