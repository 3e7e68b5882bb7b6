"""Calls that are a name and then arguments in brackets: Python's `f(x=1)`, and Gemma's `call:f{x:1}`."""

from __future__ import annotations

import re

from infer.text.dialects import CallWriter, Literals, Mismatch, Reading, Scanner
from infer_dialects.notations.tags import sees_end_of_calls

GEMMA_CALL = "call:"
GEMMA_QUOTE = '<|"|>'
NAME = re.compile(r"[^\s(){}\[\]<>]*")


def read_python(scanner: Scanner, call: CallWriter) -> Reading[None]:
    yield from _read_name(scanner, call, "(")
    yield from Literals(scanner, GEMMA_QUOTE).members(call.write, sign="=", closing=")")
    if not ((yield from scanner.sees(",", "]")) or (yield from sees_end_of_calls(scanner, call))):
        raise Mismatch  # A quote inside a string has been taken for its end.


def read_gemma(scanner: Scanner, call: CallWriter, quote: str = GEMMA_QUOTE) -> Reading[None]:
    yield from scanner.expect(GEMMA_CALL)
    call.looks_like_a_call = True
    yield from _read_name(scanner, call, "{")
    yield from Literals(scanner, quote).members(call.write)


def _read_name(scanner: Scanner, call: CallWriter, bracket: str) -> Reading[None]:
    """Reads the name and the opening bracket, and begins the call."""
    yield from scanner.spaces()
    name = (yield from scanner.run(NAME)).removeprefix(GEMMA_CALL)  # Models double it.
    if not (name and (yield from scanner.peek(bracket, f" {bracket}"))):
        raise Mismatch
    call.begin(name)
    yield from scanner.expect(bracket)
