"""Functionary 3.1 writes `<function=f>{"x": 1}</function>`. Version 3.2 writes `>>>f`, and the arguments below it."""

from __future__ import annotations

import json

from infer.text.dialects import Call, CallDialect, CallWriter, Literals, Mismatch, Reading, Scanner
from infer_dialects.notations.brackets import NAME
from infer_dialects.notations.tags import FUNCTION_END, FUNCTION_TAG


def _read(scanner: Scanner, call: CallWriter, after_name: str) -> Reading[None]:
    name = yield from scanner.run(NAME)
    if not (call.is_first and name and (yield from scanner.peek(after_name))):
        raise Mismatch
    yield from scanner.read(len(after_name))
    yield from scanner.expect("{")  # Without it, `>>>` may be Python's prompt in the text.
    call.begin(name)
    yield from Literals(scanner).members(call.write)


def _write(call: Call, after_name: str) -> str:
    return call.name + after_name + json.dumps(call.arguments, ensure_ascii=False)


FUNCTIONARY_3_1 = CallDialect(
    name="functionary-3.1",
    recognises=lambda template: all(sign in template for sign in ("<|start_header_id|>", FUNCTION_TAG, FUNCTION_END)),
    rank=-54,
    opening=FUNCTION_TAG,
    closing=FUNCTION_END,
    read=lambda scanner, call: _read(scanner, call, ">"),
    write=lambda call: _write(call, ">"),
    starts=(),
)

FUNCTIONARY_3_2 = CallDialect(
    name="functionary-3.2",
    recognises=lambda template: ">>>all" in template,
    rank=-55,
    opening=">>>",
    closing="",
    read=lambda scanner, call: _read(scanner, call, "\n"),
    write=lambda call: _write(call, "\n"),
    starts=(),
    headers=(">>>all\n",),  # Plain text is addressed to `all`.
)
