"""The class of every command: help pages with the flags in sections, and no input that a second flag displaces."""

from __future__ import annotations

from typing import Any

import click

from infer.cli.slips import refuse_repeated_inputs

__all__ = ["Command"]


class Flag(click.Option):
    """An option that is listed under a heading of its own, after the common ones."""

    def __init__(self, *arguments: Any, section: str, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.section = section


class Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        refuse_repeated_inputs(args, ctx)
        return super().parse_args(ctx, args)

    def sections(self, context: click.Context) -> dict[str, list[tuple[str, str]]]:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for flag in self.get_params(context):
            if isinstance(flag, click.Option) and (row := flag.get_help_record(context)):
                sections.setdefault(flag.section if isinstance(flag, Flag) else "Options", []).append(row)
        sections["Options"].append(("--debug", "Show the traceback of a failure."))
        return sections

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, rows in self.sections(ctx).items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


class MainCommand(Command):
    def sections(self, context: click.Context) -> dict[str, list[tuple[str, str]]]:
        sections = super().sections(context)
        commands = [(each.name, each.get_short_help_str(70)) for each in context.obj.commands.all if not each.hidden]
        return {"Options": sections.pop("Options"), "Commands": commands, **sections}
