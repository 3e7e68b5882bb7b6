from __future__ import annotations

from dataclasses import replace

import click

from infer.cli.choice import ModelChoice, model_flags
from infer.cli.flags import count_flag, json_flag
from infer.cli.help import Command
from infer.cli.output import note, show, show_json, show_table


@click.command(cls=Command)
@model_flags
@count_flag("--depth", default=256, least=0, about="Tokens already in the context, up to half of it.")
@count_flag("-r", "--repetitions", default=7, least=1, about="Runs of each kernel after its warm-up.")
@click.option("--forget", is_flag=True, help="Go back to the usual kernels for this model.")
@json_flag
def tune(*, choice: ModelChoice, depth: int, repetitions: int, forget: bool, as_json: bool) -> None:
    """Time a model's kernels on this device, and keep the winners.

    Later loads use them wherever an op has the same shapes and settings. Under `deterministic`, and on the CPU, only
    kernels that give the same bits compete.
    """
    from infer.compiler.tuning_cache import TuningCache
    from infer.tools.kernel_plan import formats_of, plan_of
    from infer.tools.tune import Tuner

    model, _ = replace(choice, settings={**choice.settings, "tuned": False}).load()
    with model:
        program = model._engine.local
        candidates = choice.plugins.kernels(program.device.info)
        tuner = Tuner(model._engine, candidates, model.vocab_size, min(depth, model.context // 2), repetitions)
        results = {} if forget else tuner.run(note)
        won = {site: result.choice.candidate for site, result in results.items() if result.speedup > 1}
        tuning_cache = TuningCache(program.device)
        tuning_cache.save(tuner.usual, won)
        rows = [
            {
                "stages": ", ".join(entry.stages),
                "formats": formats_of(entry.site),
                "usual": entry.choice.candidate.name,
                "winner": result.choice.candidate.name,
                "rows": entry.site.max_rows,
                "tried": result.tried,
                "speedup": round(result.speedup, 2),
            }
            for entry in plan_of(program.lowered, program.device, candidates)
            if (result := results.get(entry.site)) and result.tried > 1
        ]
    if as_json:
        show_json(rows)
    elif forget:
        show("This model has its usual kernels again.")
    elif not rows:
        show("No op of this model has a second kernel here, so there is nothing to tune.")
    else:
        show_table([list(rows[0]), *(list(row.values()) for row in rows)], numbers=True, labels=4)
        show(f"\n{len(won)} of {len(rows)} changed. The winners are in {tuning_cache.path}.")
