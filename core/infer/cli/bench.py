from __future__ import annotations

import click

from infer.cli.choice import ModelChoice, model_flags
from infer.cli.flags import count_flag, json_flag
from infer.cli.help import Command
from infer.cli.output import note, show_json, show_table
from infer.errors import NoTokenizer, UsageError


@click.command(cls=Command)
@model_flags
@count_flag("-p", "--prompt-tokens", "prompt", default=256, least=0, about="Tokens to prefill.")
@count_flag("-n", "--new-tokens", "tokens", default=64, least=0, about="Tokens to decode.")
@count_flag("--depth", default=0, least=0, about="Tokens already in the context.")
@count_flag("--batch", default=1, least=1, about="Sequences that run together.")
@count_flag("-r", "--repetitions", default=5, least=1, about="Runs after the warm-up.")
@json_flag
def bench(
    *, choice: ModelChoice, prompt: int, tokens: int, depth: int, batch: int, repetitions: int, as_json: bool
) -> None:
    """Measure the speed of prefill and decode.

    Tokens are random, and are counted as llama-bench counts them. Each figure is the median of the runs.
    """
    from statistics import median

    from infer.tools.bench import measure

    if not prompt and not tokens:
        raise UsageError("-p and -n are both 0, which leaves nothing to measure. Raise one of them.")
    model, load_s = choice.without_default_head().load()
    with model:
        model._check_writer()
        try:
            tokenizer = model.tokenizer
        except NoTokenizer:
            tokenizer = None
        _warm_up, *runs = [
            measure(model._batcher, tokenizer, prompt=prompt, tokens=tokens, depth=depth, batch=batch)
            for _ in range(1 + repetitions)
        ]
    prefill = [run.prefill_tokens_per_s for run in runs]
    decode = [run.decode_tokens_per_s for run in runs]
    if as_json:
        show_json({"load_s": load_s, "prefill_tokens_per_s": median(prefill), "decode_tokens_per_s": median(decode)})
        return
    note(f"{model.arch} on {model.backend}, {model.device}; loaded in {load_s:.2f} s; depth {depth}, batch {batch}")
    rows = [
        (test, count, *(f"{statistic(rates):.1f}" for statistic in (median, min, max)))
        for test, count, rates in (("prefill", prompt, prefill), ("decode", tokens, decode))
        if count
    ]
    show_table([("", "tokens", "tokens/s", "slowest", "fastest"), *rows], numbers=True)
