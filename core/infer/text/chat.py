"""Checks chat messages, and chooses the template that turns them into a prompt."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infer.errors import InferError, UsageError, unknown

if TYPE_CHECKING:
    from infer.text.sandbox import Template

Message = Mapping[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_EXAMPLE = '{"role": "user", "content": "Hello"}'


class ChatTemplates:
    """A model's templates by name. Each is compiled when first used, so a broken one harms nothing else."""

    def __init__(self, model: Path, sources: Mapping[str, object], special_tokens: Mapping[str, str]) -> None:
        self._model = model
        self._sources = {name: source for name, source in sources.items() if source}
        self._special_tokens = special_tokens
        self._compiled: dict[str, Template] = {}

    def __bool__(self) -> bool:
        return bool(self._sources)

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        name = "tool_use" if variables.get("tools") is not None and "tool_use" in self._sources else "default"
        if not isinstance(source := self._sources.get(name), str):
            lack = "no usable default chat template" if self._sources else "no chat template"
            raise InferError(
                f"{self._model} has {lack}. Use raw completion (generate, or --raw on the command line), "
                "or an instruction-tuned version of the model."
            )
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise UsageError(f"a chat needs a list of one or more messages, such as [{_EXAMPLE}].")
        checked = [_checked(message, f"messages[{index}]", source) for index, message in enumerate(messages)]
        if name not in self._compiled:
            from infer.text.sandbox import Template

            self._compiled[name] = Template(source, self._model)
        defaults = {"tools": None, "documents": None, **self._special_tokens}
        return self._compiled[name].render({**defaults, **variables, "messages": checked})


def take_images(messages: Any, markup: Callable[[], str]) -> tuple[Any, list[Any]]:
    """The messages with text in place of each image, and the images. What is malformed is left for `render`."""
    images = []

    def as_text(part: object) -> object:
        if not isinstance(part, Mapping) or part.get("type") not in ("image", "image_url"):
            return part
        source = next((part[key] for key in ("image", "image_url", "url", "path") if part.get(key) is not None), None)
        images.append(source.get("url") if isinstance(source, Mapping) else source)
        return {"type": "text", "text": markup()}

    def changed(message: object) -> object:
        if isinstance(message, Mapping) and isinstance(parts := message.get("content"), list | tuple):
            return {**message, "content": list(map(as_text, parts))}
        return message

    is_list = isinstance(messages, Sequence) and not isinstance(messages, str)
    return list(map(changed, messages)) if is_list else messages, images


def _checked(message: object, where: str, template: str) -> Message:
    """The message as templates expect it: with text for its content, and without keys that are null."""
    if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str):
        raise UsageError(f"{where} has no role. A message looks like {_EXAMPLE}.")
    if not re.search(rf"""['"]{re.escape(role)}['"]""", template):  # A template may have roles of its own.
        if role not in _ROLES:
            raise UsageError(f"{where} has an {unknown('role', role, _ROLES)}")
        role = "system" if role == "developer" else role
    content = message.get("content")
    if content is None and role == "assistant":  # As when it only calls tools.
        content = ""
    elif isinstance(content, list | tuple):
        content = "".join(_text_of(part, f"{where}.content[{index}]") for index, part in enumerate(content))
    elif not isinstance(content, str):
        found = "no content" if content is None else f"content of type {type(content).__name__}"
        raise UsageError(f"{where} has {found}. Give a string, or a list of text parts.")
    return {key: value for key, value in message.items() if value is not None} | {"role": role, "content": content}


def _text_of(part: object, where: str) -> str:
    if isinstance(part, Mapping) and part.get("type") == "text" and isinstance(text := part.get("text"), str):
        return text
    raise UsageError(f'{where} is not a text part. Give parts such as {{"type": "text", "text": "Hello"}}.')
