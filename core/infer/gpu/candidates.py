"""The kernels that every GPU backend offers. Each that needs a feature has one below it that needs none."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from infer.backend import DeviceInfo
from infer.gpu import attention, experts, recurrent, schedules
from infer.gpu.driver import BF16, F16, INT8_DOT, MATRIX, SUBGROUPS
from infer.gpu.layout import HalfKind
from infer.gpu.matrix_units import on_matrix_units
from infer.gpu.matvec import TileConfig, matvec
from infer.gpu.products import Product, all_tuned, matrices_of, takes_int8
from infer.gpu.schedules import varied
from infer.gpu.tiled import TILE, tiled_float, tiled_int8
from infer.kernels import Candidate, Launch, Site
from infer.lang import Schedule
from infer.ops import Attend, Convolve, DeltaNet, Experts, GatedMatMul, MatMul, Op, Route
from infer.settings import Settings
from infer.tensor import PAGE

WORKGROUP = 128
SOFTWARE_TOKENS = 2
"""Most tokens in a workgroup of attention on a software driver, which takes several times as long to compile more."""
SOFTWARE_WORKGROUPS = 16
"""Enough to fill a software driver, where a workgroup is a thread's."""
PRODUCTS = (MatMul, GatedMatMul, Experts)

Tiled = Callable[[Product, Schedule], list[Launch]]


def buckets(settings: Settings) -> list[int]:
    """Row counts that get recordings of their own, besides the largest."""
    return sorted({1, attention.FEW_TOKENS, settings.matvec_rows, 64})


def schedule_for(device: DeviceInfo, *, subgroups: bool = True, workgroup: int = WORKGROUP) -> Schedule:
    workgroup = min(workgroup, 1 << device.limits.workgroup.bit_length() - 1)
    subgroup = device.subgroup if subgroups and device.subgroup <= workgroup else 0
    return Schedule(workgroup, subgroup, words_only=True, tile=device.tile)


def many_tokens(site: Site[Any]) -> bool:
    """Whether a product may go to a tiled kernel. Those sum in another order, so `deterministic` rules them out."""
    return all_tuned(site) and site.max_rows > site.settings.matvec_rows and not site.settings.deterministic


def in_rows(site: Site[Any], schedule: Schedule, deal: TileConfig, *, int8: bool) -> list[Launch]:
    """Plans any of `PRODUCTS` on the kernel for a few tokens."""
    if not isinstance(site.op, Experts):
        return matvec(Product.of(site, 1 if site.max_rows == 1 else deal.tokens), schedule, deal, int8=int8)
    up, down = experts.products(site, experts.ByChoice(site))
    return [*matvec(up, schedule, deal, int8=int8), *matvec(down, schedule, deal, int8=False)]


def in_tiles(
    site: Site[Any], schedule: Schedule, kernel: Tiled, floats: Tiled | None = None, least: int = 16, tokens: int = TILE
) -> list[Launch]:
    """The same for many tokens, in tiles of `least` or more. An int8 kernel brings one on `floats` for experts."""
    if not isinstance(site.op, Experts):
        return kernel(Product.of(site, tokens), schedule)
    tiles = experts.ByExpert(site, least, max(tokens, least))
    up, down = experts.products(site, tiles)
    return [tiles.sort(replace(schedule, subgroup=0)), *kernel(up, schedule), *(floats or kernel)(down, schedule)]


def gpu_candidates(device: DeviceInfo, never: Collection[str] = ()) -> list[Candidate]:
    """`never` lists the features that the backend has on no device, so that nobody is told that they are missing."""
    return [candidate for candidate in _candidates(device) if not candidate.needs & set(never)]


def _candidates(device: DeviceInfo) -> list[Candidate]:
    plain, wide = (schedule_for(device, subgroups=subgroups) for subgroups in (False, True))
    deal = TileConfig(workgroups=SOFTWARE_WORKGROUPS) if device.kind == "software" else TileConfig()
    any_op = Candidate("portable", None, partial(_own_launches, schedule=plain), slowness=32)
    found = [varied(each, schedules.workgroups(each, device)) for each in (any_op, _with_subgroups(any_op, wide))]

    def narrowed(site: Site[Any]) -> bool:
        return many_tokens(site) and site.settings.activations != "f32" and bool(wide.subgroup or not device.subgroup)

    def all_bf16(site: Site[Any]) -> bool:
        return all(matrix.layout.format.float_kind == "bf16" for matrix in matrices_of(site))

    def on_units(kind: HalfKind) -> Callable[[Site[Any]], list[Launch]]:
        least = 2 * wide.tile[0] if wide.tile else TILE
        return partial(in_tiles, schedule=wide, kernel=partial(on_matrix_units, kind=kind), least=least)

    products = [
        Candidate("matvec", None, partial(in_rows, schedule=plain, deal=deal, int8=False), 10, accepts=all_tuned),
        Candidate(
            "matvec, int8",
            None,
            partial(in_rows, schedule=plain, deal=deal, int8=True),
            12,
            frozenset({INT8_DOT}),
            lambda site: all_tuned(site) and any(takes_int8(site)),
        ),
    ]
    products = [replace(each, slowness=4) for each in products]
    products += [_with_subgroups(each, wide) for each in products]
    products = [varied(each, schedules.workgroups(each, device) | schedules.deals(deal)) for each in products]
    matrix = frozenset({MATRIX, F16, SUBGROUPS})
    # A software driver only imitates matrix units, at about half the speed of the tiled kernels.
    matrix_rank = 18 if device.kind == "software" else 30
    tiled = [
        Candidate("tiled", None, partial(in_tiles, schedule=plain, kernel=tiled_float), 20, accepts=many_tokens),
        Candidate(
            "tiled, int8",
            None,
            partial(in_tiles, schedule=plain, kernel=tiled_int8, floats=tiled_float),
            21,
            frozenset({INT8_DOT}),
            lambda site: many_tokens(site) and all(takes_int8(site)),
        ),
        Candidate("matrix units, f16", None, on_units("f16"), matrix_rank, matrix, narrowed, native=True),
        Candidate(
            "matrix units, bf16",
            None,
            on_units("bf16"),
            matrix_rank + 1,
            matrix | {BF16},
            lambda site: narrowed(site) and all_bf16(site),
            native=True,
        ),
    ]
    found += for_products([*products, *(varied(each, schedules.TILES) for each in tiled)])

    routing = frozenset({"sigmoid", "normalize", "eps", "scale", "bias"})
    route = Candidate("ranks", Route, partial(experts.route, schedule=plain), 10, options=routing)
    found += [varied(each, schedules.workgroups(each, device)) for each in (route, _with_subgroups(route, wide))]
    convolve = partial(recurrent.convolve, schedule=plain)
    runs = Candidate(
        "runs",
        Convolve,
        convolve,
        10,
        accepts=lambda site: site.op.taps <= recurrent.RUN,
        options=frozenset({"activation"}),
    )
    found += [
        varied(runs, schedules.workgroups(runs, device)),
        Candidate(
            "registers", DeltaNet, partial(recurrent.delta_net, schedule=plain), 10, accepts=recurrent.fits, slowness=8
        ),
    ]

    most_tokens = SOFTWARE_TOKENS if device.kind == "software" else attention.QUERIES
    # Storing a lone token's key in the same launch takes more bindings than the least devices have.
    for name, rank, may_store in (("flash", 12, True), ("flash, separate store", 10, False)):
        plan = partial(attention.flash_attention, schedule=plain, may_store=may_store, most_tokens=most_tokens)
        flash = Candidate(
            name, Attend, plan, rank, accepts=attention.fits, options=frozenset({"rotary", "cap", "causal"})
        )
        flashes = [flash, *([_with_subgroups(flash, wide)] if wide.subgroup <= PAGE else [])]
        found += [varied(each, schedules.ATTENTION) for each in flashes]
    return found


def for_products(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Each of them, with its variants, for each of `PRODUCTS`."""

    def written_for(op: type[Op], candidate: Candidate) -> Candidate:
        options = frozenset({"first"} if op is Experts else ())
        variants = tuple(written_for(op, variant) for variant in candidate.variants)
        return replace(candidate, op=op, options=options, variants=variants)

    return [written_for(op, candidate) for candidate in candidates for op in PRODUCTS]


def _own_launches(site: Site[Op], schedule: Schedule) -> Sequence[Launch]:
    return site.op.launches(site, schedule)


def _with_subgroups(candidate: Candidate, schedule: Schedule) -> Candidate:
    return replace(
        candidate,
        name=f"{candidate.name}, subgroups",
        plan=partial(candidate.plan, schedule=schedule),  # type: ignore[call-arg]
        rank=candidate.rank + 1,
        needs=candidate.needs | {SUBGROUPS},
    )
