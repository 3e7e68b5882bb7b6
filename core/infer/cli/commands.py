"""The built-in subcommands, registered as any plugin's are."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infer.hookspecs import hookimpl

if TYPE_CHECKING:
    import click


@hookimpl
def infer_commands() -> list[click.Command]:
    from infer.cli.batch import batch
    from infer.cli.bench import bench
    from infer.cli.doctor import doctor
    from infer.cli.embed import embed
    from infer.cli.inspect import inspect
    from infer.cli.matrix import matrix
    from infer.cli.score import perplexity, score

    return [batch, bench, doctor, embed, inspect, matrix, perplexity, score]
