"""Anthropic's `context_management`, which asks the server to shorten a chat."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from infer import Tokenizer
from infer_server.bodies import Ignored, Items, JsonObject
from infer_server.errors import ApiError, Json


class KeptThinking(JsonObject):
    """How many of the last turns keep their thinking."""

    type: Literal["all", "thinking_turns"]
    value: int = Field(1, ge=1)


class ClearThinking(JsonObject):
    """An edit that removes the thinking from a chat's earlier turns."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | KeptThinking = "all"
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


class Trigger(JsonObject):
    """The size of a chat, in tokens or tool calls, beyond which an edit is due."""

    type: Literal["input_tokens", "tool_uses"]
    value: int


class TriggeredEdit(JsonObject):
    """An edit that this server cannot make. It is accepted until the chat reaches its trigger."""

    type: Literal["clear_tool_uses_20250919", "compact_20260112"]
    trigger: Trigger | None = None
    keep: Ignored = None
    clear_at_least: Ignored = None
    clear_tool_inputs: Ignored = None
    exclude_tools: Ignored = None
    instructions: Ignored = None
    pause_after_compaction: Ignored = None

    def is_due(self, chat: Sequence[Json], prompt_tokens: int) -> bool:
        if self.trigger is None:
            return prompt_tokens > (150_000 if self.type.startswith("compact") else 100_000)
        uses = sum(len(message.get("tool_calls", ())) for message in chat)
        return (prompt_tokens if self.trigger.type == "input_tokens" else uses) > self.trigger.value


class ContextManagement(JsonObject):
    """The edits that a request asks for."""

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
                raise ApiError(400, f"{where} is due, and {edit.type} is not supported. Shorten the chat.", param=where)
