"""Anthropic's `context_management`, which asks the server to shorten a chat."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from infer import Tokenizer
from infer_server.bodies import Items, Shape, Unused
from infer_server.problems import Json, Problem


class Kept(Shape):
    type: Literal["all", "thinking_turns"]
    value: int = Field(1, ge=1)


class ClearThinking(Shape):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | Kept = "all"
    """By default it is left to the template, which knows what its model was trained on."""

    def apply(self, chat: Sequence[Json]) -> list[str]:
        """Takes the reasoning out of all but the last turns that have some, and returns that of each."""
        turns: list[list[Json]] = [[]]
        for message in chat:
            if message["role"] == "user":
                turns.append([])
            elif "reasoning_content" in message:
                turns[-1].append(message)
        if self.keep == "all" or self.keep.type == "all":
            return []
        cleared = list(filter(None, turns))[: -self.keep.value]
        return ["".join(message.pop("reasoning_content") for message in turn) for turn in cleared]


class Trigger(Shape):
    type: Literal["input_tokens", "tool_uses"]
    value: int


class TriggeredEdit(Shape):
    """It is never made. Until a chat reaches its trigger, that makes no difference."""

    type: Literal["clear_tool_uses_20250919", "compact_20260112"]
    trigger: Trigger | None = None
    keep: Unused = None
    clear_at_least: Unused = None
    clear_tool_inputs: Unused = None
    exclude_tools: Unused = None
    instructions: Unused = None
    pause_after_compaction: Unused = None

    def is_due(self, chat: Sequence[Json], prompt_tokens: int) -> bool:
        if self.trigger is None:
            return prompt_tokens > (150_000 if self.type.startswith("compact") else 100_000)
        uses = sum(len(message.get("tool_calls", ())) for message in chat)
        return (prompt_tokens if self.trigger.type == "input_tokens" else uses) > self.trigger.value


class ContextManagement(Shape):
    edits: Items[Annotated[ClearThinking | TriggeredEdit, Field(discriminator="type")]] = Field([])

    def apply(self, chat: Sequence[Json], tokenizer: Tokenizer) -> list[Json]:
        """Changes the messages, and returns the API's report of the edits that had an effect."""
        applied = []
        for edit in self.edits:
            cleared = edit.apply(chat) if isinstance(edit, ClearThinking) else []
            if cleared:
                tokens = sum(map(tokenizer.count_roughly, cleared))
                applied.append(
                    {"type": edit.type, "cleared_thinking_turns": len(cleared), "cleared_input_tokens": tokens}
                )
        return applied

    def refuse_due_edits(self, chat: Sequence[Json], prompt_tokens: int) -> None:
        for index, edit in enumerate(self.edits):
            if isinstance(edit, TriggeredEdit) and edit.is_due(chat, prompt_tokens):
                where = f"context_management.edits[{index}]"
                raise Problem(400, f"{where} is due, and {edit.type} is not supported. Shorten the chat.", param=where)
