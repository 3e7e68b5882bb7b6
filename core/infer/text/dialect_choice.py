"""Chooses a chat template's dialects among the installed ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from infer.errors import InferError
from infer.text.dialects import Call, CallDialect, ChannelDialect, Dialect, ReasoningDialect

D = TypeVar("D", bound=Dialect)

JSON_CALLS = CallDialect(
    name="json", recognises=lambda template: False, opening="<tool_call>", closing="</tool_call>", padding="\n"
)
"""The notation that a model is asked to use when its template has none that is known."""
EXAMPLE_CALL = Call("function_name", {"parameter": "value"})


@dataclass(frozen=True)
class TemplateDialects:
    """How the model of one chat template writes its reasoning and its calls."""

    reasoning: ReasoningDialect | None
    calling: CallDialect
    is_recognised: bool
    """Whether the template's own notation for calls is known, and not just the fallback."""
    channels: ChannelDialect | None = None
    """If there is one, the reply is read by it alone."""

    @property
    def end_tokens(self) -> tuple[str, ...]:
        """The tokens that end a reply, besides those that the model's files declare."""
        return self.channels.end_tokens if self.channels else tuple(filter(None, [self.calling.end_token]))

    @property
    def inner_tokens(self) -> tuple[str, ...]:
        """The tokens that never end a reply, even if the model's files declare that they do."""
        return self.channels.markers if self.channels else ()

    @classmethod
    def choose(cls, template: str, installed: Sequence[Dialect]) -> TemplateDialects:
        own = _best(CallDialect, template, installed)
        channels = _best(ChannelDialect, template, installed)
        if channels and (own is None or channels.rank >= own.rank):
            return cls(None, JSON_CALLS, True, channels)
        # A plugin that knows the fallback's notation also knows the mistakes that models make in it.
        general = [dialect for dialect in installed if dialect.rank < 0]
        calling = own or _best(CallDialect, JSON_CALLS.text_of(EXAMPLE_CALL), general) or JSON_CALLS
        return cls(_best(ReasoningDialect, template, installed), calling, own is not None)


def known_markers(installed: Sequence[Dialect]) -> frozenset[str]:
    """The markers of reasoning, calls and results. A vocabulary may have them though its template does not."""
    markers = {*JSON_CALLS.markers, "<tool_response>", "</tool_response>"}
    marking = (each for each in installed if isinstance(each, CallDialect | ChannelDialect | ReasoningDialect))
    return frozenset(markers.union(*(each.markers for each in marking)))


def _best(kind: type[D], template: str, installed: Sequence[Dialect]) -> D | None:
    fitting = [dialect for dialect in installed if isinstance(dialect, kind) and _recognises(dialect, template)]
    highest = max((dialect.rank for dialect in fitting), default=0)
    best = [dialect for dialect in fitting if dialect.rank == highest]
    if len(best) > 1:
        names = " and ".join(sorted(repr(dialect.name) for dialect in best))
        raise InferError(
            f"the dialects {names} recognise this chat template with the same rank, {highest}. "
            "Uninstall one of them, or give it another rank."
        )
    return best[0] if best else None


def _recognises(dialect: Dialect, template: str) -> bool:
    try:
        return dialect.recognises(template)
    except Exception as error:
        raise InferError(f"the dialect {dialect.name!r} failed: {error!r}. Mend or uninstall its plugin.") from error
