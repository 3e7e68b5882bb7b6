"""What the schemas of one request may cost."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from infer.errors import UsageError

MAX_CHARACTERS = 4 << 20
MAX_VALUES = 100_000
MAX_NESTING = 128
MAX_PATTERN = 20_000
MAX_STEPS = 2_000_000
MAX_SYMBOLS = 150_000
"""In all the rules of a grammar."""
MAX_RULE_DEPTH = 500
"""llguidance compiles a rule inside the rule that first names it, on the stack of the thread that asked."""
MAX_COUNTED = 2_000
"""An object's optional properties, times the number of them that `minProperties` or `maxProperties` has to count."""
MAX_COUNT = 1 << 30
"""llguidance counts repeats in 32 bits, and no reply is this long."""


class SchemaError(UsageError):
    """Why a constraint cannot be enforced. The message is a clause, for the caller to put in a sentence."""


class Budget:
    """Bounds the work on schemas that are small and yet multiply out. A step is about two microseconds."""

    def __init__(self) -> None:
        self._steps = 0

    def spend(self, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise SchemaError(f"its unions and patterns take more than the limit of {MAX_STEPS:,} steps to compile")

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Charges for work inside llguidance, which does not say how much it did, by this thread's processor time."""
        start = time.thread_time()
        yield
        self.spend(int((time.thread_time() - start) / 2e-6))


def check_size(schemas: Iterable[object]) -> None:
    """Stops as soon as a limit is passed, so that a refusal is quick whatever the size."""
    level = list(schemas)
    values = 0
    characters = 0
    for _ in range(MAX_NESTING):
        below: list[object] = []
        for value in level:
            if isinstance(value, str):
                characters += len(value)
            elif isinstance(value, dict | list):
                values += len(value)
                if values > MAX_VALUES:
                    raise SchemaError(f"it has more than the limit of {MAX_VALUES:,} values")
                below += [*value, *value.values()] if isinstance(value, dict) else value
        if characters > MAX_CHARACTERS:
            raise SchemaError(f"it has more than the limit of {MAX_CHARACTERS:,} characters")
        level = below
    if level:
        raise SchemaError(f"it is nested more than the limit of {MAX_NESTING} deep")
