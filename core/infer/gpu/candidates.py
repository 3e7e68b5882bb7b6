"""The kernels that every GPU backend offers. Each that needs a feature has one below it that needs none."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

from infer.backend import DeviceInfo
from infer.gpu import recurrent, routing, rows
from infer.gpu.attention_candidates import attention_candidates
from infer.gpu.matmul_sites import for_each_matmul_op
from infer.gpu.matvec_candidates import matvec_candidates
from infer.gpu.tiled_candidates import tiled_candidates
from infer.gpu.variants import schedule_for, with_subgroups, with_variants, workgroup_variants
from infer.kernels import Candidate, Launch, Site
from infer.lang import Schedule
from infer.ops import AddNorm, Convolve, DeltaNet, Elementwise, Mix, Op, RmsNorm, Route


def gpu_candidates(device: DeviceInfo, never: Collection[str] = ()) -> list[Candidate]:
    """`never` lists the features that the backend has on no device, so that nobody is told that they are missing."""
    plain = schedule_for(device, subgroups=False)
    portable = Candidate("portable", None, partial(_portable_launches, schedule=plain), slowness=32)
    options = frozenset({"sigmoid", "normalize", "eps", "scale", "bias", "groups", "chosen_groups", "best_two"})
    route = Candidate("ranks", Route, partial(routing.route, schedule=plain), 10, options=options)
    convolve = Candidate("runs", Convolve, partial(recurrent.convolve, schedule=plain), 10)
    logs = frozenset({"log"})
    options = logs | {"activation", "bias"}
    convolve = replace(convolve, accepts=lambda site: site.op.taps <= recurrent.RUN, options=options)
    resizable = (portable, with_subgroups(portable, device), route, with_subgroups(route, device), convolve)
    delta_net = partial(recurrent.delta_net, schedule=plain)
    candidates = [
        *(with_variants(each, workgroup_variants(each, device)) for each in resizable),
        *_row_candidates(device),
        Candidate("registers", DeltaNet, delta_net, 10, accepts=recurrent.fits, slowness=8, options=logs),
        *for_each_matmul_op(matvec_candidates(device)),
        *for_each_matmul_op(tiled_candidates(device)),
        *attention_candidates(device),
    ]
    return [candidate for candidate in candidates if not candidate.needs & set(never)]


def _row_candidates(device: DeviceInfo) -> Iterator[Candidate]:
    plain = schedule_for(device, subgroups=False)

    def in_fours(op: type[Op], plan: Callable[..., list[Launch]], *options: str) -> Candidate:
        accepts = partial(rows.fits, schedule=plain)
        return Candidate("fours", op, partial(plan, schedule=plain), 10, accepts=accepts, options=frozenset(options))

    yield in_fours(Elementwise, rows.elementwise, "constants")
    yield in_fours(Mix, rows.mix, "factors")
    for norm in (in_fours(RmsNorm, rows.rms_norm), in_fours(AddNorm, rows.add_norm, "first_norm")):
        yield norm
        yield with_subgroups(norm, device)


def _portable_launches(site: Site[Op], schedule: Schedule) -> Sequence[Launch]:
    return site.op.launches(site, schedule)
