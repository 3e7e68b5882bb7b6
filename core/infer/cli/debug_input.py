"""The flags that say which tokens to look at, for `infer probe` and `infer diff`."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from infer.cli.flags import Callback
from infer.cli.prompt import read_prompt
from infer.errors import UsageError

if TYPE_CHECKING:
    from infer.model.model import Model
    from infer.model.prompts import Prompt


@dataclass(frozen=True)
class DebugInput:
    """The input that a debugging tool runs the model on: text or token ids, with any images."""

    given: str | list[int] | None
    images: tuple[str, ...]
    raw: bool

    def prompt(self, model: Model) -> Prompt:
        """Build the prompt as `infer` itself would."""
        if isinstance(self.given, str) and model.generates and not self.raw and model.tokenizer.has_chat_template:
            parts = [*({"type": "image", "image": each} for each in self.images), {"type": "text", "text": self.given}]
            return model._prompt([{"role": "user", "content": parts if self.images else self.given}], None)
        if isinstance(self.given, list) and self.images:  # Saved ids already hold a placeholder for each image token.
            return model._prompts.with_images(model._prompts.checked(self.given), self.images, expands=False)
        return model._prompt(self.given, self.images)


def input_flags(command: Callback) -> Callback:
    """Add the arguments and flags of a prompt. The command gets them as `debug_input`."""

    @click.argument("words", nargs=-1, metavar="[PROMPT]")
    @click.option("-f", "--file", "files", metavar="FILE", multiple=True, help="Add a file to the prompt; - is stdin.")
    @click.option("--ids", metavar="N,N,…", help="Token ids, in place of a prompt.")
    @click.option("--image", "images", metavar="FILE", multiple=True, help="Add an image to the prompt.")
    @click.option("--raw", is_flag=True, help="Take the prompt as it is, with no chat template.")
    @functools.wraps(command)
    def gather(**values: Any) -> None:
        words, files, ids, images, raw = map(values.pop, ("words", "files", "ids", "images", "raw"))
        if ids is not None and (words or files):
            raise UsageError("--ids takes the place of a prompt. Leave out one of them.")
        given: str | list[int] | None = None if ids is None else _ids(ids)
        if words or files:
            given = read_prompt(words, files, images)
        command(debug_input=DebugInput(given, images, raw), **values)

    return gather


def _ids(text: str) -> list[int]:
    if not re.fullmatch(r"\s*\[?\s*(\d{1,18}\b[\s,]*)+\]?\s*", text):
        raise UsageError(f"--ids cannot be {text!r:.80}: it should be token ids, such as 1,504,3575.")
    return list(map(int, re.findall(r"\d+", text)))
