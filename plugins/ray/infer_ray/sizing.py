"""How many CPUs a replica gets, if nobody has said."""

from __future__ import annotations

from collections.abc import Sequence


def even_share(free: Sequence[int], processes: int) -> int:
    """The most CPUs that each process can have on one node, given those that are free on each. At least one."""
    fitting = (share for share in range(max(free, default=0), 1, -1) if sum(n // share for n in free) >= processes)
    return next(fitting, 1)
