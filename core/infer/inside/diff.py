"""Where a run parts from a baseline.

After each node, its results are measured against the baseline's and then replaced by them. So every op is judged on
the baseline's inputs: rounding does not add up from layer to layer, and a fault shows only where it is.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from infer.engine.engine import Engine
from infer.errors import InferError, format_bytes
from infer.graph.program import Stop
from infer.host import memory_size
from infer.inside.probe import Values, probe
from infer.inside.saved import Baseline, baseline_of
from infer.inside.walk import Positions, walk
from infer.prompts import Prompt
from infer.settings import Settings


@dataclass(frozen=True)
class Gap:
    """The worst row of a stage."""

    stage: str
    layer: int | None
    op: str
    kernel: str
    position: int
    error: float
    """The length of the difference over that of the baseline's row, or of its median row if that is longer: a row
    that nearly cancels, as the values of an attention sink do, is all rounding. Only finite values count."""
    not_finite: Literal["run", "baseline", "both"] | None

    def exceeds(self, tolerance: float) -> bool:
        return self.not_finite is not None or self.error > tolerance


def usual_tolerance(*sides: Settings) -> float:
    """What the rounding of activations stays under, in one op. That of 4-bit weights or keys does not."""
    return 1e-3 if all(side.activations == side.kv_dtype == "f32" for side in sides) else 0.1


def record(engine: Engine, prompt: Prompt, decode: int) -> Baseline:
    """Every stage of a model that was loaded unfused."""
    needed = 8 * len(prompt.ids) * sum(activation.width for activation in engine.program.lowered.stages)
    if needed > (memory_size() or needed):
        raise InferError(f"the states of {len(prompt.ids)} tokens take {format_bytes(needed)}. Shorten the prompt.")
    return baseline_of(probe(engine, prompt, "*", decode=decode))


def compare(engine: Engine, prompt: Prompt, baseline: Baseline, decode: int) -> list[Gap]:
    """In the order that they run, for the stages that both have."""
    program, stages, gaps = engine.program, engine.program.lowered.stages, dict[str, Gap]()
    usual = {name: float(np.median(_lengths(rows))) for name, (_, rows) in baseline.items()}

    def visit(stop: Stop, at: Positions) -> None:
        stop.run()
        for output in stop.node.outputs:
            if (stage := stages.get(output)) is None or stage.name not in baseline:
                continue
            positions, known = baseline[stage.name]
            common, ours, theirs = np.intersect1d(at, positions, return_indices=True)
            if not common.size:
                continue
            values = program.read(output, stop.rows).copy()
            row, error, not_finite = _worst(values[ours], known[theirs], usual[stage.name])
            names = type(stop.node.op).__name__, program.lowered.choices[stop.planned.site].candidate.name
            gap = Gap(stage.name, stage.layer, *names, int(common[row]), error, not_finite)
            gaps[stage.name] = max(gaps.get(stage.name, gap), gap, key=_severity)
            values[ours] = known[theirs]
            program.write(output, values)

    walk(engine, prompt, visit, decode=decode, first_wanted=min(int(rows[0]) for rows, _ in baseline.values()))
    order = {stage.name: n for n, stage in enumerate(map(stages.get, program.lowered.made)) if stage}
    return sorted(gaps.values(), key=lambda gap: order[gap.stage])


def _severity(gap: Gap) -> tuple[bool, float]:
    """Of rows that are not finite, the first counts."""
    return gap.not_finite is not None, -gap.position if gap.not_finite else gap.error


def _lengths(rows: Values) -> Values:
    finite = np.where(np.isfinite(rows), rows, 0)
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", finite, finite, dtype=np.float64)))


def _worst(ours: Values, theirs: Values, usual: float) -> tuple[int, float, Literal["run", "baseline", "both"] | None]:
    sound = np.isfinite(ours) & np.isfinite(theirs)
    difference = np.subtract(*(np.where(sound, side, 0) for side in (ours, theirs)), dtype=np.float64)
    errors = _lengths(difference) / np.maximum(_lengths(theirs), max(usual, 1e-30))
    if sound.all():
        return int(errors.argmax()), float(errors.max()), None
    row = int(sound.all(axis=1).argmin())
    in_ours, in_theirs = (not np.isfinite(side[row]).all() for side in (ours, theirs))
    return row, float(errors[row]), "both" if in_ours and in_theirs else "run" if in_ours else "baseline"
