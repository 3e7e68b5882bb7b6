"""Runs each of a program's kernels once. Some drivers compile a kernel only when it is first launched."""

from __future__ import annotations

from infer.engine.engine import BatchEntry, Engine


def warm_up(engine: Engine, adapter: int = 0) -> None:
    """A step for each bucket, with as few rows as reach it."""
    capacity = engine.programs[adapter].capacity
    counts = {1, *(rows + 1 for rows in (*capacity.body_buckets[:-1], *capacity.head_buckets[:-1]))}
    for count in (count for count in sorted(counts) if count <= min(engine.token_budget(0), engine.context)):
        wanted = 1 if engine.has_pooling else min(count, capacity.head_buckets[-1])
        with engine.locked(), engine.sequence() as table:
            entry = BatchEntry(table, [0] * count, wanted, adapter=adapter)
            with engine.step([entry]):
                pass
    if capacity.unit_bytes and not engine.has_pooling:
        with engine.locked():
            engine.copy([(len(engine.program.graph.windows), 0, 0)])  # No cache is of this kind, so nothing moves.
            engine.program.wait()
