"""`infer` itself: answers a prompt, or opens a chat."""

from __future__ import annotations

import dataclasses
import difflib
import logging
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

import click

from infer.cli.choice import ModelChoice, model_flags
from infer.cli.conversation import Conversation
from infer.cli.flags import json_flag, option_flags
from infer.cli.help import MainCommand
from infer.cli.output import show_json
from infer.cli.prompt import read_prompt, refuse_stray_bytes
from infer.cli.reply import report_cut, show_reply
from infer.errors import InferError, UsageError

if TYPE_CHECKING:
    from infer.engine.stream import Stream
    from infer.model.model import Model

log = logging.getLogger("infer")


@click.command("infer", cls=MainCommand)
@click.argument("words", nargs=-1, metavar="[PROMPT]")
@option_flags
@model_flags
@click.option("--system", metavar="TEXT", help="The system message.")
@click.option("-f", "--file", "files", metavar="FILE", multiple=True, help="Add a file to the prompt; - is stdin.")
@click.option("--image", "images", metavar="FILE", multiple=True, help="Add an image to the prompt.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, with no chat template.")
@json_flag
@click.version_option(package_name="infer-framework", message="infer %(version)s")
def ask(
    *,
    words: tuple[str, ...],
    choice: ModelChoice,
    options: Mapping[str, object],
    system: str | None,
    files: tuple[str, ...],
    images: tuple[str, ...],
    raw: bool,
    as_json: bool,
) -> None:
    """Answer a prompt with a language model. Piped stdin is added to it. With no prompt, open a chat.

    \b
      infer -m HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"
      infer --arch qwen3
    """
    if words and choice.model is None and choice.arch is None:
        close = difflib.get_close_matches(words[0].lower(), choice.plugins.commands.names, n=1, cutoff=0.7)
        if close and close != [words[0]]:
            raise UsageError(f"unknown command {words[0]!r}. Did you mean `infer {close[0]}`? A prompt needs -m.")
    source = choice.source()
    if raw and system is not None:
        raise UsageError("--system needs the chat template, which --raw skips. Leave out one of them.")
    refuse_stray_bytes("--system", system or "")
    prompt = read_prompt(words, files, images) if words or files or not sys.stdin.isatty() else None
    if prompt is None and as_json:
        raise UsageError("--json is for one answer, not a chat. Give a prompt.")

    if images:
        from infer.model.vision.images import open_image

        opened_images = list(map(open_image, images))  # A wrong path should not wait for the model.

    model, load_s = choice.load()
    with model:
        if not raw and not model.tokenizer.has_chat_template:
            if system is not None:
                raise InferError(f"{source} has no chat template, so it takes no system message. Leave out --system.")
            log.warning("%s has no chat template, so it continues the prompt as raw text.", source)
            raw = True
        conversation = Conversation(model, options, system, raw, opened_images if images else [])
        if prompt is None:
            from infer.cli.chat import chat

            try:
                chat(conversation, choice)
            finally:
                conversation.model.close()  # The chat may have gone on with another.
            return
        stream = conversation.start(prompt)
        if as_json:
            show_json(_record(model, stream, load_s))
        else:
            show_reply(stream, [])
        report_cut(stream.finish(), options, model.context)


def _record(model: Model, stream: Stream, load_s: float) -> dict[str, object]:
    return {
        **dataclasses.asdict(stream.finish()),
        "backend": model.backend,
        "device": model.device,
        "arch": model.arch,
        "timings": {
            "load_s": load_s,
            "prefill_tokens_per_s": stream.timings.prefill_tokens_per_s,
            "decode_tokens_per_s": stream.timings.decode_tokens_per_s,
        },
    }
