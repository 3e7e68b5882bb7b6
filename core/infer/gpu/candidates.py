"""The kernels that every GPU backend offers. Each that needs a feature has one below it that needs none.

Their variants are what `infer tune` tries. Those span what the makers' cards differ in: subgroups of 8 to 64 lanes,
64 to 255 registers to an invocation, and from the 8 cores of a laptop's GPU to the 300 of a server's.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from infer.backend import DeviceInfo
from infer.gpu import attention, experts, recurrent
from infer.gpu.driver import Feature
from infer.gpu.layout import Packed, has_whole_units
from infer.gpu.matmul import MatmulProblem
from infer.gpu.matrix_units import on_matrix_units
from infer.gpu.matvec import TileConfig, matvec
from infer.gpu.tiled import TILE, tiled_float, tiled_int8
from infer.kernels import Candidate, Launch, Site
from infer.lang import Schedule
from infer.ops import Attend, Convolve, DeltaNet, Experts, GatedMatMul, MatMul, Op, Route
from infer.tensor import PAGE, Matrix

WORKGROUP = 128
SOFTWARE_TOKENS = 2
"""Most tokens in a workgroup of attention on a software driver, which takes several times as long to compile more."""
SOFTWARE_WORKGROUPS = 16
"""The number of workgroups that fills a software driver, where each runs on one thread."""

TiledKernel = Callable[[MatmulProblem, Schedule], list[Launch]]
Variants = dict[str, Mapping[str, Any]]
"""Arguments for a candidate's plan, by the variant's name. Tuning results are stored under these names."""

_TILE_VARIANTS: Variants = {f"tiles of {tokens} tokens": {"tokens": tokens} for tokens in (32, 128)}
_ATTENTION_VARIANTS: Variants = {f"about {count} workgroups": {"workgroups": count} for count in (64, 1024)}
_ATTENTION_VARIANTS |= {f"{count} queries together": {"queries": count} for count in (2, 4)}
_MATVEC_CHANGES = {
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


def schedule_for(device: DeviceInfo, *, subgroups: bool = True) -> Schedule:
    """The schedule that the shared kernels are traced with on a device, unless tuning has found a better one."""
    workgroup = min(WORKGROUP, 1 << device.limits.workgroup.bit_length() - 1)
    subgroup = device.subgroup if subgroups and device.subgroup <= workgroup else 0
    return Schedule(workgroup, subgroup, words_only=True, tile=device.tile)


def gpu_candidates(device: DeviceInfo, never: Collection[str] = ()) -> list[Candidate]:
    """`never` lists the features that the backend has on no device, so that nobody is told that they are missing."""
    plain = schedule_for(device, subgroups=False)
    portable = Candidate("portable", None, partial(_portable_launches, schedule=plain), slowness=32)
    routing = frozenset({"sigmoid", "normalize", "eps", "scale", "bias"})
    route = Candidate("ranks", Route, partial(experts.route, schedule=plain), 10, options=routing)
    convolve = Candidate("runs", Convolve, partial(recurrent.convolve, schedule=plain), 10)
    convolve = replace(convolve, accepts=lambda site: site.op.taps <= recurrent.RUN, options=frozenset({"activation"}))
    resizable = (portable, _with_subgroups(portable, device), route, _with_subgroups(route, device), convolve)
    delta_net = partial(recurrent.delta_net, schedule=plain)
    candidates = [
        *(_with_variants(each, _workgroup_variants(each, device)) for each in resizable),
        Candidate("registers", DeltaNet, delta_net, 10, accepts=recurrent.fits, slowness=8),
        *_for_each_matmul_op(_matvec_candidates(device)),
        *_for_each_matmul_op(_with_variants(each, _TILE_VARIANTS) for each in _tiled_candidates(device)),
        *(_with_variants(each, _ATTENTION_VARIANTS) for each in _attention_candidates(device)),
    ]
    return [candidate for candidate in candidates if not candidate.needs & set(never)]


def int8_matrix_candidates(device: DeviceInfo, kernel: TiledKernel, feature: str) -> list[Candidate]:
    """Candidates for a backend's own prefill kernel on int8 matrix units, which only devices with `feature` have."""
    halves = partial(on_matrix_units, kind="f16")
    plan = partial(_plan_tiled, schedule=schedule_for(device), kernel=kernel, down_kernel=halves, min_tokens=32)
    needs = frozenset({feature, Feature.MATRIX, Feature.SUBGROUPS})
    candidate = Candidate("matrix units, int8", None, plan, 40, needs, _takes_int8_tiles, native=True)
    return _for_each_matmul_op([_with_variants(candidate, _TILE_VARIANTS)])


def _matvec_candidates(device: DeviceInfo) -> Iterator[Candidate]:
    config = TileConfig(workgroups=SOFTWARE_WORKGROUPS) if device.kind == "software" else TileConfig()
    plan = partial(_plan_matvec, schedule=schedule_for(device, subgroups=False), config=config)
    floats = Candidate("matvec", None, partial(plan, int8=False), 10, accepts=_is_readable, slowness=4)
    int8 = Candidate("matvec, int8", None, partial(plan, int8=True), 12, frozenset({Feature.INT8_DOT}), slowness=4)
    int8 = replace(int8, accepts=lambda site: _is_readable(site) and any(_takes_int8(site)))
    configs: Variants = {name: {"config": replace(config, **change)} for name, change in _MATVEC_CHANGES.items()}
    for each in (floats, int8, _with_subgroups(floats, device), _with_subgroups(int8, device)):
        yield _with_variants(each, _workgroup_variants(each, device) | configs)


def _tiled_candidates(device: DeviceInfo) -> Iterator[Candidate]:
    plan = partial(_plan_tiled, schedule=schedule_for(device, subgroups=False), down_kernel=tiled_float)
    yield Candidate("tiled", None, partial(plan, kernel=tiled_float), 20, accepts=_takes_tiles)
    needs: frozenset[str] = frozenset({Feature.INT8_DOT})
    yield Candidate("tiled, int8", None, partial(plan, kernel=tiled_int8), 21, needs, _takes_int8_tiles)

    schedule = schedule_for(device)
    subgroups_fit = schedule.subgroup == device.subgroup

    def takes_f16(site: Site[Any]) -> bool:
        return subgroups_fit and _takes_tiles(site) and site.settings.activations != "f32"

    def takes_bf16(site: Site[Any]) -> bool:
        return takes_f16(site) and all(matrix.layout.format.float_kind == "bf16" for matrix in _matrices(site))

    # A software driver only imitates matrix units, at about half the speed of the tiled kernels.
    rank = 18 if device.kind == "software" else 30
    needs = frozenset({Feature.MATRIX, Feature.F16, Feature.SUBGROUPS})
    plan = partial(_plan_tiled, schedule=schedule, min_tokens=2 * device.tile[0] if device.tile else TILE)
    f16 = partial(plan, kernel=partial(on_matrix_units, kind="f16"))
    yield Candidate("matrix units, f16", None, f16, rank, needs, takes_f16, native=True)
    bf16 = partial(plan, kernel=partial(on_matrix_units, kind="bf16"))
    yield Candidate("matrix units, bf16", None, bf16, rank + 1, needs | {Feature.BF16}, takes_bf16, native=True)


def _attention_candidates(device: DeviceInfo) -> Iterator[Candidate]:
    max_tokens = SOFTWARE_TOKENS if device.kind == "software" else attention.QUERIES
    plan = partial(attention.flash_attention, schedule=schedule_for(device, subgroups=False), max_tokens=max_tokens)
    options = frozenset({"rotary", "cap", "causal"})
    # Storing a lone token's key in the same launch takes more bindings than the smallest devices have.
    for name, rank, fuse in (("flash", 12, True), ("flash, separate store", 10, False)):
        flash = Candidate(name, Attend, partial(plan, fuse=fuse), rank, accepts=attention.fits, options=options)
        yield flash
        if schedule_for(device).subgroup <= PAGE:
            yield _with_subgroups(flash, device)


def _matrices(site: Site[Any]) -> list[Matrix]:
    return [operand.spec for operand in site.inputs if isinstance(operand.spec, Matrix)]


def _is_readable(site: Site[Any]) -> bool:
    return all(map(has_whole_units, _matrices(site)))


def _takes_int8(site: Site[Any]) -> list[bool]:
    """For each matrix, whether it may be multiplied by int8 activations."""
    return [site.settings.activations == "int8" and isinstance(matrix.layout, Packed) for matrix in _matrices(site)]


def _takes_tiles(site: Site[Any]) -> bool:
    """Tiled kernels sum in another order than the matvec, so `deterministic` rules them out."""
    return _is_readable(site) and site.max_rows > site.settings.matvec_rows and not site.settings.deterministic


def _takes_int8_tiles(site: Site[Any]) -> bool:
    return _takes_tiles(site) and all(_takes_int8(site))


def _plan_matvec(site: Site[Any], schedule: Schedule, config: TileConfig, *, int8: bool) -> list[Launch]:
    if not isinstance(site.op, Experts):
        return matvec(MatmulProblem.of(site, 1 if site.max_rows == 1 else config.tokens), schedule, config, int8=int8)
    up, down = experts.projections(site, experts.ByChoice(site))
    return [*matvec(up, schedule, config, int8=int8), *matvec(down, schedule, config, int8=False)]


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


def _portable_launches(site: Site[Op], schedule: Schedule) -> Sequence[Launch]:
    return site.op.launches(site, schedule)


def _for_each_matmul_op(candidates: Iterable[Candidate]) -> list[Candidate]:
    def written_for(op: type[Op], candidate: Candidate) -> Candidate:
        options = frozenset({"first"} if op is Experts else ())
        variants = tuple(written_for(op, variant) for variant in candidate.variants)
        return replace(candidate, op=op, options=options, variants=variants)

    return [written_for(op, candidate) for candidate in candidates for op in (MatMul, GatedMatMul, Experts)]


def _variant(candidate: Candidate, name: str, arguments: Mapping[str, Any]) -> Candidate:
    return replace(candidate, name=f"{candidate.name}, {name}", plan=partial(candidate.plan, **arguments))


def _with_variants(candidate: Candidate, variants: Variants) -> Candidate:
    return replace(candidate, variants=tuple(_variant(candidate, *each) for each in variants.items()))


def _with_subgroups(candidate: Candidate, device: DeviceInfo) -> Candidate:
    variant = _variant(candidate, "subgroups", {"schedule": schedule_for(device)})
    return replace(variant, rank=candidate.rank + 1, needs=candidate.needs | {Feature.SUBGROUPS})


def _workgroup_variants(candidate: Candidate, device: DeviceInfo) -> Variants:
    assert isinstance(candidate.plan, partial)
    usual = candidate.plan.keywords["schedule"]
    sizes = (size for size in (32, 64, 256) if device.subgroup <= size <= device.limits.workgroup)
    return {f"workgroups of {n}": {"schedule": replace(usual, workgroup=n)} for n in sizes if n != usual.workgroup}
