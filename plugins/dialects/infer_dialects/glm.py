"""GLM-4.5 and later: `<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>`.

Nothing in a value is escaped. A string is written as it is and anything else as JSON, so only the tool's schema tells
them apart.
"""

from __future__ import annotations

from infer.text.dialects import CallDialect, CallWriter, Mismatch, Reading, Scanner, escaped, read_json
from infer_dialects.notations.brackets import NAME
from infer_dialects.notations.parameters import Parameters, ValueTypes

_KEY = "<arg_key>"
_KEY_END = "</arg_key>"
_VALUE = "<arg_value>"
_VALUE_END = "</arg_value>"


def _read(scanner: Scanner, call: CallWriter) -> Reading[None]:
    if (yield from scanner.sees("{")):
        return (yield from read_json(scanner, call))
    if not call.is_first:
        raise Mismatch
    call.looks_like_a_call = True
    yield from scanner.spaces()
    name = yield from scanner.run(NAME)
    if not (yield from _sees_key_or_end(scanner, call)):
        raise Mismatch
    call.begin(name)
    parameters = Parameters(call.schemas[name])
    given: dict[str, str] = {}
    while (yield from scanner.take(_KEY)):
        key = yield from _read_key(scanner)
        call.write(f'{", " if given else ""}"{escaped(key)}": ')
        yield from scanner.expect(_VALUE)
        given[key] = yield from _read_value(scanner, call, parameters.types_of(key, given))


def _sees_key_or_end(scanner: Scanner, call: CallWriter) -> Reading[bool]:
    return (yield from scanner.sees(_KEY, call.closing, call.opening)) or (yield from scanner.sees_end())


def _read_key(scanner: Scanner) -> Reading[str]:
    pieces: list[str] = []
    yield from scanner.until((_KEY_END, _VALUE), pieces.append)
    yield from scanner.take(_KEY_END)
    return "".join(pieces).strip()


def _read_value(scanner: Scanner, call: CallWriter, types: ValueTypes) -> Reading[str]:
    """Reads a value and its closing tag, and returns its text. One that can only be a string is written as it comes.

    A closing tag ends the value only if what comes next can follow a value.
    """
    is_string = types.is_string("")
    pieces: list[str] = []

    def add(piece: str) -> None:
        pieces.append(piece)
        if is_string:
            call.write(escaped(piece))

    if is_string:
        call.write('"')
    while True:
        if not (yield from scanner.until((_VALUE_END,), add)):
            raise Mismatch
        yield from scanner.read(len(_VALUE_END))
        if (yield from _sees_key_or_end(scanner, call)):
            break
        add(_VALUE_END)
    text = "".join(pieces)
    call.write('"' if is_string else types.json_of(text))
    return text


GLM = CallDialect(
    name="glm",
    recognises=lambda template: all(sign in template for sign in ("<tool_call>", _KEY, _VALUE)),
    rank=-21,
    opening="<tool_call>",
    closing="</tool_call>",
    read=_read,
    starts=(),
    other_markers=(_KEY, _KEY_END, _VALUE, _VALUE_END),
    end_token="<|observation|>",
)
