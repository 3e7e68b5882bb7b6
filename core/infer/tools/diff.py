"""Where a run parts from a baseline.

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
from infer.runtime.program import Stop
from infer.settings import Settings
from infer.tools.saved_states import Baseline, baseline_of

Side = Literal["run", "baseline", "both"]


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
    not_finite: Side | None

    def exceeds(self, tolerance: float) -> bool:
        return self.not_finite is not None or self.error > tolerance


def usual_tolerance(*sides: Settings) -> float:
    """What the rounding of activations stays under, in one op. That of 4-bit weights or keys does not."""
    return 1e-3 if all(side.activations == side.kv_dtype == "f32" for side in sides) else 0.1


def record(engine: Engine, prompt: Prompt, decode: int) -> Baseline:
    """Every stage of a model that was loaded unfused."""
    return baseline_of(probe(engine, prompt, "*", decode=decode))


def compare(engine: Engine, prompt: Prompt, baseline: Baseline, decode: int) -> list[Gap]:
    """In the order that they run, for the stages that both have."""
    program, stages = engine.local, engine.local.partitioned.stages
    gaps, usual = dict[str, Gap](), dict[str, float]()

    def visit(stop: Stop, at: Positions) -> None:
        stop.run()
        site = stop.planned.site
        for output in stop.node.outputs:
            if (stage := stages.get(output)) is None or stage.name not in baseline:
                continue
            positions, known = baseline[stage.name]
            common, ours, theirs = np.intersect1d(at, positions, return_indices=True)
            if not common.size:
                continue
            if stage.name not in usual:
                usual[stage.name] = float(np.median(_lengths(_comparable(site, known, np.isfinite(known)))))
            values = program.read(output, stop.rows).copy()
            row, error, not_finite = _worst(site, values[ours], known[theirs], usual[stage.name])
            names = type(site.op).__name__, stop.planned.candidate.name
            gap = Gap(stage.name, stage.layer, *names, int(common[row]), error, not_finite)
            gaps[stage.name] = max(gaps.get(stage.name, gap), gap, key=_severity)
            values[ours] = known[theirs]
            program.write(output, values)

    walk(engine, prompt, visit, decode=decode, first_wanted=min(int(rows[0]) for rows, _ in baseline.values()))
    if not gaps:
        raise InferError("each saved stage is inside a fused kernel, so nothing can be compared. Leave out --fuse.")
    order = {stage.name: n for n, stage in enumerate(map(stages.get, program.partitioned.maker)) if stage}
    return sorted(gaps.values(), key=lambda gap: order[gap.stage])


def _severity(gap: Gap) -> tuple[bool, float]:
    """Of rows that are not finite, the first counts."""
    return gap.not_finite is not None, -gap.position if gap.not_finite else gap.error


def _comparable(site: Site[Op], rows: Values, sound: NDArray[np.bool_]) -> Values:
    return site.op.comparable(site, np.where(sound, rows, 0))


def _lengths(rows: Values) -> Values:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64)))


def _worst(site: Site[Op], ours: Values, theirs: Values, usual: float) -> tuple[int, float, Side | None]:
    sound = np.isfinite(ours) & np.isfinite(theirs)
    a, b = (_comparable(site, side, sound) for side in (ours, theirs))
    errors = _lengths(np.subtract(a, b, dtype=np.float64)) / np.maximum(_lengths(b), max(usual, 1e-30))
    if sound.all():
        return int(errors.argmax()), float(errors.max()), None
    row = int(sound.all(axis=1).argmin())
    in_ours, in_theirs = (not np.isfinite(side[row]).all() for side in (ours, theirs))
    return row, float(errors[row]), "both" if in_ours and in_theirs else "run" if in_ours else "baseline"
