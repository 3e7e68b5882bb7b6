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
    from infer.cli.diff import diff
    from infer.cli.doctor import doctor
    from infer.cli.embed import embed
    from infer.cli.imatrix import imatrix
    from infer.cli.inspect import inspect
    from infer.cli.library import alias, list_models, pull, rm
    from infer.cli.matrix import matrix
    from infer.cli.new_plugin import new_plugin
    from infer.cli.probe import probe
    from infer.cli.profile import profile
    from infer.cli.quantize import quantize
    from infer.cli.rerank import rerank
    from infer.cli.score import perplexity, score
    from infer.cli.tune import tune
    from infer.cli.verify import verify

    return [
        *(batch, embed, perplexity, rerank, score),
        *(bench, diff, doctor, inspect, matrix, probe, profile, tune),
        *(alias, list_models, pull, rm),
        *(imatrix, new_plugin, quantize, verify),
    ]
