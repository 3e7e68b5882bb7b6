"""Commands that can run their model on a cluster."""

from __future__ import annotations

from typing import Any

import click

from infer.cli.help import Command
from infer.errors import InferError, UsageError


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
