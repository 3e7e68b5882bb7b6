"""The candidates for a matmul of many tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from infer.backend import DeviceInfo
from infer.gpu import experts
from infer.gpu.driver import Feature
from infer.gpu.matmul import MatmulProblem
from infer.gpu.matmul_sites import for_each_matmul_op, is_readable, matrices_of, takes_int8
from infer.gpu.matrix_units import on_matrix_units
from infer.gpu.tiled import TILE, tiled_float, tiled_int8
from infer.gpu.variants import Variants, schedule_for, with_variants
from infer.kernels import Candidate, Launch, Site
from infer.lang import Schedule
from infer.ops import Experts

TiledKernel = Callable[[MatmulProblem, Schedule], list[Launch]]
_TILE_VARIANTS: Variants = {f"tiles of {tokens} tokens": {"tokens": tokens} for tokens in (32, 128)}


def tiled_candidates(device: DeviceInfo) -> list[Candidate]:
    return [with_variants(each, _TILE_VARIANTS) for each in _plain_candidates(device)]


def int8_matrix_candidates(device: DeviceInfo, kernel: TiledKernel, feature: str) -> list[Candidate]:
    """Candidates for a backend's own prefill kernel on int8 matrix units, which only devices with `feature` have."""
    halves = partial(on_matrix_units, kind="f16")
    plan = partial(_plan_tiled, schedule=schedule_for(device), kernel=kernel, down_kernel=halves, min_tokens=32)
    needs = frozenset({feature, Feature.MATRIX, Feature.SUBGROUPS})
    candidate = Candidate("matrix units, int8", None, plan, 40, needs, _takes_int8_tiles, native=True)
    return for_each_matmul_op([with_variants(candidate, _TILE_VARIANTS)])


def _plain_candidates(device: DeviceInfo) -> Iterator[Candidate]:
    plan = partial(_plan_tiled, schedule=schedule_for(device, subgroups=False), down_kernel=tiled_float)
    yield Candidate("tiled", None, partial(plan, kernel=tiled_float), 20, accepts=_takes_tiles)
    needs: frozenset[str] = frozenset({Feature.INT8_DOT})
    yield Candidate("tiled, int8", None, partial(plan, kernel=tiled_int8), 21, needs, _takes_int8_tiles)

    schedule = schedule_for(device)
    subgroups_fit = schedule.subgroup == device.subgroup

    def takes_f16(site: Site[Any]) -> bool:
        return subgroups_fit and _takes_tiles(site) and site.settings.activations != "f32"

    def takes_bf16(site: Site[Any]) -> bool:
        return takes_f16(site) and all(matrix.layout.format.float_kind == "bf16" for matrix in matrices_of(site))

    # A software driver only imitates matrix units, at about half the speed of the tiled kernels.
    rank = 18 if device.kind == "software" else 30
    needs = frozenset({Feature.MATRIX, Feature.F16, Feature.SUBGROUPS})
    plan = partial(_plan_tiled, schedule=schedule, min_tokens=2 * device.tile[0] if device.tile else TILE)
    f16 = partial(plan, kernel=partial(on_matrix_units, kind="f16"))
    yield Candidate("matrix units, f16", None, f16, rank, needs, takes_f16, native=True)
    bf16 = partial(plan, kernel=partial(on_matrix_units, kind="bf16"))
    yield Candidate("matrix units, bf16", None, bf16, rank + 1, needs | {Feature.BF16}, takes_bf16, native=True)


def _takes_tiles(site: Site[Any]) -> bool:
    """Tiled kernels sum in another order than the matvec, so `deterministic` rules them out."""
    return is_readable(site) and site.max_rows > site.settings.matvec_rows and not site.settings.deterministic


def _takes_int8_tiles(site: Site[Any]) -> bool:
    return _takes_tiles(site) and all(takes_int8(site))


def _plan_tiled(
    site: Site[Any],
    schedule: Schedule,
    kernel: TiledKernel,
    down_kernel: TiledKernel | None = None,
    min_tokens: int = 16,
    tokens: int = TILE,
) -> list[Launch]:
    """An int8 `kernel` comes with a `down_kernel` on floats, for the down projection of experts."""
    if not isinstance(site.op, Experts):
        return kernel(MatmulProblem.of(site, tokens), schedule)
    tiling = experts.ByExpert(site, min_tokens, max(tokens, min_tokens))
    up, down = experts.projections(site, tiling)
    return [tiling.sort(replace(schedule, subgroup=0)), *kernel(up, schedule), *(down_kernel or kernel)(down, schedule)]
