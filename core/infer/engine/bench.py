"""Speed on random tokens, counted as `llama-bench` counts it, through the same steps that users' requests take."""

from __future__ import annotations

import random
from contextlib import ExitStack

from infer.engine.engine import Engine, Feed
from infer.engine.generation import Generation
from infer.engine.options import Options
from infer.engine.stream import Timings, advance
from infer.errors import UsageError
from infer.text import Tokenizer


def measure(
    engine: Engine, tokenizer: Tokenizer | None, *, prompt: int, tokens: int, depth: int = 0, batch: int = 1
) -> Timings:
    """Two separate runs, each of `batch` sequences that already hold `depth` tokens.

    One reads `prompt` tokens. The other takes `tokens` steps, each waiting for the greedy choice of the last.
    """
    if (needed := depth + max(prompt, tokens) + 1) > engine.context:
        raise UsageError(f"this needs a context of {needed} tokens, and there are {engine.context}. Raise --context.")
    reading = _run(engine, tokenizer, depth, prompt, 1, batch) if prompt else Timings()
    writing = _run(engine, tokenizer, depth, 1, tokens, batch) if tokens else Timings()
    return Timings(
        reading.prefill_tokens,
        reading.prefill_s,
        writing.prefill_tokens + writing.decode_tokens,
        writing.prefill_s + writing.decode_s,
    )


def _run(engine: Engine, tokenizer: Tokenizer | None, depth: int, prompt: int, tokens: int, batch: int) -> Timings:
    options, timings, draw = (
        Options.check("option", {"max_tokens": tokens, "ignore_eos": True}),
        Timings(),
        random.Random(0),
    )
    with ExitStack() as stack:
        running = []
        for _ in range(batch):
            ids = draw.choices(range(engine.program.width), k=depth + prompt)
            table = stack.enter_context(engine.sequence())
            while (start := table.length) < depth:
                # Asking for logits makes the device finish, so that none of this is timed.
                with engine.step([Feed(table, ids[start : min(start + engine.room(start), depth)])]):
                    pass
            running.append((Generation(ids, options, tokenizer, engine.context), table))
        while running := [(generation, table) for generation, table in running if not generation.finish_reason]:
            advance(engine, running, timings)
    return timings
