"""Counts the launches and bytes in the plan of one decode step on a GPU, for published shapes. Nothing is run."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, cast

import click

from benchmarks import command
from benchmarks.published import SHAPES
from benchmarks.report import report
from benchmarks.shapes import graph_of
from infer.backend import DeviceInfo, Limits
from infer.compiler.lowering import LoweredGraph
from infer.compiler.partitioning import PartitionedGraph
from infer.gpu import LARGEST_BINDING, Driver, Feature, GpuDevice, gpu_candidates
from infer.graph.ir import Node
from infer.kernels import Operand, Site
from infer.ops import Angles, Attend, DeltaNet, Experts
from infer.settings import Settings
from infer.tensor import InPlace, Matrix, Rows, Scratch

DEPTH = 1024
_LIMITS = Limits(binding=LARGEST_BINDING, bindings=31, workgroup=1024, shared=32 << 10)
_FEATURES = frozenset({Feature.INT8_DOT, Feature.SUBGROUPS})
_CARD = DeviceInfo("any", "0", "a card", "gpu", _FEATURES, limits=_LIMITS, subgroup=32)


def plan(shape: str, format: str = "Q4_K_M", card: DeviceInfo = _CARD) -> LoweredGraph:
    settings = Settings.model_validate({"prefill_chunk": 1})
    device = GpuDevice(card, cast(Driver, None), settings)  # Planning asks nothing of the driver.
    return LoweredGraph(
        PartitionedGraph(graph_of(SHAPES[shape], format), {0: device}, settings), 0, gpu_candidates(card)
    )


@dataclass(frozen=True)
class Step:
    """What one decode step of a shape costs on a GPU."""

    launches: dict[str, int]
    """The most launches in a layer of each kind."""
    traffic: float
    """Bytes of every buffer that is read or written, over those of the file's weights and the cache that are needed.

    A launch counts each buffer once. Its workgroups all read the same few rows, which a card's cache is taken to hold.
    """

    @classmethod
    def of(cls, shape: str, format: str = "Q4_K_M") -> Step:
        lowered = plan(shape, format)
        sites = [planned.site for segment in (lowered.body, lowered.head) for planned in segment.plans[1]]
        moved = sum(site.op.traffic(site, 1, DEPTH) + 2 * _scratch(lowered, site) for site in sites)
        return cls(_launches(lowered), moved / sum(map(_needed, sites)))


def _launches(lowered: LoweredGraph) -> dict[str, int]:
    """The first layer has the embedding too, and the last runs partly in the head. Angles serve all the layers."""
    layers = defaultdict[int, list[Node]](list)
    counts = defaultdict[int, int](int)
    for run in lowered.body.runs(lowered.body.nodes, 1):
        layer = lowered.partitioned.layer_of[run.nodes[-1]]
        layers[layer] += run.nodes
        counts[layer] += 0 if isinstance(run.nodes[0].op, Angles) and len(run.nodes) == 1 else len(run.launches)
    most = defaultdict[str, int](int)
    for layer in list(layers)[1:-1]:
        ops = {type(node.op) for node in layers[layer]}
        kind = " and ".join(name for op, name in ((DeltaNet, "delta net"), (Experts, "experts")) if op in ops)
        most[kind or "dense"] = max(most[kind or "dense"], counts[layer])
    return dict(most)


def _scratch(lowered: LoweredGraph, site: Site[Any]) -> int:
    operands = {each for launch in lowered.choices[site].launches for each in launch.arguments}
    sizes = (each.spec.row_bytes for each in operands if isinstance(each, Operand) and isinstance(each.spec, Scratch))
    if isinstance(site.op, Attend):
        # There is room for the splits of the longest context. A split leaves at most half the bytes that it reads.
        return min(sum(sizes), site.op.traffic(site, 1, DEPTH) // 2)
    return sum(sizes)


def _needed(site: Site[Any]) -> int:
    def as_stored(operand: Operand[Any]) -> Operand[Any]:
        spec = operand.spec
        if not isinstance(spec, Matrix):
            return operand
        return replace(operand, spec=replace(spec, layout=InPlace(spec.layout.format)))

    rows = sum(each.spec.row_bytes for each in (*site.inputs, *site.outputs) if isinstance(each.spec, Rows))
    stored = Site(site.op, map(as_stored, site.inputs), site.outputs, site.max_rows, site.settings)
    return int(site.op.traffic(stored, 1, DEPTH)) - rows


@click.command(cls=command.Command, help=__doc__)
@click.argument("shapes", type=click.Choice(list(SHAPES), case_sensitive=False), nargs=-1)
@click.option("--format", default="Q4_K_M", help="The format of every matrix, or the mix Q4_K_M.")
def main(shapes: tuple[str, ...], format: str) -> None:
    rows = []
    for shape in shapes or SHAPES:
        step = Step.of(shape, format.upper())
        launches = "; ".join(f"{kind}: {count}" for kind, count in step.launches.items())
        rows.append({"Shape": shape, "Launches in a layer": launches, "Bytes": f"{step.traffic:.3f}"})
    report(f"{format} at depth {DEPTH}. Bytes are a multiple of the weights and the cache.", rows, None)


if __name__ == "__main__":
    main()
