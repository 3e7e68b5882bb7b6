"""LLM-jp 4.1, which writes OpenAI's Harmony format with a space after each control token.

A reply is a series of messages, each under a header: `<|start|> assistant<|channel|> final<|message|> Hello`. The
header of a call has `to=functions.NAME`, before or after the channel, and its message is the arguments.
"""

from __future__ import annotations

from infer.text.dialects import CallDialect, CallWriter, Literals, Mismatch, Reading, ReasoningDialect, Scanner
from infer_dialects.notations.brackets import NAME

_MESSAGE = "<|message|>"
_CHANNELS = tuple(f"<|channel|>{space}{name}" for name in ("analysis", "commentary", "final") for space in (" ", ""))


def _recognises(template: str) -> bool:
    return "chat_format=llm-jp-harmony-v1" in template


def _read(scanner: Scanner, call: CallWriter) -> Reading[None]:
    if not call.is_first:
        raise Mismatch
    name = yield from scanner.run(NAME)
    yield from scanner.skip(*_CHANNELS, "<|constrain|>", "json")
    yield from scanner.expect(_MESSAGE)
    call.begin(name)
    yield from Literals(scanner).arguments(call.write)


LLM_JP = CallDialect(
    name="llm-jp",
    recognises=_recognises,
    rank=-59,
    opening="to=functions.",
    closing="",
    read=_read,
    starts=(),
    other_markers=("<|constrain|>",),
    headers=("<|end|>", "<|start|> assistant", "<|start|>assistant", *_CHANNELS, f"{_MESSAGE} ", _MESSAGE),
    end_token="<|call|>",
)

ANALYSIS_CHANNEL = ReasoningDialect(
    name="llm-jp-analysis",
    recognises=_recognises,
    rank=-11,
    opening=f"<|channel|> analysis{_MESSAGE} ",
    closing="<|end|>",
)
