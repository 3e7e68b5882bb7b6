"""Moves prefetches to the start of a kernel, where they overlap whatever it must wait for."""

from collections.abc import Sequence

from infer.lang.ir import If, Let, Statement, walk
from infer.lang.kernel import Kernel


def hoist_prefetches(k: Kernel) -> None:
    """Put what has been traced of a kernel's prefetches before its loads, if they depend on none."""
    early = leading_prefetches(k.body)
    k.body[:] = [*early, *(statement for statement in k.body if statement not in early)]


def leading_prefetches(body: Sequence[Statement]) -> list[Statement]:
    """The statements up to the last prefetch that need nothing from memory and do nothing else to it."""
    known: set[Let] = set()

    def is_independent(statement: Statement) -> bool:
        match statement:
            case Let(op=op, args=arguments, memory=memory) if memory is None or op == "prefetch":
                if known.issuperset(each for each in arguments if isinstance(each, Let)):
                    known.add(statement)
                return statement in known
            case If(condition, inner):
                return (condition in known or not isinstance(condition, Let)) and all(map(is_independent, inner))
        return False

    early = list(filter(is_independent, body))
    while early and not any(isinstance(each, Let) and each.op == "prefetch" for each in walk(early[-1:])):
        early.pop()
    return early
