"""Vets merged launches. To a driver each is a new kernel, which it may get wrong although it gets the parts right."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from infer.compiler.lowering import LoweredGraph
from infer.compiler.segment import BufferRef, LaunchGroup, LoweredNode, bind
from infer.compiler.vetting import cached_verdict, compile_error, disagreement, verdict_key
from infer.kernels import STEP, Launch, Operand, Site
from infer.lang import Schedule
from infer.ops import Floats, Op
from infer.step import StepTable

log = logging.getLogger("infer")


def faulty_merges(lowered: LoweredGraph) -> set[str]:
    """The merged launches that do not compile or are wrong, as the device identifies them. Each gets a warning."""
    device = lowered.device
    info = device.info
    faulty = set()
    for identity, (group, parts) in dict(_distinct_merges(lowered)).items():
        fault = str(compile_error(device, group.launches) or "")
        if not fault and info.kind == "gpu" and any(part.candidate.needs for part in parts):
            fault = cached_verdict(verdict_key(info, "merged", identity), partial(_fault, lowered, group, parts))
        if fault:
            apart = {launch.code for part in parts for launch in part.launches}
            name = " + ".join(launch.code.name for launch in group.launches if launch.code not in apart)
            log.warning(
                "the merged kernel %r fails on %s, so its parts run apart: %s.", name, info.name, fault.rstrip(".")
            )
            faulty.add(identity)
    return faulty


def _distinct_merges(lowered: LoweredGraph) -> Iterator[tuple[str, tuple[LaunchGroup, list[LoweredNode]]]]:
    for segment in (lowered.body, lowered.head):
        by_code = {tuple(launch.code for launch in group.launches): group for group in segment.merged.values()}
        for group in by_code.values():
            yield lowered.device.identify(group.launches), (group, [segment.planned(node, 1) for node in group.nodes])


@dataclass(frozen=True)
class Merged(Op):
    """Stands for the nodes of a merged launch in a trial, which compares it only with other launches."""

    readers: tuple[tuple[Op, int], ...]
    """For each input: an op that reads it, and its number among that op's inputs."""

    def legal(self, index: int, values: Floats) -> Floats:
        op, number = self.readers[index]
        return op.legal(number, values)

    def compute(self, step: StepTable, *inputs: Any) -> Sequence[Floats]:
        raise TypeError("merged nodes have no definition of their own")

    def launches(self, site: Site[Any], schedule: Schedule) -> Sequence[Launch]:
        raise TypeError("merged nodes have no kernel of their own")


def _fault(lowered: LoweredGraph, group: LaunchGroup, parts: Sequence[LoweredNode]) -> str:
    """Compare a merged launch with its parts, which have been vetted. It has one row, so it runs at full size."""
    from infer.compiler.trial import Trial

    operands = {BufferRef(STEP): STEP}
    for number, part in enumerate(parts):
        for unbound, bound in zip(lowered.choices[part.site].launches, part.launches, strict=True):
            for operand, ref in zip(unbound.arguments, bound.arguments, strict=True):
                if isinstance(ref, BufferRef):
                    operands.setdefault(ref, Operand(f"{operand.name} of part {number}", operand.spec))

    results = [BufferRef(x) for node in group.nodes for x in node.outputs]
    readers = {
        operands[ref]: (node.op, number)
        for node in group.nodes
        for number, ref in enumerate(map(BufferRef, node.inputs))
        if ref in operands and ref not in results
    }
    written = [argument for launch in group.launches for argument in launch.arguments]
    outputs = [operands[ref] for ref in results if ref in written]
    site = Site(Merged(tuple(readers.values())), readers, outputs, 1, lowered.settings)
    trial = Trial(site, merged=[node.op for node in group.nodes])

    merged = [bind(launch, BufferRef, operands.__getitem__) for launch in group.launches]
    apart = [bind(launch, BufferRef, operands.__getitem__) for part in parts for launch in part.launches]
    return disagreement(trial, lowered.device, merged, apart)
