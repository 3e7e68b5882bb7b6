"""Mixes of weight formats, such as Q4_K_M: which format each matrix of a model gets when it is quantised."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

Role = Literal["embedding", "head", "query", "key", "value", "attention_output", "gate", "up", "down", "other"]
"""What a matrix does. A table that is tied to the head, and any other matrix of high precision, is a `head`."""


@dataclass(frozen=True)
class MatrixSite:
    """Where a matrix lies in its model. This is all that the rules of a mix know of it."""

    role: Role
    layer: int = 0
    """Its layer's number, counting only the layers that have a matrix with this role."""
    layers: int = 1
    """How many layers have a matrix with this role."""
    is_expert: bool = False
    """Whether it is a stack of routed experts."""
    experts: int = 0
    """How many routed experts a layer of the model has."""
    gqa: int = 1
    """How many query heads of the model share a KV head."""
    has_imatrix: bool = False
    """Whether the model is quantised with an importance matrix."""


@dataclass(frozen=True)
class MixRule:
    """Asks for a format for the matrices that have one of some roles, or any role, and that meet a condition."""

    format: str
    roles: Collection[Role] | None = None
    when: Callable[[MatrixSite], bool] = lambda site: True
    narrows: bool = False
    """Whether the format takes the place of the mix's base, and so counts even if it is narrower."""

    def matches(self, site: MatrixSite) -> bool:
        return (self.roles is None or site.role in self.roles) and self.when(site)


@dataclass(frozen=True)
class FormatMix:
    """A name for `--format`. A matrix gets the widest of the base format and those of the rules that match it."""

    PLAIN: ClassVar[str] = "plain"
    """The name of the one mix with no base. A format that has no mix of its own name becomes the base of that one."""

    name: str
    base: str | None
    rules: Sequence[MixRule] = ()
    file_type: int | None = None
    """GGUF's `general.file_type`. By default it is that of the base."""
    fallbacks: Mapping[str, str] = field(default_factory=dict)
    """For a format, the one to take where its blocks do not divide a matrix's rows."""
    last_resorts: Sequence[str] = ()
    """Formats for rows that no fallback fits, from the narrowest: the first that fits and is no narrower is taken. By
    default they are those of the plain mix."""
