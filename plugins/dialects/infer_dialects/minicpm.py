"""MiniCPM5: `<function name="f"><param name="x">1</param></function>`. A value may be in a CDATA section."""

from __future__ import annotations

from infer.text.dialects import CallDialect, CallWriter, Mismatch, Reading, Scanner, escaped
from infer_dialects.notations.parameters import Parameters, ValueTypes
from infer_dialects.notations.tags import read_rest_of_tag

_PARAMETER = "<param"
_PARAMETER_END = "</param>"
_CDATA = "<![CDATA["


def _read(scanner: Scanner, call: CallWriter) -> Reading[None]:
    if not call.is_first:
        raise Mismatch
    name = yield from _read_name(scanner)
    call.begin(name)
    parameters = Parameters(call.schemas[name])
    given: dict[str, str] = {}
    while (yield from scanner.take(_PARAMETER)):
        key = yield from _read_name(scanner)
        call.write(f'{", " if given else ""}"{escaped(key)}": ')
        given[key] = yield from _read_value(scanner, call, parameters.types_of(key, given))
    if not ((yield from scanner.sees(call.closing)) or (yield from scanner.sees_end())):
        raise Mismatch


def _read_name(scanner: Scanner) -> Reading[str]:
    yield from scanner.expect("name=")
    return (yield from read_rest_of_tag(scanner))


def _read_value(scanner: Scanner, call: CallWriter, types: ValueTypes) -> Reading[str]:
    """Reads a value and its closing tag, and returns its text. One that can only be a string is written as it comes."""
    is_string = types.is_string("")
    pieces: list[str] = []

    def add(piece: str) -> None:
        pieces.append(piece)
        if is_string:
            call.write(escaped(piece))

    end = "]]>" + _PARAMETER_END if (yield from scanner.take(_CDATA)) else _PARAMETER_END
    if is_string:
        call.write('"')
    if not (yield from scanner.until((end,), add)):
        raise Mismatch
    yield from scanner.read(len(end))
    text = "".join(pieces)
    call.write('"' if is_string else types.json_of(text))
    return text


MINICPM5 = CallDialect(
    name="minicpm5",
    recognises=lambda template: "<param name=" in template and _CDATA in template,
    rank=-53,
    opening="<function",
    closing="</function>",
    read=_read,
    starts=(),
    other_markers=(_PARAMETER, _PARAMETER_END),
)
