"""The classes of commands. They group the flags of a help page, and refuse an input that is given twice."""

from __future__ import annotations

import copy
import re
from itertools import pairwise, takewhile
from typing import Any

import click

from infer.errors import InferError, UsageError

__all__ = ["Command"]

_INPUT_METAVAR = re.compile(r"MODEL|FILE|TEXT|KEY|REPO|STAGE|…")
"""How help shows a flag that takes an input or a list. For a number or a choice, a later flag overrides an earlier."""


class Flag(click.Option):
    """An option that is listed under a heading of its own, after the common ones."""

    def __init__(self, *arguments: Any, section: str, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.section = section


class Command(click.Command):
    """A `click` command that behaves as the built-in subcommands do. Pass it to `click.command` as `cls`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Of two values for one flag, click would keep only the last. So a first pass parses it as a repeatable one.
        parser = self.make_parser(ctx)
        options = [flag for flag in self.get_params(ctx) if isinstance(flag, click.Option) and not flag.multiple]
        inputs = [copy.copy(flag) for flag in options if _INPUT_METAVAR.search(flag.metavar or "")]
        for flag in inputs:
            flag.multiple = True
            flag.add_to_parser(parser, ctx)
        given, _, _ = parser.parse_args(list(args))
        for flag in inputs:
            values = given.get(flag.name or "", [])
            if len(set(values)) > 1:
                raise UsageError(
                    f"{'/'.join(flag.opts)} is given {len(values)} times, and `{ctx.command_path}` takes one. "
                    "Leave out the others."
                )
        return super().parse_args(ctx, args)

    def sections(self, context: click.Context) -> dict[str, list[tuple[str, str]]]:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for flag in self.get_params(context):
            row = flag.get_help_record(context)
            if row and isinstance(flag, click.Option):
                sections.setdefault(flag.section if isinstance(flag, Flag) else "Options", []).append(row)
        sections["Options"].append(("--debug", "Show the traceback of a failure."))
        return sections

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, rows in self.sections(ctx).items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


class MainCommand(Command):
    """The `infer` command itself, whose help page also lists the subcommands."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # In `--repack false`, the second word would join the prompt unseen, and the setting would be on.
        opposites = {flag.opts[0]: flag.secondary_opts[0] for flag in self.params if flag.secondary_opts}
        for flag, word in pairwise(takewhile(lambda word: word != "--", args)):
            if flag in opposites and word.lower() in ("true", "false"):
                raise UsageError(f"{flag} takes no value. Give {flag} or {opposites[flag]} by itself.")
        return super().parse_args(ctx, args)

    def sections(self, context: click.Context) -> dict[str, list[tuple[str, str]]]:
        sections = super().sections(context)
        commands = [(each.name, each.get_short_help_str(70)) for each in context.obj.commands.all if not each.hidden]
        return {"Options": sections.pop("Options"), "Commands": commands, **sections}


class DeployableCommand(Command):
    """A command with the flags of every installed cluster. Its function gets `deployment`, which may be None."""

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        params = list(super().get_params(ctx))
        owners = {flag: ctx.command_path for param in params for flag in param.opts}
        for cluster in ctx.obj.clusters.all:
            for option in cluster.options():
                for flag in option.opts:
                    if flag in owners:
                        raise InferError(f"{flag} is claimed by {owners[flag]!r} and {cluster.name!r}. Uninstall one.")
                    owners[flag] = cluster.name
                params.append(option)
        return params

    def invoke(self, ctx: click.Context) -> Any:
        chosen = {}
        for cluster in ctx.obj.clusters.all:
            deployment = cluster.deployment({option.name: ctx.params.pop(option.name) for option in cluster.options()})
            if deployment is not None:
                chosen[cluster.name] = deployment
        if len(chosen) > 1:
            raise UsageError(f"the flags choose the clusters {' and '.join(chosen)}. Choose one.")
        ctx.params["deployment"] = next(iter(chosen.values()), None)
        return super().invoke(ctx)
