"""Shows a reply as it is written."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from infer.cli.output import note, note_dimly, show

if TYPE_CHECKING:
    from infer.engine.stream import Stream

log = logging.getLogger("infer")


def show_reply(stream: Stream, context: int, pieces: list[str]) -> None:
    """The answer on stdout; reasoning and speed on stderr. `pieces` gathers the answer, so it outlasts a Ctrl-C."""
    is_reasoning = False
    try:
        for delta in stream.deltas:
            if delta.reasoning:
                is_reasoning = True
                note_dimly(delta.reasoning)
            if delta.text:
                if is_reasoning:
                    is_reasoning = False
                    note("\n")
                pieces.append(delta.text)
                show(delta.text, end="")
    finally:
        stream.close()
        if is_reasoning:
            note()
        if pieces or stream.completion:
            show()
    if (done := stream.completion) and done.usage.prompt_tokens + done.usage.completion_tokens >= context:
        log.warning("the reply stops here because the context of %d tokens is full. --context sets it.", context)
    note_speed(stream)


def note_speed(stream: Stream) -> None:
    timings, cached = stream.timings, f"{stream.cached_tokens} cached, " if stream.cached_tokens else ""
    note(
        f"[prefill {timings.prefill_tokens} tokens at {timings.prefill_tokens_per_s:.1f}/s, "
        f"{cached}decode {timings.decode_tokens} at {timings.decode_tokens_per_s:.1f}/s]"
    )
