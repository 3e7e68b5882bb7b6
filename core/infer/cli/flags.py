"""Flags that commands share. Those of settings and generation options are made from their pydantic fields."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import click

from infer.cli.help import Flag
from infer.cli.prompt import name_of, read_text, refuse_stray_bytes
from infer.defaults import DEFAULT_OPTIONS, Defaults
from infer.errors import UsageError
from infer.user_files import parse_json

if TYPE_CHECKING:
    from infer.settings import UserModel

Callback = Callable[..., None]
Group = Literal["settings", "options"]

SAVED_FIELDS = Path(__file__).with_name("fields.json")
"""Importing pydantic would double the time of `infer --help`, so `tests/support/flag_fields.py` saves its fields."""

json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


class Field(NamedTuple):
    """A setting or a generation option, as its flag is parsed and shown in help."""

    name: str
    form: Literal["value", "switch", "list", "pairs", "schema"]
    metavar: str | None
    about: str


def saved_fields(group: Group) -> list[Field]:
    return [Field(*row) for row in json.loads(SAVED_FIELDS.read_bytes())[group]]


def model_of(group: Group) -> type[UserModel]:
    from infer.engine.options import Options
    from infer.settings import Settings

    return Settings if group == "settings" else Options


def count_flag(*names: str, default: int, least: int, about: str) -> Callable[[Callback], Callback]:
    return click.option(*names, type=click.IntRange(least), metavar="N", default=default, show_default=True, help=about)


def setting_flags(command: Callback) -> Callback:
    """Add a flag for each setting. The command gets those that the user set, validated, as `settings`."""
    return _field_flags(command, "settings", "Settings", saved_fields("settings"))


def option_flags(command: Callback) -> Callback:
    """Add a flag for each generation option. The command gets those that the user set, validated, as `options`."""
    return _field_flags(command, "options", "Generation", saved_fields("options"))


def default_flags(command: Callback) -> Callback:
    """Add flags for what a model does unless a request says otherwise. The command gets them as `defaults`."""
    section = "Defaults of requests"

    @functools.wraps(command)
    def gather(*, system: str | None, think: bool | None, options: dict[str, Any], **values: Any) -> None:
        refuse_stray_bytes("--system", system or "")
        command(**values, defaults=Defaults(system, options, think))

    fields = [field for field in saved_fields("options") if field.name in DEFAULT_OPTIONS]
    flag = functools.partial(click.option, cls=Flag, section=section)
    think = flag("--think/--no-think", default=None, help="Whether the model reasons. Default: as its template says.")
    system = flag("--system", metavar="TEXT", help="The system message of a chat that has none.")
    return system(think(_field_flags(gather, "options", section, fields)))


def _field_flags(command: Callback, group: Group, section: str, fields: list[Field]) -> Callback:
    """Values stay text, which pydantic reads as it would from Python."""

    @functools.wraps(command)
    def gather(**values: Any) -> None:
        given = {field.name: value for field in fields if (value := values.pop(field.name)) not in (None, (), {})}
        try:
            checked = model_of(group).check(group, given)
        except UsageError as error:  # Its message starts with the field's name.
            raise UsageError(re.sub(r"^\w+", lambda name: f"--{_kebab(name[0])}", str(error))) from None
        command(**values, **{group: checked.model_dump(exclude_unset=True)})

    for name, form, metavar, about in reversed(fields):
        click.option(
            f"--{_kebab(name)}/--no-{_kebab(name)}" if form == "switch" else f"--{_kebab(name)}",
            name,
            cls=Flag,
            section=section,
            help=about,
            metavar=metavar,
            default=None,
            multiple=form in ("list", "pairs"),
            callback=_pairs if form == "pairs" else _json_or_file if form == "schema" else None,
        )(gather)
    return gather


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


def _kebab(name: str) -> str:
    return name.replace("_", "-")
