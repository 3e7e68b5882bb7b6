"""Reads structures from the C files, which are the only place where they are declared.

A launch names its arguments, and the kernel's own `typedef struct` gives their order and types.
"""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Iterator
from typing import Any

from infer.kernels import Launch, Operands, PerRows
from infer_cpu.native import SHARED, SOURCES, Native

_TYPES: dict[str, Any] = {
    "int8_t": ctypes.c_int8,
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "Step": ctypes.c_void_p,
}


def launch(code: Native, grid: tuple[int | PerRows, int | PerRows], /, **fields: object) -> Launch:
    """Launch a kernel with a value for each field of its arguments. None is a null pointer.

    An inner structure takes a dict, and an array takes a list.
    """
    return Launch(code, tuple(_words(_arguments_of(code.file, code.symbol), fields)), grid)


def by_name(*groups: Operands[Any]) -> dict[str, Any]:
    """A site's operands, for a structure whose fields have the op's own names."""
    return {name: getattr(operands, name) for operands in groups for name in operands.names}


@functools.cache
def c_struct(file: str, name: str) -> Any:
    """The ctypes class for `typedef struct { … } name;`, in a file or in one that it includes."""
    body = _find(file, rf"typedef struct \{{([^{{}}]*)\}} {name};")
    fields = [field for declaration in body.split(";")[:-1] for field in _fields(file, declaration)]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def size_of(file: str, name: str) -> int:
    return ctypes.sizeof(c_struct(file, name))


@functools.cache
def _arguments_of(file: str, symbol: str) -> Any:
    return c_struct(file, _find(file, rf"KERNEL\({symbol}, (\w+)\)"))


def _fields(file: str, declaration: str) -> Iterator[tuple[str, Any]]:
    """The names and types in one declaration, such as `const float *x, *weight`."""
    function_pointer = re.search(r"\(\*(\w+)\)", declaration)
    if function_pointer:
        yield function_pointer[1], ctypes.c_void_p
        return
    base, declarators = declaration.replace("const ", "").split(maxsplit=1)
    for star, name, brackets, length in re.findall(r"(\*?)(\w+)(\[(\w*)\])?", declarators):
        kind = ctypes.c_void_p if star else _TYPES.get(base) or c_struct(file, base)
        yield name, kind * int(SHARED.get(length, length or 0)) if brackets else kind


def _words(kind: Any, value: Any) -> Iterator[object]:
    """Flatten a value to the 8-byte words of its type. Operands and functions become addresses when it is recorded."""
    if issubclass(kind, ctypes.Structure):
        fields = dict(kind._fields_)
        if fields.keys() != value.keys():
            raise TypeError(f"{kind.__name__} has the fields {', '.join(fields)}, and was given {', '.join(value)}")
        for name, field in fields.items():
            yield from _words(field, value[name])
    elif issubclass(kind, ctypes.Array):
        for element in value:
            yield from _words(kind._type_, element)
    elif kind is ctypes.c_void_p:
        yield 0 if value is None else value
    elif kind is ctypes.c_int64:
        yield int(value)
    elif kind is ctypes.c_double:
        yield float(value)
    else:
        raise TypeError(f"a kernel's arguments have 8 bytes each, so none can be a {kind.__name__}")


def _find(file: str, pattern: str) -> str:
    for text in _texts(file):
        found = re.search(pattern, text)
        if found:
            return found[1]
    raise LookupError(f"nothing in {file} matches {pattern}")


def _texts(file: str) -> Iterator[str]:
    text = _without_comments(file)
    yield text
    for header in re.findall(r'#include "(.+)"', text):
        yield from _texts(header)


@functools.cache
def _without_comments(file: str) -> str:
    return re.sub(r"/\*.*?\*/", "", (SOURCES / file).read_text("utf-8"), flags=re.DOTALL)
