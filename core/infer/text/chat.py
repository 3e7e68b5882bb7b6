"""A model's chat templates, which turn messages into a prompt."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infer.errors import InferError, UsageError
from infer.text import retelling
from infer.text.dialects import Dialect
from infer.text.messages import Message, checked
from infer.text.shield import Shield

if TYPE_CHECKING:
    from infer.text.sandbox import Template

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

    def __bool__(self) -> bool:
        return self._has_any

    def chosen(self, has_tools: bool) -> ChatTemplate:
        if template := self._usable.get("tool_use" if has_tools and "tool_use" in self._usable else "default"):
            return template
        raise InferError(
            f"{self._model} has {'no usable default chat template' if self else 'no chat template'}. Use raw "
            "completion (generate, or --raw on the command line), or an instruction-tuned version of the model."
        )


class ChatTemplate:
    def __init__(self, model: Path, source: str, special_tokens: Mapping[str, str]) -> None:
        self._model, self._source, self._special_tokens = model, source, special_tokens
        self.dialect = Dialect.of(source)

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any], shield: Shield) -> str:
        """The prompt, with seals on what came from the caller."""
        markers = (*self.dialect.thinking_markers, *self.dialect.calling.markers)
        try:
            messages, variables = checked(messages, self._source, shield, markers), shield.sealed(variables)
        except RecursionError:
            raise UsageError("the messages or the template's variables are nested too deeply. Flatten them.") from None
        tools = variables.get("tools")
        if tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            messages = retelling.retold(messages, tools, self._skills, self.dialect.calling)
        *earlier, last = messages
        if (
            earlier
            and last["role"] == "assistant"
            and last.get("prefix") is True
            and variables["add_generation_prompt"]
        ):
            return self._run(earlier, variables) + str(last["content"])  # The reply goes on from it.
        return self._run(messages, variables)

    def _run(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        defaults = {"tools": None, "documents": None, **self._special_tokens}
        return self._compiled.render({**defaults, **variables, "messages": messages})

    @functools.cached_property
    def _compiled(self) -> Template:
        from infer.text.sandbox import Template

        return Template(self._source, self._model)

    @functools.cached_property
    def _skills(self) -> retelling.Skills:
        return retelling.Skills.probed(self._run)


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
