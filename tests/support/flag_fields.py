"""Works out each flag from its pydantic field. Run this file to write `core/infer/cli/fields.json` again."""

import json
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from infer.cli.flags import SAVED_FIELDS, Field, Group, model_of


def fields_of(group: Group) -> list[Field]:
    return [_field(name, info) for name, info in model_of(group).model_fields.items()]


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
    groups = ",\n".join(f'"{group}": [\n{text}\n]' for group, text in rows.items())
    SAVED_FIELDS.write_text("{" + groups + "}\n", "ascii")
