"""A model's chat templates, which turn messages into a prompt."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infer.defaults import Defaults
from infer.errors import InferError, UsageError
from infer.text import roles
from infer.text.dialect_choice import TemplateDialects, known_markers
from infer.text.dialects import ChannelDialect, Dialect
from infer.text.marker_escaping import MarkerEscaper
from infer.text.messages import Message, normalized
from infer.text.tool_fallback import TemplateFeatures, with_tools_as_text
from infer.text.unicode import well_formed

if TYPE_CHECKING:
    from infer.text.sandbox import Template

log = logging.getLogger("infer")

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
"""What clients ask for as `reasoning_effort`, from the least to the most."""

_QUESTION = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": "The last word"}
_RESERVED = ("messages", "tools", "add_generation_prompt", "self")
_FUNCTIONS = ("raise_exception", "strftime_now", "namespace", "range", "dict")


class ChatTemplates:
    """A model's chat templates, by name. Each is compiled when first used, so a broken one harms nothing else."""

    def __init__(
        self, model: Path, sources: Mapping[str, object], special_tokens: Mapping[str, str], dialects: Sequence[Dialect]
    ) -> None:
        self._model = model
        self._special_tokens = special_tokens
        self._dialects = dialects
        self.has_any = any(sources.values())
        self.known_markers = known_markers(dialects)
        self._usable = {
            name: ChatTemplate(model, source, special_tokens, dialects)
            for name, source in sources.items()
            if source and isinstance(source, str)
        }
        self.sources = "\n".join(template.source for template in self._usable.values())

    def replaced_by(self, source: str) -> ChatTemplates:
        return ChatTemplates(self._model, {"default": source}, self._special_tokens, self._dialects)

    def chosen(self, has_tools: bool) -> ChatTemplate:
        name = "tool_use" if has_tools and "tool_use" in self._usable else "default"
        if name in self._usable:
            return self._usable[name]
        raise InferError(
            f"{self._model} has {'no usable default chat template' if self.has_any else 'no chat template'}. Use raw "
            "completion (generate, or --raw on the command line), or an instruction-tuned version of the model, or "
            "give a template with --chat-template."
        )


@dataclass(frozen=True)
class RenderedChat:
    """The text of a chat's prompt, in which markers that came from the caller are escaped."""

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

    def __init__(
        self, model: Path, source: str, special_tokens: Mapping[str, str], dialects: Sequence[Dialect]
    ) -> None:
        self.source = source
        self._model = model
        self._special_tokens = special_tokens
        self._installed_dialects = dialects
        self._has_checked_calls = False

    @functools.cached_property
    def dialects(self) -> TemplateDialects:
        return TemplateDialects.choose(self.source, self._installed_dialects)

    @property
    def inputs(self) -> object:
        """All that its renderings depend on, besides the messages and the variables."""
        return self.source, dict(self._special_tokens), self.dialects

    def warn_of_unknown_calls(self) -> None:
        """Logs, once, that the template has a notation for calls that no dialect reads."""
        if self._has_checked_calls or self.dialects.is_recognised:
            return
        self._has_checked_calls = True
        if self._features.tools or self._features.calls:
            log.warning(
                "no dialect knows how %s writes tool calls, so they may come back as text. Force a call with "
                "tool_choice, or install a dialect for this model, or write one (infer new-plugin dialect NAME).",
                self._model,
            )

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], escaper: MarkerEscaper, defaults: Defaults
    ) -> RenderedChat:
        try:
            messages = normalized(messages, self.source, escaper, self.dialects)
            if defaults.system and messages[0]["role"] not in ("system", "developer"):
                messages.insert(0, {"role": "system", "content": escaper.escape(well_formed(defaults.system))})
            variables = self._with_known_effort(escaper.escape(defaults.with_thinking(variables)))
        except RecursionError:
            raise UsageError("the messages or the template's variables are nested too deeply. Flatten them.") from None
        *earlier, last = messages
        is_prefill = last["role"] == "assistant" and last.get("prefix") is True
        if is_prefill and "tool_calls" not in last and variables["add_generation_prompt"]:
            return self._continued(earlier or [{"role": "user", "content": ""}], last, variables, escaper)
        return self._rendered(messages, variables)

    def _continued(
        self, earlier: Sequence[Message], last: Message, variables: Mapping[str, Any], escaper: MarkerEscaper
    ) -> RenderedChat:
        """A prefill is the start of the answer, unless it has reasoning or the template is sure to open a block."""
        dialect = self.dialects.reasoning
        prefill: str = last["content"]
        if self.dialects.channels:
            return replace(self._rendered(earlier, variables), prefill=_in_channels(last, self.dialects.channels))
        if dialect is None:
            return replace(self._rendered(earlier, variables), prefill=prefill)
        if dialect.closing not in prefill:  # It may close the block that the template opens.
            prefill = prefill.replace(escaper.escape(dialect.closing), dialect.closing, 1)
        if "reasoning" in last and not prefill.lstrip().startswith(dialect.opening):
            answer = f"\n{dialect.closing}{dialect.gap}{prefill}" if prefill else ""
            prefill = f"{dialect.opening}\n{last['reasoning']}{answer}"
        has_block = prefill.lstrip().startswith(dialect.opening)
        has_reasoning = has_block or dialect.closing in prefill
        rendered = self._rendered(earlier, variables)
        if prefill and rendered.text.rstrip().endswith(dialect.closing if has_reasoning else dialect.opening):
            rendered = self._rendered(earlier, {"enable_thinking": has_reasoning, **variables})
        if has_block and rendered.text.rstrip().endswith(dialect.opening):
            prefill = prefill.lstrip().removeprefix(dialect.opening)
            prefill = prefill.removeprefix("\n") if rendered.text.endswith("\n") else prefill
        return replace(rendered, prefill=prefill)

    def _rendered(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> RenderedChat:
        tools = variables.get("tools")
        if tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            messages = with_tools_as_text(messages, tools, self._features, self.dialects.calling)
        # The trial renderings below cost less with one tool than with all.
        with_one_tool = {**variables, "tools": tools[:1]} if isinstance(tools, list) else variables
        messages = roles.arranged(messages, self.dialects.calling, lambda tagged: self._run(tagged, with_one_tool))
        text = self._run(messages, variables)
        opening, end_of_turn = self._turn_markup(with_one_tool) if variables["add_generation_prompt"] else ("", "")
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
        accepted = []
        for effort in EFFORTS:
            with suppress(InferError):
                variables = {"add_generation_prompt": True, "enable_thinking": True, "reasoning_effort": effort}
                self._run([_QUESTION], variables)
                accepted.append(effort)
        return accepted

    def _run(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        defaults = {"tools": None, "documents": None, **self._special_tokens}
        extra = self.dialects.calling.template_variables(variables.get("tools"))
        inputs = {**defaults, **extra, **variables, "messages": messages}
        dialect = self.dialects.channels or self.dialects.calling
        return self._compiled.render(dict(dialect.template_inputs(inputs)))

    @functools.cached_property
    def _compiled(self) -> Template:
        from infer.text.sandbox import Template

        return Template(self.source, self._model)

    @functools.cached_property
    def _features(self) -> TemplateFeatures:
        return TemplateFeatures.probed(self._run)


def _in_channels(prefill: Message, dialect: ChannelDialect) -> str:
    """A prefill's reasoning and its text, each under its header. The last message is left open."""
    texts = {dialect.reasoning_header: prefill.get("reasoning"), dialect.answer_headers[0]: prefill["content"]}
    messages = [f"{header}{dialect.separator}{text}" for header, text in texts.items() if text]
    return (dialect.closing + dialect.opening).join(messages)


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
