"""Runs each of a program's kernels once. Some drivers compile a kernel only when it is first launched."""

from __future__ import annotations

from infer.engine.engine import Engine, Feed


def warm_up(engine: Engine) -> None:
    """A step for each bucket, with as few rows as reach it."""
    lowered = engine.program.lowered
    counts = {1, *(rows + 1 for segment in (lowered.body, lowered.head) for rows in list(segment.plans)[:-1])}
    for count in (count for count in sorted(counts) if count <= min(engine.room(0), engine.context)):
        wanted = 1 if lowered.graph.pools else min(count, lowered.head.max_rows)
        with engine.turn(), engine.sequence() as table, engine.step([Feed(table, [0] * count, wanted)]):
            pass
    if lowered.copies.nodes and not lowered.graph.pools:
        with engine.turn():
            engine.copy([(len(lowered.graph.windows), 0, 0)])  # No cache is of this kind, so nothing moves.
            engine.program.wait()
