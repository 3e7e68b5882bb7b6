"""Shows a reply as it is written."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from infer.cli.output import note, show

if TYPE_CHECKING:
    from infer.engine.stream import Stream

log = logging.getLogger("infer")


def show_reply(stream: Stream, context: int, pieces: list[str]) -> None:
    """The text on stdout, and then its speed on stderr. `pieces` gathers the text, so that it outlasts a Ctrl-C."""
    try:
        for piece in stream:
            pieces.append(piece)
            show(piece, end="")
    finally:
        stream.close()
        if pieces or stream.completion:
            show()
    if (done := stream.completion) and done.usage.prompt_tokens + done.usage.completion_tokens >= context:
        log.warning("the reply stops here because the context of %d tokens is full. --context sets it.", context)
    note_speed(stream)


def note_speed(stream: Stream) -> None:
    timings = stream.timings
    note(
        f"[prefill {timings.prefill_tokens} tokens at {timings.prefill_tokens_per_s:.1f}/s, "
        f"decode {timings.decode_tokens} at {timings.decode_tokens_per_s:.1f}/s]"
    )
