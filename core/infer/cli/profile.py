from __future__ import annotations

import json
from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from infer.cli.choice import ModelChoice, model_flags
from infer.cli.flags import count_flag, json_flag
from infer.cli.help import Command
from infer.cli.output import note, show, show_json, show_table
from infer.errors import UsageError
from infer.user_files import replacing

if TYPE_CHECKING:
    from infer.tools.profile import OpCost, Phase


@click.command(cls=Command)
@model_flags
@count_flag("-p", "--prompt-tokens", "prompt", default=256, least=0, about="Tokens to prefill, up to one step's.")
@count_flag("--depth", default=0, least=0, about="Tokens already in the context.")
@count_flag("-r", "--repetitions", default=5, least=1, about="Runs after the warm-up.")
@click.option("--trace", metavar="FILE", help="Write a timeline as JSON, which Perfetto opens.")
@json_flag
def profile(
    *, choice: ModelChoice, prompt: int, depth: int, repetitions: int, trace: str | None, as_json: bool
) -> None:
    """Show the time, launches and bandwidth of each op.

    It runs a step of prefill and a step of decode, on random tokens. Bandwidth stands beside the fastest that this
    device reads memory, measured in the same run.
    """
    from infer.cli.model_files import protect_inputs
    from infer.placement.devices import choose_device
    from infer.tools.bandwidth import read_ceiling
    from infer.tools.profile import profile, trace_events

    if trace == "-":
        raise UsageError("--trace takes a file, since stdout has the figures. Give a path, such as trace.json.")
    if trace is not None:
        protect_inputs(choice, [trace])
    model, _ = choice.without_default_head().load()
    with model:
        engine = model._engine
        program = engine.local.only("a profile")
        if depth and engine.takes_whole_sequences:
            raise UsageError(f"a {model.arch} model reads a text in one step, so it has no depth. Leave out --depth.")
        if depth >= model.context:
            raise UsageError(f"--depth is {depth}, and the context holds {model.context}. Raise --context.")
        steps = {
            "prefill": min(prompt, engine.token_budget(depth), model.context - depth),
            "decode": int(model.generates),
        }
        if not any(steps.values()):
            raise UsageError("an embedding model or a cross-encoder has only prefill. Raise -p.")
        phases = [profile(engine, model.vocab_size, name, n, depth, repetitions) for name, n in steps.items() if n]
        weights = sum(matrix.nbytes for matrix in program.lowered.matrices.values())
    # The model has freed its memory. Limits that a device only pretends to have do not bound its bandwidth.
    plugins = choice.plugins
    settings = model.settings.model_copy(update={"limits": (), "memory_limit": None})
    info = choose_device(plugins, model.backend, program.device.info.id).restricted(settings)
    with closing(plugins.backends[info.backend].open(info, settings)) as device:
        ceiling = read_ceiling(device, plugins.kernels(info), settings, weights)

    if trace is not None:
        with replacing(trace) as file:
            file.write(json.dumps({"traceEvents": list(trace_events(phases))}).encode())
    facts = {"backend": model.backend, "device": model.device, "ceiling_gb_per_s": ceiling / 1e9}
    if as_json:
        return show_json(facts | {phase.name: _record(phase) for phase in phases})
    note(f"{model.arch} on {model.backend}, {model.device}; depth {depth}; medians of {repetitions}")
    show(f"Ceiling: {ceiling / 1e9:.1f} GB/s")
    for phase in phases:
        _show_phase(phase, ceiling)


def _record(phase: Phase) -> dict[str, object]:
    ops = [{k: v for k, v in asdict(c).items() if k != "layer"} | {"gb_per_s": _rate(c) / 1e9} for c in phase.by_op()]
    return {"tokens": phase.tokens, "seconds": phase.seconds, "wait_seconds": phase.wait_seconds, "ops": ops}


def _rate(cost: OpCost) -> float:
    return cost.bytes / cost.seconds


def _show_phase(phase: Phase, ceiling: float) -> None:
    costs = phase.by_op()
    total = sum(cost.seconds for cost in costs)
    moved = sum(cost.bytes for cost in costs)
    launches = sum(cost.launches for cost in costs)
    show(
        f"\n{phase.name.capitalize()} of {phase.tokens}: {1e3 * phase.seconds:.3f} ms, {launches} launches, "
        f"{moved / phase.seconds / 1e9:.1f} GB/s, {moved / phase.seconds / ceiling:.0%} of the ceiling"
    )
    rows = [
        (
            *(cost.stage, cost.op, cost.formats, cost.kernel, cost.launches),
            *(f"{1e3 * cost.seconds:.3f}", f"{cost.seconds / total:.1%}"),
            *(f"{_rate(cost) / 1e9:.1f}", f"{_rate(cost) / ceiling:.0%}"),
        )
        for cost in costs
    ]
    heading = "stage", "op", "formats", "kernel", "launches", "ms", "share", "GB/s", "of ceiling"
    show_table([heading, *rows], indent=2, numbers=True, labels=4)
