"""A model's chat templates, which turn messages into a prompt."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infer.errors import InferError, UsageError
from infer.text import roles
from infer.text import tool_fallback as retelling
from infer.text.dialects import Dialect
from infer.text.marker_escaping import MarkerEscaper
from infer.text.messages import Message, checked

if TYPE_CHECKING:
    from infer.text.sandbox import Template

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
"""What clients ask for as `reasoning_effort`, from the least."""

_QUESTION = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": "The last word"}
_RESERVED = ("messages", "tools", "add_generation_prompt", "self")
_FUNCTIONS = ("raise_exception", "strftime_now", "namespace", "range", "dict")


class ChatTemplates:
    """By name. Each is compiled when first used, so a broken one harms nothing else."""

    def __init__(self, model: Path, sources: Mapping[str, object], special_tokens: Mapping[str, str]) -> None:
        self._model, self._has_any = model, any(sources.values())
        self._usable = {
            name: ChatTemplate(model, source, special_tokens)
            for name, source in sources.items()
            if source and isinstance(source, str)
        }

    @property
    def sources(self) -> str:
        """The text of them all."""
        return "\n".join(template.source for template in self._usable.values())

    def __bool__(self) -> bool:
        return self._has_any

    def chosen(self, has_tools: bool) -> ChatTemplate:
        if template := self._usable.get("tool_use" if has_tools and "tool_use" in self._usable else "default"):
            return template
        raise InferError(
            f"{self._model} has {'no usable default chat template' if self else 'no chat template'}. Use raw "
            "completion (generate, or --raw on the command line), or an instruction-tuned version of the model."
        )


@dataclass(frozen=True)
class RenderedChat:
    """A prompt, with seals on what came from the caller."""

    history: str
    """What a next turn will start with, whatever the template does to this reply."""
    opening: str = ""
    """What the template opens the reply with."""
    prefill: str = ""
    """The start of the reply, where the caller gives it."""

    @property
    def text(self) -> str:
        return self.history + self.opening + self.prefill


class ChatTemplate:
    """One template, and what it takes to get any conversation through it."""

    def __init__(self, model: Path, source: str, special_tokens: Mapping[str, str]) -> None:
        self._model, self.source, self._special_tokens = model, source, special_tokens
        self.dialect = Dialect.of(source)

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any], shield: MarkerEscaper) -> RenderedChat:
        try:
            messages = checked(messages, self.source, shield, self.dialect)
            variables = self._with_known_effort(shield.sealed(variables))
        except RecursionError:
            raise UsageError("the messages or the template's variables are nested too deeply. Flatten them.") from None
        *earlier, last = messages
        is_prefill = last["role"] == "assistant" and last.get("prefix") is True
        if is_prefill and "tool_calls" not in last and variables["add_generation_prompt"]:
            return self._continued(earlier or [{"role": "user", "content": ""}], last, variables, shield)
        return self._rendered(messages, variables)

    def _continued(
        self, earlier: Sequence[Message], last: Message, variables: Mapping[str, Any], shield: MarkerEscaper
    ) -> RenderedChat:
        """A prefill is the start of the answer, unless it has reasoning or the template is sure to open a block."""
        thinking = self.dialect.thinking
        prefill: str = last["content"]
        if thinking is None:
            return replace(self._rendered(earlier, variables), prefill=prefill)
        if thinking.closing not in prefill:  # It may close the block that the template opens.
            prefill = prefill.replace(shield.sealed(thinking.closing), thinking.closing, 1)
        if "reasoning" in last and not prefill.lstrip().startswith(thinking.opening):
            answer = f"\n{thinking.closing}{thinking.gap}{prefill}" if prefill else ""
            prefill = f"{thinking.opening}\n{last['reasoning']}{answer}"
        has_block = prefill.lstrip().startswith(thinking.opening)
        has_reasoning = has_block or thinking.closing in prefill
        rendered = self._rendered(earlier, variables)
        if prefill and rendered.text.rstrip().endswith(thinking.closing if has_reasoning else thinking.opening):
            rendered = self._rendered(earlier, {"enable_thinking": has_reasoning, **variables})
        if has_block and rendered.text.rstrip().endswith(thinking.opening):
            prefill = prefill.lstrip().removeprefix(thinking.opening)
            prefill = prefill.removeprefix("\n") if rendered.text.endswith("\n") else prefill
        return replace(rendered, prefill=prefill)

    def _rendered(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> RenderedChat:
        tools = variables.get("tools")
        if tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            messages = retelling.retold(messages, tools, self._skills, self.dialect.calling)
        brief = {**variables, "tools": tools[:1]} if isinstance(tools, list) else variables
        messages = roles.arranged(messages, self.dialect.calling, lambda tagged: self._run(tagged, brief))
        text = self._run(messages, variables)
        opening, end_of_turn = self._turn_markup(brief) if variables["add_generation_prompt"] else ("", "")
        if end_of_turn and text.endswith(end_of_turn):
            return RenderedChat(text, opening)  # Gemma 4's template opens no reply after a turn with text and results.
        return RenderedChat(text.removesuffix(opening), opening if text.endswith(opening) else "")

    def _turn_markup(self, variables: Mapping[str, Any]) -> tuple[str, str]:
        """What the template opens a reply with, and what it ends one with. Each is empty if it is unknown."""
        closed = {**variables, "add_generation_prompt": False}
        try:
            before = self._run([_QUESTION], closed)
            opened = self._run([_QUESTION], variables)
            answered = self._run([_QUESTION, _ANSWER], closed)
        except InferError:
            return "", ""
        opening = opened.removeprefix(before) if opened.startswith(before) else ""
        _, found, end = answered.rpartition(_ANSWER["content"])
        return opening, end if found and end.strip() and not opened.endswith(end) else ""

    def _with_known_effort(self, variables: Mapping[str, Any]) -> Mapping[str, Any]:
        """A `reasoning_effort` that the template refuses becomes the nearest that it takes, or the higher of two."""
        asked = variables.get("reasoning_effort")
        if asked not in EFFORTS or not self._efforts:
            return variables
        nearest = min(reversed(self._efforts), key=lambda effort: abs(EFFORTS.index(effort) - EFFORTS.index(asked)))
        return {**variables, "reasoning_effort": nearest}

    @functools.cached_property
    def _efforts(self) -> list[str]:
        taken = []
        for effort in EFFORTS:
            with suppress(InferError):
                variables = {"add_generation_prompt": True, "enable_thinking": True, "reasoning_effort": effort}
                self._run([_QUESTION], variables)
                taken.append(effort)
        return taken

    def _run(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        defaults = {"tools": None, "documents": None, **self._special_tokens}
        return self._compiled.render({**defaults, **variables, "messages": messages})

    @functools.cached_property
    def _compiled(self) -> Template:
        from infer.text.sandbox import Template

        return Template(self.source, self._model)

    @functools.cached_property
    def _skills(self) -> retelling.TemplateFeatures:
        return retelling.TemplateFeatures.probed(self._run)


def checked_variables(variables: object) -> dict[str, Any]:
    """A user's `template_variables`, which only add to what the template is given."""
    if variables is None:
        return {}
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise UsageError(
            f'template_variables cannot be {variables!r:.80}. Give a mapping, such as {{"enable_thinking": False}}.'
        )
    for name in variables:
        if name in (*_RESERVED, *_FUNCTIONS) or name.endswith("_token"):
            raise UsageError(f"template_variables cannot set {name!r}, which the chat itself gives. Leave it out.")
    return dict(variables)
