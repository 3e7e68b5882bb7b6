"""The candidates for a matmul of many tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from infer.backend import DeviceInfo
from infer.gpu import experts
from infer.gpu.driver import Feature
from infer.gpu.matmul import MatmulProblem
from infer.gpu.matmul_sites import is_readable, matrices_of, takes_int8
from infer.gpu.matrix_units import LARGE_TILE, LARGE_TILE_BYTES, on_matrix_units, takes_tile
from infer.gpu.tiled import TILE, tiled_float, tiled_int8
from infer.gpu.variants import Variants, schedule_for, with_variants
from infer.kernels import Candidate, Launch, Site
from infer.lang import Schedule
from infer.ops import Experts

_USUAL_CORES = 32
"""What a real GPU is taken to have if its driver does not say."""
_SPLIT_BINDINGS = 12
"""A split matmul binds one more buffer, which a device with fewer than this may not have."""


@dataclass(frozen=True)
class TiledKernel:
    """A matmul kernel for many tokens, and the tiles of tokens that it takes."""

    trace: Callable[[MatmulProblem, Schedule, int], list[Launch]]
    """Its last argument is the number of cores to fill by splitting the columns, or 0."""
    tokens: int = TILE
    min_tokens: int = 16
    activations: str = "f32"
    """What it rounds the activations to: `f32` (not at all), `f16`, `bf16` or `int8`."""
    for_floats: TiledKernel | None = None
    """With int8 activations: the kernel for the down projection of experts."""

    def accepts(self, site: Site[Any]) -> bool:
        """Tiled kernels sum in another order than the matvec, so `deterministic` rules them out."""
        if not is_readable(site) or site.max_rows <= site.settings.matvec_rows or site.settings.deterministic:
            return False
        if experts.is_sparse(site) and self.min_tokens > 8:
            return False
        if self.activations == "int8":
            return all(takes_int8(site))
        if self.activations == "bf16" and any(each.layout.format.float_kind != "bf16" for each in matrices_of(site)):
            return False
        return self.activations == "f32" or site.settings.activations != "f32"

    def candidate(self, device: DeviceInfo, name: str, rank: int, *needs: str) -> Candidate:
        """The candidate for `for_each_matmul_op`. One on matrix units is `native`, and is traced with subgroups."""
        native = Feature.MATRIX in needs
        cores = device.cores or _USUAL_CORES
        if device.kind == "software" or device.limits.bindings < _SPLIT_BINDINGS:
            cores = 0
        plan = partial(self._plan, schedule=schedule_for(device, subgroups=native), tokens=self.tokens, cores=cores)
        variants: Variants = {f"tiles of {n} tokens": {"tokens": n} for n in (32, 64, 128) if n != self.tokens}
        if cores:
            variants |= {"no split": {"cores": 0}, "twice the splits": {"cores": 2 * cores}}
        candidate = Candidate(name, None, plan, rank, frozenset(needs), self.accepts, native=native)
        return with_variants(candidate, variants)

    def _plan(self, site: Site[Any], schedule: Schedule, tokens: int, cores: int) -> list[Launch]:
        if not isinstance(site.op, Experts):
            size = max(min(1 << (site.max_rows - 1).bit_length(), tokens), self.min_tokens)
            return self.trace(MatmulProblem.of(site, size), schedule, cores)
        tiling = experts.ByExpert(site, self.min_tokens, max(tokens, self.min_tokens))
        up, down = experts.projections(site, tiling)
        sort = tiling.sort(replace(schedule, subgroup=0))
        return [sort, *self.trace(up, schedule, cores), *(self.for_floats or self).trace(down, schedule, cores)]


def tiled_candidates(device: DeviceInfo) -> Iterator[Candidate]:
    floats = TiledKernel(tiled_float)
    yield floats.candidate(device, "tiled", 20)
    int8 = TiledKernel(tiled_int8, activations="int8", for_floats=floats)
    yield int8.candidate(device, "tiled, int8", 21, Feature.INT8_DOT)

    if schedule_for(device).subgroup != device.subgroup or (device.tile and not takes_tile(device.tile)):
        return
    # A software driver only imitates matrix units, at about half the speed of the tiled kernels.
    is_software = device.kind == "software"
    rank = 18 if is_software else 30
    tokens = LARGE_TILE if device.limits.shared >= LARGE_TILE_BYTES and not is_software else TILE
    needs = Feature.MATRIX, Feature.F16, Feature.SUBGROUPS
    f16 = TiledKernel(partial(on_matrix_units, kind="f16"), tokens, activations="f16")
    yield f16.candidate(device, "matrix units, f16", rank, *needs)
    bf16 = TiledKernel(partial(on_matrix_units, kind="bf16"), tokens, activations="bf16")
    yield bf16.candidate(device, "matrix units, bf16", rank + 1, *needs, Feature.BF16)
