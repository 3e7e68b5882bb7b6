"""Kernel candidates, which are the ways that a device can run an op, and the launches that they plan."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from infer.lang import Schedule
from infer.tensor import Spec, Table

if TYPE_CHECKING:
    from infer.ops import Op
    from infer.settings import Settings

__all__ = ["STEP", "Candidate", "Launch", "Operand", "Operands", "PerRows", "Site", "portable"]

T = TypeVar("T")
OpT = TypeVar("OpT", bound="Op", covariant=True)
SpecT = TypeVar("SpecT", bound=Spec, covariant=True)


@dataclass(frozen=True)
class Operand(Generic[SpecT]):
    """A placeholder for a buffer in a launch. A candidate gets temporary memory by making one with a `Scratch` spec."""

    name: str
    spec: SpecT

    def __hash__(self) -> int:
        return hash(self.name)  # It is looked up among those of one site, whose names differ.


STEP = Operand("step", Table())


class Operands(tuple[T, ...]):
    """The inputs or the outputs of an op, in order, and by the names that the op gives them.

    An optional one that is absent is None. A name that the op has marked with `*` gives all the remaining ones.
    """

    names: tuple[str, ...] = ()

    @classmethod
    def named(cls, operands: Iterable[T], names: tuple[str, ...]) -> Operands[T]:
        result = cls(operands)
        result.names = names
        return result

    def __getattr__(self, name: str) -> Any:
        names = self.names
        if f"*{name}" in names:
            return self[names.index(f"*{name}") :]
        if name not in names:
            raise AttributeError(f"the op has no operand named {name!r}. It has: {', '.join(names) or 'no names'}.")
        index = names.index(name)
        return self[index] if index < len(self) else None


@dataclass(frozen=True, init=False)
class Site(Generic[OpT]):
    """An op with its shapes and layouts. Every layer of a model has equal sites, so each is planned once."""

    op: OpT
    inputs: Operands[Operand[Any]]
    outputs: Operands[Operand[Any]]
    max_rows: int
    """No step that runs these launches has more rows."""
    settings: Settings

    def __init__(
        self,
        op: OpT,
        inputs: Iterable[Operand[Any]],
        outputs: Iterable[Operand[Any]],
        max_rows: int,
        settings: Settings,
    ) -> None:
        inputs = Operands.named(inputs, op.input_names)
        outputs = Operands.named(outputs, op.output_names)
        vars(self).update(op=op, inputs=inputs, outputs=outputs, max_rows=max_rows, settings=settings)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """A site is looked up for every node in every bucket."""
        return hash((self.op, *(operand.spec for operand in (*self.inputs, *self.outputs)), self.max_rows))


@dataclass(frozen=True)
class PerRows:
    """An axis of a grid that has a workgroup for every `count` rows of the step.

    A device may launch as many as `max_rows` would need, so a kernel checks its row against the step table.
    """

    count: int = 1


@dataclass(frozen=True)
class Launch:
    """One run of a kernel over a grid of workgroups."""

    code: Any
    """An `infer.lang.Kernel`, or something native that the backend knows."""
    arguments: tuple[Any, ...]
    """Operands, and whatever else native code takes."""
    grid: tuple[int | PerRows, int | PerRows] = (1, 1)


@dataclass(frozen=True)
class Candidate:
    """One way to run an op on a device. The compiler uses the highest-ranked candidate that fits each site."""

    name: str
    op: type[Op] | None
    """The op that it runs, and never a subclass of that. With None it runs any, through the op's own methods."""
    plan: Callable[[Site[Any]], Sequence[Launch]]
    rank: int = 0
    """The highest rank is tried first. Portable kernels have rank 0."""
    needs: frozenset[str] = frozenset()
    """Features that the device must have. If there are any, a real GPU checks it on its first use with each driver."""
    accepts: Callable[[Site[Any]], bool] = lambda site: True
    native: bool = False
    """Whether it rests on the device's own instructions. If so, it is checked on its first use with each driver."""
    slowness: int = 1
    """Roughly how many times longer than a tiled kernel it takes for a multiply-add. It shortens submissions."""
    page_order: str = "portable"
    """The name of its layout within a KV page. All candidates that share a cache must agree on it."""
    variants: tuple[Candidate, ...] = ()
    """The same kernel on other schedules, each with a name of its own. Only `infer tune` tries them."""
    same_bits: bool = False
    """Whether this variant gives exactly its candidate's results, and so may be used under `deterministic`."""
    options: frozenset[str] = frozenset()
    """The op's options that it handles, as `Op.options_in_use` names them. It gets no site that uses another."""

    def is_written_for(self, site: Site[Any]) -> bool:
        """Whether it is for exactly this op, with these options. It may still not accept the shapes."""
        if self.op is None:
            return True
        return type(site.op) is self.op and site.op.options_in_use(site) <= self.options


def portable(schedule: Schedule, name: str = "portable", rank: int = 0, needs: Iterable[str] = ()) -> Candidate:
    """The candidate that runs any op, a plugin's too, through the kernels that the op brings."""
    return Candidate(name, None, lambda site: site.op.launches(site, schedule), rank, frozenset(needs), slowness=32)
