"""Mistral's models, whose calls follow `[TOOL_CALLS]` and have no closing marker.

Nemo and older ones write a JSON list. Small 3.2, Devstral and later ones write `f[ARGS]{"x": 1}`, some with
`[CALL_ID]` and an id after the name.
"""

from __future__ import annotations

from infer.text.dialects import CallDialect, CallWriter, Literals, Mismatch, Reading, Scanner, read_json
from infer_dialects.notations.brackets import NAME

_CALL_ID = "[CALL_ID]"
_ARGS = "[ARGS]"


def _read(scanner: Scanner, call: CallWriter) -> Reading[None]:
    if (yield from scanner.sees("{")):
        yield from read_json(scanner, call)
        return
    if not call.is_first:
        raise Mismatch
    yield from scanner.spaces()
    name = yield from scanner.run(NAME)
    if (yield from scanner.take(_CALL_ID)):
        yield from scanner.run(NAME)
    if not ((yield from scanner.take(_ARGS)) or (yield from scanner.peek("{"))):
        raise Mismatch
    call.begin(name)
    yield from Literals(scanner).arguments(call.write)


MISTRAL = CallDialect(
    name="mistral",
    recognises=lambda template: "[TOOL_CALLS]" in template,
    rank=-50,
    opening="[TOOL_CALLS]",
    closing="",
    read=_read,
    other_markers=(_CALL_ID, _ARGS),
)
