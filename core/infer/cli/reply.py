"""Shows a reply as it is written."""

from __future__ import annotations

import logging
import os
import sys
from typing import TYPE_CHECKING

from infer.cli.output import note, show

if TYPE_CHECKING:
    from infer.engine.stream import Stream

log = logging.getLogger("infer")

_DIM, _NORMAL = "\x1b[2m", "\x1b[22m"


def show_reply(stream: Stream, context: int, pieces: list[str]) -> None:
    """The answer on stdout; reasoning and speed on stderr. `pieces` gathers the answer, so it outlasts a Ctrl-C."""
    is_reasoning = False
    try:
        for delta in stream.deltas:
            if delta.reasoning:
                is_reasoning = True
                _note_dimly(delta.reasoning)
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


def _note_dimly(text: str) -> None:
    dims = sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    try:
        sys.stderr.write(_DIM * dims)  # `note` would filter it out.
        note(text, end="")
    finally:
        sys.stderr.write(_NORMAL * dims)
        sys.stderr.flush()
