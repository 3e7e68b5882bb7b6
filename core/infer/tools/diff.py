"""Finds the ops whose results differ from a baseline's.

After each node, its results are measured against the baseline's and then replaced by them. So every op is judged on
the baseline's inputs: rounding does not add up from layer to layer, and a fault shows only where it is.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from infer.engine.engine import Engine
from infer.errors import InferError
from infer.kernels import Site
from infer.model.probe import Values, probe
from infer.model.prompts import Prompt
from infer.model.stepping import Positions, walk
from infer.ops import Op
from infer.runtime.program import Breakpoint
from infer.settings import Settings
from infer.tools.saved_states import Baseline

Side = Literal["run", "baseline", "both"]


@dataclass(frozen=True)
class StageDiff:
    """How far a stage is from the baseline, at the token where it is worst."""

    stage: str
    layer: int | None
    op: str
    kernel: str
    position: int
    error: float
    """The length of the difference over that of the baseline's row, or of its median row if that is longer: a row
    that nearly cancels, as the values of an attention sink do, is all rounding. Only finite values count."""
    not_finite: Side | None

    def exceeds(self, tolerance: float) -> bool:
        return self.not_finite is not None or self.error > tolerance


def usual_tolerance(*sides: Settings) -> float:
    """A bound on one op's error from rounding activations. The error of 4-bit weights or keys exceeds it."""
    return 1e-3 if all(side.activations == side.kv_dtype == "f32" for side in sides) else 0.1


def record(engine: Engine, prompt: Prompt, decode: int) -> Baseline:
    """Record every stage of a model that was loaded unfused. A pooled stage's one row counts as the last token's."""
    found = probe(engine, prompt, "*", decode=decode)
    positions = np.array(found.positions, np.intp)
    last = np.array([len(found.token_ids) - 1], np.intp)
    return {name: (positions if len(rows) == len(positions) else last, rows) for name, rows in found.items()}


def compare(engine: Engine, prompt: Prompt, baseline: Baseline, decode: int) -> list[StageDiff]:
    """Compare the stages that both the model and the baseline have, in the order that they run."""
    program = engine.local
    stages = program.partitioned.stages
    diffs: dict[str, StageDiff] = {}
    median_norms: dict[str, float] = {}

    def visit(stop: Breakpoint, at: Positions) -> None:
        stop.run()
        site = stop.planned.site
        for output in stop.node.outputs:
            stage = stages.get(output)
            if stage is None or stage.name not in baseline:
                continue
            positions, known = baseline[stage.name]
            common, ours, theirs = np.intersect1d(at, positions, return_indices=True)
            if not common.size:
                continue
            if stage.name not in median_norms:
                median_norms[stage.name] = float(np.median(_norms(_comparable(site, known, np.isfinite(known)))))
            values = program.read(output, stop.rows).copy()
            row, error, not_finite = _worst(site, values[ours], known[theirs], median_norms[stage.name])
            names = type(site.op).__name__, stop.planned.candidate.name
            diff = StageDiff(stage.name, stage.layer, *names, int(common[row]), error, not_finite)
            diffs[stage.name] = max(diffs.get(stage.name, diff), diff, key=_severity)
            values[ours] = known[theirs]
            program.write(output, values)

    walk(engine, prompt, visit, decode=decode, first_wanted=min(int(rows[0]) for rows, _ in baseline.values()))
    if not diffs:
        raise InferError("each saved stage is inside a fused kernel, so nothing can be compared. Leave out --fuse.")
    order = {stage.name: n for n, stage in enumerate(map(stages.get, program.partitioned.producer)) if stage}
    return sorted(diffs.values(), key=lambda diff: order[diff.stage])


def _severity(diff: StageDiff) -> tuple[bool, float]:
    """Of rows that are not finite, the first counts."""
    return diff.not_finite is not None, -diff.position if diff.not_finite else diff.error


def _comparable(site: Site[Op], rows: Values, finite: NDArray[np.bool_]) -> Values:
    return site.op.comparable(site, np.where(finite, rows, 0))


def _norms(rows: Values) -> Values:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64)))


def _worst(site: Site[Op], ours: Values, theirs: Values, median_norm: float) -> tuple[int, float, Side | None]:
    """Return the worst row, its error, and the side on which it is not finite, if any."""
    finite = np.isfinite(ours) & np.isfinite(theirs)
    a, b = (_comparable(site, side, finite) for side in (ours, theirs))
    errors = _norms(np.subtract(a, b, dtype=np.float64)) / np.maximum(_norms(b), max(median_norm, 1e-30))
    if finite.all():
        return int(errors.argmax()), float(errors.max()), None
    row = int(finite.all(axis=1).argmin())
    in_ours, in_theirs = (not np.isfinite(side[row]).all() for side in (ours, theirs))
    return row, float(errors[row]), "both" if in_ours and in_theirs else "run" if in_ours else "baseline"
