"""The values at named stages of a forward."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

import numpy as np
from numpy.typing import NDArray

from infer.compiler.partitioning import PartitionedGraph
from infer.engine.engine import Engine
from infer.errors import InferError, UsageError, format_bytes, unknown
from infer.graph.ir import Activation
from infer.graph.names import ActivationName
from infer.host import memory_size
from infer.model.prompts import Prompt
from infer.model.selection import Selection, selected
from infer.model.stepping import Positions, walk
from infer.runtime.program import Breakpoint
from infer.user_files import replacing

Values = NDArray[np.float32]
_USUAL = ("embedding", "output", "logits", "pooled")


class Probe(Mapping[str, Values]):
    """For each stage, in the order of the forward, float32 [positions, dimensions]."""

    def __init__(self, token_ids: Iterable[int], positions: Iterable[int], values: Mapping[str, Values]) -> None:
        self.token_ids = list(token_ids)
        self.positions = list(positions)
        self._values = values

    def __getitem__(self, stage: str) -> Values:
        return self._values[stage]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def statistics(self) -> dict[str, dict[str, float | None]]:
        """`mean`, `rms`, `min` and `max` of each stage's finite values, and counts of `nan` and `inf`."""
        return {stage: _statistics(values) for stage, values in self.items()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """As `.npz`: an array for each stage, with `input_ids` and `positions`."""
        arrays = {**self, "input_ids": np.array(self.token_ids), "positions": np.array(self.positions)}
        with replacing(path) as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]


def probe(
    engine: Engine,
    prompt: Prompt,
    stages: str | Iterable[str] | None = None,
    layers: Selection = None,
    tokens: Selection = None,
    dims: Selection = None,
    decode: int = 0,
) -> Probe:
    if not prompt.ids:
        raise UsageError("the prompt is empty, so there is nothing to look at. Give some text.")
    partitioned = engine.local.partitioned
    wanted = matching(partitioned, stages, layers)
    positions = np.unique(selected("tokens", tokens, len(prompt.ids)))
    columns = {each: selected(f"dims, for {stage.name},", dims, each.width) for each, stage in wanted.items()}
    head = {output for node in partitioned.segments["head"] for output in node.outputs}
    pooled = head if engine.has_pooling else set()  # These have one row, whichever tokens are selected.
    needed = 4 * len(positions) * sum(map(len, columns.values()))
    if needed > (memory_size() or 2**62) // 2:
        raise InferError(f"these values would take {format_bytes(needed)}. Use fewer tokens, or fewer stages.")
    values = {each: np.empty((1 if each in pooled else len(positions), len(columns[each])), "f4") for each in wanted}

    def visit(stop: Breakpoint, at: Positions) -> None:
        stop.run()
        for output in filter(values.__contains__, stop.node.outputs):
            _, rows, places = np.intersect1d(at, at if output in pooled else positions, return_indices=True)
            values[output][places] = engine.local.read(output, stop.rows)[np.ix_(rows, columns[output])]

    walk(engine, prompt, visit, decode=decode, first_wanted=int(positions[0]) if head & wanted.keys() else 2**62)
    return Probe(prompt.ids, positions.tolist(), {stage.name: values[each] for each, stage in wanted.items()})


def matching(
    partitioned: PartitionedGraph, patterns: str | Iterable[str] | None, layers: Selection
) -> dict[Activation, ActivationName]:
    """A pattern is matched against a stage's whole name, and against its name within its layer."""
    stages = partitioned.stages
    if partitioned.traced_graph.hidden:  # The nodes that fill a multi-token head's cache are no part of the forward.
        forward = {output for node in partitioned.traced_graph.nodes_for_result() for output in node.outputs}
        stages = {activation: stage for activation, stage in stages.items() if activation in forward}
    if patterns is None:
        found = {stage for stage in stages.values() if stage.role in _USUAL}
    else:
        found = {stage for pattern in _listed(patterns) for stage in _matches(pattern, stages.values())}
    if layers is not None:
        count = 1 + max(stage.layer or 0 for stage in stages.values())
        kept = {None, *selected("layers", layers, count).tolist()}
        found = {stage for stage in found if stage.layer in kept}
        if not found:
            raise UsageError("those layers have none of those stages. Choose other layers.")
    wanted = {activation: stage for activation, stage in stages.items() if stage in found}
    hidden = [stage.name for activation, stage in wanted.items() if activation not in partitioned.producer]
    if hidden:
        raise UsageError(f"{hidden[0]} is inside a fused kernel. Load the model with fuse=False, or use --no-fuse.")
    return wanted


def _listed(patterns: object) -> list[str]:
    listed = [patterns] if isinstance(patterns, str) or not isinstance(patterns, Iterable) else list(patterns)
    if not listed or not all(isinstance(pattern, str) for pattern in listed):
        raise UsageError(f"stages cannot be {patterns!r:.80}: it should be names, such as ['output', 'logits'].")
    return [pattern.strip() for text in listed for pattern in str(text).split(",")]


def _matches(pattern: str, stages: Iterable[ActivationName]) -> list[ActivationName]:
    stages = list(stages)
    found = [stage for stage in stages if fnmatchcase(stage.name, pattern) or fnmatchcase(stage.role, pattern)]
    if found:
        return found
    raise unknown("stage", pattern, {stage.role for stage in stages})


def _statistics(values: Values) -> dict[str, float | None]:
    """A block at a time, as logits may take most of the memory."""
    count = nans = 0
    total = squares = 0.0
    least = math.inf
    most = -math.inf
    for block in np.array_split(values.reshape(-1), values.size // 2**20 + 1):
        finite = block[np.isfinite(block)].astype(np.float64)
        count += finite.size
        total += float(finite.sum())
        squares += float(finite @ finite)
        least = float(finite.min(initial=least))
        most = float(finite.max(initial=most))
        nans += int(np.isnan(block).sum())
    measures = (total / count, (squares / count) ** 0.5, least, most) if count else (None,) * 4
    named = zip(("mean", "rms", "min", "max"), measures, strict=True)
    return {**dict(named), "nan": nans, "inf": values.size - count - nans}
