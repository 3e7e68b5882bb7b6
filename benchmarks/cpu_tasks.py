"""Counts the tasks in each launch of one decode step on the CPU, for published shapes. Nothing is run."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import click

from benchmarks import command
from benchmarks.published import SHAPES
from benchmarks.report import report
from benchmarks.shapes import graph_of
from infer.backend import DeviceInfo
from infer.compiler.lowering import LoweredGraph
from infer.compiler.partitioning import PartitionedGraph
from infer.kernels import Launch, PerRows, Site
from infer.ops import Attend, GatedMatMul
from infer.settings import Settings
from infer.tensor import PAGE, Matrix
from infer_cpu.attention import SPLITS
from infer_cpu.candidates import candidates
from infer_cpu.compiler import Toolchain
from infer_cpu.device import CpuDevice
from infer_cpu.isa import ISAS
from infer_cpu.native import Native

DEPTH = 1024
REAL_WORK = 128 << 10
"""An op that moves fewer bytes takes one thread little longer than it would take to share it out."""


def least_tasks(shape: str, threads: int = 64, isa: str = "avx512-vnni", format: str = "Q4_K_M") -> dict[str, int]:
    """For each kind of op that does real work, the fewest tasks with work that its main launch has in any layer."""
    least: dict[str, int] = {}
    for site, launches in _sites(shape, threads, isa, format):
        if site.op.traffic(site, 1, DEPTH) >= REAL_WORK:
            kind, tasks = _main_launch(site, launches, threads, ISAS[isa].lanes)
            least[kind] = min(least.get(kind, tasks), tasks)
    return least


def _sites(shape: str, threads: int, isa: str, format: str) -> Iterator[tuple[Site[Any], list[Launch]]]:
    settings = Settings.model_validate({"threads": threads})
    device = CpuDevice(DeviceInfo("cpu", isa, isa, "cpu", frozenset({isa})), Toolchain(), settings)
    partitioned = PartitionedGraph(graph_of(SHAPES[shape], format), {0: device}, settings)
    lowered = LoweredGraph(partitioned, 0, candidates(ISAS[isa]))
    for site in {each.site for segment in (lowered.body, lowered.head) for each in segment.plans[segment.max_rows]}:
        yield site, list(lowered.choices[site].launches)


def _main_launch(site: Site[Any], launches: list[Launch], threads: int, lanes: int) -> tuple[str, int]:
    """The kind of a site, and the tasks of the launch that reads its weights or its cache."""
    kind = type(site.op).__name__
    if isinstance(site.op, Attend):
        (attend,) = (each for each in launches if isinstance(each.code, Native) and each.code.symbol == "attend")
        heads, parts = attend.arguments[-6:-4]
        splits = min(math.ceil(min(DEPTH, site.op.window or DEPTH) / PAGE), SPLITS)
        return f"{kind}, in a window" if site.op.window else kind, site.op.heads // heads * min(parts, splits)

    matrices = {operand for operand in site.inputs if isinstance(operand.spec, Matrix)}
    if not matrices:
        return kind, max(map(_tasks, launches))
    tasks = min(_tasks(each) for each in launches if matrices & set(each.arguments))
    tiles = sum(math.ceil(operand.spec.rows / lanes) for operand in matrices)
    if isinstance(site.op, GatedMatMul):
        tiles //= 2  # A task has the same tile of both.
    return (f"{kind}, of few outputs", min(tasks, tiles)) if tiles < threads else (kind, tasks)


def _tasks(launch: Launch) -> int:
    return math.prod(1 if isinstance(axis, PerRows) else axis for axis in launch.grid)


@click.command(cls=command.Command, help=__doc__)
@click.argument("shapes", type=click.Choice(list(SHAPES), case_sensitive=False), nargs=-1)
@click.option("-t", "--threads", type=command.COUNT, default=64, help="Threads to plan for.")
@click.option("--isa", type=click.Choice(list(ISAS)), default="avx512-vnni", help="The widest has the fewest tasks.")
@click.option("--format", default="Q4_K_M", help="The format of every matrix, or the mix Q4_K_M.")
def main(shapes: tuple[str, ...], threads: int, isa: str, format: str) -> None:
    counts = {shape: least_tasks(shape, threads, isa, format.upper()) for shape in shapes or SHAPES}
    kinds = sorted({kind for least in counts.values() for kind in least})
    rows = [{"Shape": shape} | {kind: str(least.get(kind, "")) for kind in kinds} for shape, least in counts.items()]
    report(f"The fewest tasks in a decode launch, at depth {DEPTH}, for {threads} threads and {isa}.", rows, None)


if __name__ == "__main__":
    main()
