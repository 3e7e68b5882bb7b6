"""How a model marks its reasoning and its tool calls, as its chat template shows."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from infer.text import calls
from infer.text.calls import Call
from infer.text.literals import GEMMA_QUOTE


@dataclass(frozen=True)
class Thinking:
    opening: str
    closing: str
    gap: str = ""
    """Between the block and the answer."""


@dataclass(frozen=True)
class Calling:
    opening: str
    """With none, a call is a JSON object in place of the answer."""
    closing: str
    starts: tuple[str, ...] = ("{",)
    """What a call begins with, by which it is found when the model has left out the opening marker."""
    writer: Callable[[Call], str] = calls.write_json
    """For a template that does not write earlier calls itself."""
    padding: str = ""
    """Inside the markers, and between calls."""
    other_markers: tuple[str, ...] = ()
    handover: str | None = None
    """A token with which the model waits for results, in place of ending its turn."""
    arguments_key: str = "arguments"

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opening, self.closing, *self.other_markers)))

    def write(self, call: Call) -> str:
        return self.padding.join((self.opening, self.writer(call), self.closing))


PYTHON_TAG = "<|python_tag|>"

HERMES = Calling("<tool_call>", "</tool_call>", padding="\n")
TAGS = Calling("<tool_call>", "</tool_call>", (calls.FUNCTION_TAG, "{"), padding="\n")
PYTHON = Calling("<|tool_call_start|>", "<|tool_call_end|>", ("[",), calls.write_python)
GEMMA = Calling(
    "<|tool_call>", "<tool_call|>", (calls.GEMMA_CALL,), other_markers=(GEMMA_QUOTE,), handover="<|tool_response>"
)
BARE = Calling("", "", (PYTHON_TAG, "{"), other_markers=(PYTHON_TAG,), arguments_key="parameters")

KNOWN_MARKERS = frozenset(("<think>", "</think>", *HERMES.markers, "<tool_response>", "</tool_response>"))
"""Vocabularies have these even where the template does not name them."""

_SIGNS = (
    (GEMMA, ("<|tool_call>",)),
    (TAGS, ("<tool_call>", "<function=", "<parameter=")),
    (HERMES, ("<tool_call>",)),
    (PYTHON, ("<|tool_call_start|>",)),
    (PYTHON, ("List of tools: ",)),
    (BARE, ("<|start_header_id|>", '"parameters":')),
)


@dataclass(frozen=True)
class Dialect:
    thinking: Thinking | None = None
    calling: Calling = HERMES

    @classmethod
    def of(cls, template: str) -> Dialect:
        calling = next((calling for calling, signs in _SIGNS if all(sign in template for sign in signs)), HERMES)
        if "<|channel>" in template:
            return cls(Thinking("<|channel>thought", "<channel|>"), calling)
        if re.search("</?think>", template):
            gap = "\n\n" if re.search(r"</think>(\\n|\n){2}", template) else ""
            return cls(Thinking("<think>", "</think>", gap), calling)
        return cls(None, calling)

    @property
    def thinking_markers(self) -> tuple[str, ...]:
        """What may be a token of its own: `<|channel>`, and not the name that follows it."""
        thinking = self.thinking
        return (thinking.opening[: thinking.opening.index(">") + 1], thinking.closing) if thinking else ()
