"""The candidates for attention."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from infer.backend import DeviceInfo
from infer.gpu.attention.matrix import MatrixLayout, matrix_attention
from infer.gpu.attention.plan import FEW_TOKENS, AttentionPlanner, fits
from infer.gpu.attention.tile import AttentionKernel
from infer.gpu.attention.work import TileShape
from infer.gpu.driver import Feature
from infer.gpu.variants import Variants, schedule_for, with_subgroups, with_variants
from infer.kernels import Candidate, Launch, Site
from infer.lang import Element, Schedule
from infer.ops import Attend

_OPTIONS = frozenset({"rotary", "cap", "causal", "v_norm", "stores", "sinks", "bidirectional_images"})
_SPLIT_VARIANTS: Variants = {
    "half the workgroups": {"oversubscription": 0.5},
    "twice the workgroups": {"oversubscription": 2.0},
}
_FLASH_VARIANTS: Variants = {f"{count} queries together": {"decode_queries": count} for count in (2, 4)}
_FLASH_VARIANTS |= {f"tiles of {count} queries": {"queries": count} for count in (16, 64)}
_MATRIX_VARIANTS: Variants = {"tiles of 32 queries": {"queries": 32}, "blocks of 32 keys": {"keys": 32}}


def attention_candidates(device: DeviceInfo) -> list[Candidate]:
    flash = [with_variants(each, _SPLIT_VARIANTS | _FLASH_VARIANTS) for each in _flash_candidates(device)]
    return [*flash, _cooperative_candidate(device)]


def matrix_attention_candidate(
    device: DeviceInfo,
    name: str,
    rank: int,
    plan: Callable[..., list[Launch]],
    accepts: Callable[[Site[Attend]], bool],
    variants: Variants,
) -> Candidate:
    """A candidate on f16 matrix units. `plan` takes an `AttentionPlanner`, and a variant's arguments."""
    schedule = schedule_for(device)

    def takes_halves(site: Site[Attend]) -> bool:
        settings = site.settings
        is_exact = settings.activations == "f32" or site.inputs.key_cache.spec.element is Element.F32
        return site.max_rows > 1 and not is_exact and not settings.deterministic and fits(site, schedule)

    def plan_site(site: Site[Attend], oversubscription: float = 1.0, **variant: Any) -> list[Launch]:
        return plan(AttentionPlanner(site, device, schedule, oversubscription=oversubscription), **variant)

    candidate = Candidate(
        name,
        Attend,
        plan_site,
        rank,
        frozenset({Feature.MATRIX, Feature.F16, Feature.SUBGROUPS}),
        lambda site: takes_halves(site) and accepts(site),
        native=True,
        options=_OPTIONS,
    )
    return with_variants(candidate, _SPLIT_VARIANTS | variants)


def _cooperative_candidate(device: DeviceInfo) -> Candidate:
    is_software = device.kind == "software"
    usual = 16 if is_software else 64

    def accepts(site: Site[Attend]) -> bool:
        # Without a tile it accepts any shape, so that `strict` can name the missing feature.
        has_layout = not device.tile or MatrixLayout.best(site.op, device, usual, usual) is not None
        return site.max_rows > FEW_TOKENS and has_layout

    def plan(planner: AttentionPlanner, queries: int = usual, keys: int = usual) -> list[Launch]:
        op = planner.site.op
        layout = MatrixLayout.best(op, device, queries, keys) or MatrixLayout.best(op, device, usual, usual)
        assert layout
        trace = partial(matrix_attention, schedule=planner.schedule, layout=layout)
        many = AttentionKernel(trace, TileShape.of(op, layout.queries, layout.keys), 4)
        return planner.launches(planner.decode_kernel(), many)

    # A software driver only imitates matrix units.
    rank = 8 if is_software else 20
    return matrix_attention_candidate(device, "flash, matrix units", rank, plan, accepts, _MATRIX_VARIANTS)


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
