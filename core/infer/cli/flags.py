"""Flags that commands share. Those of settings and generation options are made from their pydantic fields."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from infer.cli.help import Flag
from infer.cli.prompt import name_of, read_text
from infer.engine.options import Options
from infer.errors import UsageError
from infer.settings import Settings, UserModel
from infer.user_files import parse_json

Callback = Callable[..., None]

json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def count_flag(*names: str, default: int, least: int, about: str) -> Callable[[Callback], Callback]:
    return click.option(*names, type=click.IntRange(least), metavar="N", default=default, show_default=True, help=about)


def setting_flags(command: Callback) -> Callback:
    """Gives the command `settings`: those that the user set, checked."""
    return _field_flags(command, Settings, "settings", "Settings")


def option_flags(command: Callback) -> Callback:
    """Gives the command `options`: those that the user set, checked."""
    return _field_flags(command, Options, "options", "Generation")


def _field_flags(command: Callback, model: type[UserModel], keyword: str, section: str) -> Callback:
    @functools.wraps(command)
    def gather(**values: Any) -> None:
        given = {name: value for name in model.model_fields if (value := values.pop(name)) not in (None, (), {})}
        try:
            checked = model.check(keyword, given)
        except UsageError as error:  # Its message starts with the field's name.
            raise UsageError(re.sub(r"^\w+", lambda name: f"--{_kebab(name[0])}", str(error))) from None
        command(**values, **{keyword: checked.model_dump(exclude_unset=True)})

    for name, field in reversed(model.model_fields.items()):
        spelling, details = _shape(name, field)
        about = f"{field.description}{' May be repeated.' if 'multiple' in details else ''}"
        click.option(spelling, name, cls=Flag, section=section, help=about, **details)(gather)
    return gather


def _shape(name: str, field: FieldInfo) -> tuple[str, dict[str, Any]]:
    """How a field is typed. Values stay text, which pydantic reads as it would from Python."""
    flag, kind = f"--{_kebab(name)}", get_origin(field.annotation) or field.annotation
    if name == "json_schema":
        return flag, {"metavar": "JSON|FILE", "callback": _json_or_file}
    if kind is bool:
        return f"{flag}/--no-{_kebab(name)}", {"default": None}
    if kind is tuple:
        return flag, {"multiple": True, "metavar": "TEXT"}
    if kind is dict:
        return flag, {"multiple": True, "metavar": "ID=BIAS", "callback": _pairs}
    if kind is Literal:
        return flag, {"metavar": "|".join(get_args(field.annotation))}
    return flag, {"metavar": "N" if _is_number(field.annotation) else "TEXT"}


def _pairs(_: click.Context, flag: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise UsageError(f"{flag.opts[0]} cannot be {text!r}: it should be ID=BIAS, such as 42=-1.5.")
    return dict(text.split("=", 1) for text in texts)


def _json_or_file(_: click.Context, flag: click.Parameter, text: str | None) -> str | None:
    if not text:
        return text
    is_file = os.path.exists(text) or not text.lstrip().startswith(("{", "["))
    try:
        schema = parse_json(read_text(text) if is_file else text)
        if not isinstance(schema, dict):
            raise UsageError('it should be a JSON object, such as {"type": "object"}.')
    except UsageError as error:
        raise UsageError(f"{flag.opts[0]} cannot be {name_of(text) if is_file else repr(text):.200}: {error}") from None
    return json.dumps(schema)


def _is_number(annotation: object) -> bool:
    return annotation in (int, float) or any(map(_is_number, get_args(annotation)))


def _kebab(name: str) -> str:
    return name.replace("_", "-")
