"""The candidates for a matmul of a few tokens."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from infer.backend import DeviceInfo
from infer.gpu import experts
from infer.gpu.driver import Feature
from infer.gpu.matmul import MatmulProblem, TokenTiling
from infer.gpu.matmul_sites import is_readable, takes_int8
from infer.gpu.matvec import RESIDENT, TileConfig, matvec
from infer.gpu.variants import Variants, schedule_for, with_subgroups, with_variants, workgroup_variants
from infer.kernels import Candidate, Launch, Site
from infer.lang import Schedule
from infer.ops import Experts

SOFTWARE_WORKGROUPS = 16
"""The number of workgroups that fills a software driver, where each runs on one thread."""
SOFTWARE_TOKENS = 4
"""Tokens that share a read of the weights on a software driver, which takes long to compile more."""
_MOST_SHARED = 28 << 10
"""Bytes of quantised activations beyond which a launch of their own costs less than every workgroup's repeating it."""
_SHARED_FOR_SUMS = 4 << 10

_MATVEC_CHANGES = {
    "2 rows together": {"rows": 2},
    "8 rows together": {"rows": 8},
    "8 lanes to a row": {"lanes": 8},
    "16 lanes to a row, 2 rows together": {"lanes": 16, "rows": 2},
    "64 lanes to a row, 8 rows together": {"lanes": 64, "rows": 8},
    "2 tokens together": {"tokens": 2},
    "4 tokens together": {"tokens": 4},
    "8 tokens, 2 rows together": {"tokens": 8, "rows": 2},
    "about 64 workgroups": {"workgroups": 64},
    "about 256 workgroups": {"workgroups": 256},
    "about 256 workgroups, 2 rows together": {"workgroups": 256, "rows": 2},
    "about 4096 workgroups": {"workgroups": 4096},
    "codebooks in a buffer": {"codebooks": 0},
}


def matvec_candidates(device: DeviceInfo) -> Iterator[Candidate]:
    config = _config_for(device)
    plan = partial(_plan_matvec, schedule=schedule_for(device, subgroups=False), config=config)
    floats = Candidate("matvec", None, partial(plan, int8=False), 10, accepts=is_readable, slowness=4)
    int8 = Candidate("matvec, int8", None, partial(plan, int8=True), 12, frozenset({Feature.INT8_DOT}), slowness=4)
    int8 = replace(int8, accepts=lambda site: is_readable(site) and any(takes_int8(site)))
    configs: Variants = {name: {"config": replace(config, **change)} for name, change in _MATVEC_CHANGES.items()}
    for each in (floats, int8, with_subgroups(floats, device), with_subgroups(int8, device)):
        yield with_variants(each, workgroup_variants(each, device) | configs)


def _config_for(device: DeviceInfo) -> TileConfig:
    config = TileConfig(shared=min(device.limits.shared - _SHARED_FOR_SUMS, _MOST_SHARED))
    if device.kind == "software":
        return replace(config, workgroups=SOFTWARE_WORKGROUPS, tokens=SOFTWARE_TOKENS)
    return replace(config, workgroups=RESIDENT * device.cores or config.workgroups)


def _plan_matvec(site: Site[Any], schedule: Schedule, config: TileConfig, *, int8: bool) -> list[Launch]:
    multiply = partial(matvec, schedule=schedule, config=config, int8=int8)
    tokens = min(config.tokens, site.max_rows)
    if not isinstance(site.op, Experts):
        return multiply(MatmulProblem.of(site, tokens))
    tiling: TokenTiling = experts.ByChoice(site)
    sort = []
    if experts.is_worth_sorting(site):
        tiling = experts.ByExpert(site, min(tokens, 4), tokens)
        sort = [tiling.sort(replace(schedule, subgroup=0))]
    up, down = experts.projections(site, tiling)
    return [*sort, *multiply(up), *multiply(down, has_outliers=True)]
