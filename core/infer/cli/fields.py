"""How each setting and generation option is typed as a flag.

Importing pydantic would double the time of `infer --help`, so the flags are read from `fields.json`. After a change to
a field, write that again with `python -m infer.cli.fields`.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args, get_origin

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

    from infer.settings import UserModel

Group = Literal["settings", "options"]

_SAVED = Path(__file__).with_suffix(".json")


class Field(NamedTuple):
    """A setting or a generation option, as its flag is parsed and shown in help."""

    name: str
    form: Literal["value", "switch", "list", "pairs", "schema"]
    metavar: str | None
    about: str


def saved_fields(group: Group) -> list[Field]:
    return [Field(*row) for row in json.loads(_SAVED.read_bytes())[group]]


def fields_of(group: Group) -> list[Field]:
    return [_field(name, info) for name, info in model_of(group).model_fields.items()]


def model_of(group: Group) -> type[UserModel]:
    from infer.engine.options import Options
    from infer.settings import Settings

    return Settings if group == "settings" else Options


def _field(name: str, info: FieldInfo) -> Field:
    kind = get_origin(info.annotation) or info.annotation
    about = info.description or ""
    if name in ("json_schema", "processor_options"):
        return Field(name, "schema", "JSON|FILE", about)
    if kind is bool:
        return Field(name, "switch", None, about)
    if kind is tuple:
        return Field(name, "list", "TEXT", f"{about} May be repeated.")
    if kind is dict:
        return Field(name, "pairs", "ID=BIAS", f"{about} May be repeated.")
    if kind is Literal:
        return Field(name, "value", "|".join(get_args(info.annotation)), about)
    return Field(name, "value", "N" if _is_number(info.annotation) else "TEXT", about)


def _is_number(annotation: object) -> bool:
    return annotation in (int, float) or any(map(_is_number, get_args(annotation)))


if __name__ == "__main__":
    rows = {group: ",\n".join(map(json.dumps, fields_of(group))) for group in get_args(Group)}
    _SAVED.write_text("{" + ",\n".join(f'"{group}": [\n{text}\n]' for group, text in rows.items()) + "}\n", "ascii")
