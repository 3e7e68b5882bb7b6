"""Shows a reply as it is written."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Literal

from infer.cli.output import note, show
from infer.errors import InferError, UsageError
from infer.user_files import parse_json

if TYPE_CHECKING:
    from infer.engine.generation import Completion
    from infer.engine.stream import Stream

log = logging.getLogger("infer")

Constraint = Literal["json_schema", "regex"]


def show_reply(stream: Stream, pieces: list[str], *, as_markdown: bool = False) -> None:
    """Write the answer to stdout and the reasoning to stderr. `pieces` collects the answer, and survives a Ctrl-C."""
    is_reasoning = False
    write: Callable[[str], None] | None = None
    with ExitStack() as writing:
        try:
            for delta in stream.deltas:
                if delta.reasoning:
                    is_reasoning = True
                    writing.close()
                    write = None
                    note(delta.reasoning, end="", dim=True)
                if delta.text:
                    if is_reasoning:
                        is_reasoning = False
                        note("\n")
                    pieces.append(delta.text)
                    write = write or writing.enter_context(_writer(as_markdown))
                    write(delta.text)
        finally:
            stream.close()
            if is_reasoning:
                note()
            if (pieces or stream.completion) and not as_markdown:
                show()
    note_speed(stream)


def _writer(as_markdown: bool) -> AbstractContextManager[Callable[[str], None]]:
    if not as_markdown:
        return nullcontext(partial(show, end=""))
    from infer.cli.markdown import rendering

    return rendering()


def report_cut(reply: Completion, options: Mapping[str, object], context: int) -> None:
    """Fail if a limit cut a reply short of its schema or regex. Warn of any other cut that was not asked for."""
    if reply.finish_reason != "length":
        return
    is_full = reply.usage.prompt_tokens + reply.usage.completion_tokens >= context
    if is_full:
        cause = f"the context of {context} tokens is full. --context sets it."
    else:
        cause = f"it has reached the limit of {reply.usage.completion_tokens} tokens. --max-tokens sets it."
    constraint = constraint_in(options)
    if is_incomplete(reply.text, constraint):
        wanted = "its match of the regex" if constraint == "regex" else "its JSON"
        raise InferError(f"the reply stops before {wanted} is complete, because {cause}")
    if is_full or options.get("max_tokens") is None:
        log.warning("the reply stops here because %s", cause)


def constraint_in(options: Mapping[str, object]) -> Constraint | None:
    """The option that decides the form of the reply, if one does."""
    if options.get("regex") is not None:
        return "regex"
    return None if options.get("json_schema") is None else "json_schema"


def is_incomplete(text: str, constraint: Constraint | None) -> bool:
    """Whether a text that a limit has cut may fall short of its constraint."""
    if constraint != "json_schema":
        return constraint is not None
    try:
        return type(parse_json(text)) in (int, float)  # A number may lack digits.
    except UsageError:
        return True


def note_speed(stream: Stream) -> None:
    timings = stream.timings
    cached = f"{stream.cached_tokens} cached, " if stream.cached_tokens else ""
    note(
        f"[prefill {timings.prefill_tokens} tokens at {timings.prefill_tokens_per_s:.1f}/s, "
        f"{cached}decode {timings.decode_tokens} at {timings.decode_tokens_per_s:.1f}/s]"
    )
