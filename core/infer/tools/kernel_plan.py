"""Which kernel runs each op of a model, and why."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from infer.backend import Device, ShowsSource
from infer.compiler.kernel_choice import KernelChoice, attempt
from infer.compiler.lowering import LoweredGraph
from infer.errors import InferError
from infer.graph.ir import Node
from infer.kernels import Candidate, Site
from infer.tensor import Matrix


@dataclass(frozen=True)
class PlanEntry:
    """A row of the kernel plan: the nodes that share a site, their kernel, and why it was chosen."""

    site: Site[Any]
    stages: Sequence[str]
    count: int
    choice: KernelChoice
    reason: str


def roles_of(lowered: LoweredGraph, node: Node) -> str:
    """Name the stages that a node computes. A node that lowering has added is named after its op."""
    roles = [stage.role for output in node.outputs if (stage := lowered.partitioned.stages.get(output))]
    return "+".join(roles) or type(node.op).__name__.lower()


def formats_of(site: Site[Any]) -> str:
    matrices = (operand.spec for operand in site.inputs if isinstance(operand.spec, Matrix))
    return "+".join(dict.fromkeys(matrix.layout.format.name for matrix in matrices))


def plan_of(lowered: LoweredGraph, device: Device, candidates: Sequence[Candidate]) -> list[PlanEntry]:
    """List the sites in the order of their first use, with each op's buckets together."""
    nodes: dict[Site[Any], list[Node]] = {}
    for segment in (lowered.body, lowered.head):
        for node, *plans in zip(segment.nodes, *segment.plans.values(), strict=True):
            for planned in plans:
                nodes.setdefault(planned.site, []).append(node)
    return [
        PlanEntry(
            site,
            list(dict.fromkeys(roles_of(lowered, node) for node in users)),
            len(users),
            lowered.choices[site],
            "; ".join(_reasons(site, lowered.choices[site], device, candidates)),
        )
        for site, users in nodes.items()
    ]


def source_of(entry: PlanEntry, device: Device) -> list[str]:
    if not isinstance(device, ShowsSource):
        raise InferError(
            f"the {device.info.backend} backend cannot show the source of its kernels. Leave out --source."
        )
    return [device.source(launch) for launch in entry.choice.launches]


def _reasons(site: Site[Any], choice: KernelChoice, device: Device, candidates: Iterable[Candidate]) -> Iterator[str]:
    usual = choice.instead_of or choice.candidate
    for_the_op = [each for each in candidates if each.is_written_for(site) and each.name != usual.name]
    below = [each for each in for_the_op if each.rank <= usual.rank and each.accepts(site)]
    if choice.instead_of:
        yield f"`infer tune` found it faster than {usual.name!r}"
    elif below:
        yield f"it outranks {max(below, key=lambda each: each.rank).name!r}"
    else:
        yield "it is the only one that fits"
    above = sorted((each for each in for_the_op if each.rank > usual.rank), key=lambda each: -each.rank)
    unfit = [repr(each.name) for each in above if not each.accepts(site)]
    if unfit:
        yield f"for other shapes or settings: {', '.join(unfit)}"
    for better in (each for each in above if each.accepts(site)):
        lack = attempt(site, better, device.info)
        if isinstance(lack, str):
            yield f"{better.name!r} needs {lack}"
        elif better.page_order != usual.page_order:
            yield f"{better.name!r} lays out the KV cache in another order"
        else:
            yield f"{better.name!r} gave wrong results here"
