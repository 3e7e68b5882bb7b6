from __future__ import annotations

import sys
from dataclasses import replace

import click

from infer.cli.choice import ModelChoice, model_flags
from infer.cli.debug_input import DebugInput, input_flags
from infer.cli.flags import count_flag, json_flag
from infer.cli.help import Command
from infer.cli.output import note, show, show_json, show_table
from infer.cli.prompt import read_prompt
from infer.errors import UsageError

_SHOWN = 8
"""The values themselves are printed only if no stage has more than this many."""


@click.command(cls=Command)
@model_flags
@input_flags
@click.option("--stage", "stages", metavar="NAME", multiple=True, help="A name or a pattern. May be repeated.")
@click.option("--layers", metavar="N,…", help="Only these layers: such as 0,-1 or 2:6.")
@click.option("--tokens", metavar="N,…", help="Only these positions.")
@click.option("--dims", metavar="N,…", help="Only these dimensions.")
@count_flag("--decode", default=0, least=0, about="How many of the last tokens go one by one.")
@click.option("-o", "--output", metavar="FILE", help="Save the values as .npz.")
@click.option("--list", "only_list", is_flag=True, help="Name the model's stages, and stop.")
@json_flag
def probe(
    *,
    choice: ModelChoice,
    debug_input: DebugInput,
    stages: tuple[str, ...],
    decode: int,
    output: str | None,
    only_list: bool,
    as_json: bool,
    **selections: str | None,
) -> None:
    """Show or save the values inside a forward.

    With no --stage: the embedding, each layer's output, and the logits. With one, kernels are not fused unless --fuse
    is given, since most stages lie inside fused kernels.
    """
    from infer.cli.model_files import protect_inputs
    from infer.graph.names import activation_names
    from infer.model.probe import probe

    if only_list:
        names = [stage.name for stage in activation_names(choice.trace()[0].graph).values()]
        return show_json(names) if as_json else show("\n".join(names))
    if output == "-":
        raise UsageError("-o takes a file, since stdout has the statistics. Give a path, such as states.npz.")
    if debug_input.given is None:
        if sys.stdin.isatty():
            raise UsageError("there is nothing to look at. Give a prompt, or --ids.")
        debug_input = replace(debug_input, given=read_prompt((), (), debug_input.images))
    if output is not None:
        protect_inputs(choice, [output], debug_input.images)
    settings = {"fuse": False, **choice.settings} if stages else choice.settings
    with replace(choice, settings=settings).without_default_head().load(allow_nan=True)[0] as model:
        found = probe(model._engine, debug_input.prompt(model), stages or None, decode=decode, **selections)
    if output is not None:
        found.save(output)
    statistics = found.statistics()
    if as_json:
        shapes = {name: {"shape": found[name].shape, **statistics[name]} for name in found}
        return show_json({"token_ids": found.token_ids, "positions": found.positions, "stages": shapes})
    note(f"{len(found.positions)} of {len(found.token_ids)} tokens, on {model.backend}, {model.device}")
    few = all(values.size <= _SHOWN for values in found.values())
    rows = [
        (
            name,
            "×".join(map(str, values.shape)),
            *("-" if number is None else f"{number:.5g}" for number in statistics[name].values()),
            " ".join(f"{value:.6g}" for value in values.flat) if few else "",
        )
        for name, values in found.items()
    ]
    show_table([("stage", "shape", *next(iter(statistics.values())), "values" if few else ""), *rows], numbers=True)
