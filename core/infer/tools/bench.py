"""Speed on random tokens, counted as `llama-bench` counts it, through the same steps that users' requests take."""

from __future__ import annotations

import random
import time

from infer.engine.batcher import Batcher
from infer.engine.engine import BatchEntry
from infer.engine.generation import Generation
from infer.engine.job import Timings
from infer.engine.options import greedy
from infer.errors import UsageError
from infer.text import Tokenizer
from infer.text.reply import Reader


def measure(
    batcher: Batcher, tokenizer: Tokenizer | None, *, prompt: int, tokens: int, depth: int = 0, batch: int = 1
) -> Timings:
    """Time prefill and decode apart, on `batch` sequences that already hold `depth` tokens, with no prefix cache.

    Prefill reads `prompt` tokens. Decode takes `tokens` steps, each waiting for the greedy choice of the last.
    """
    needed = depth + max(prompt, tokens) + 1
    context = batcher.engine.context
    if needed > context:
        raise UsageError(f"this needs a context of {needed} tokens, and there are {context}. Raise --context.")
    prefill_s = _seconds(batcher, tokenizer, depth, prompt, 1, batch) if prompt else 0.0
    decode_s = _seconds(batcher, tokenizer, depth, 1, tokens, batch) if tokens else 0.0
    return Timings(batch * prompt, prefill_s, batch * tokens, decode_s)


def _seconds(batcher: Batcher, tokenizer: Tokenizer | None, depth: int, prompt: int, tokens: int, batch: int) -> float:
    engine = batcher.engine
    generator = random.Random(0)
    jobs = []
    for _ in range(batch):
        ids = generator.choices(range(engine.width), k=depth + prompt)
        job = Generation(ids, greedy(tokens), engine.context, Reader(tokenizer, ids, ()) if tokenizer else None)
        job.uses_cache = False
        job.table = engine.pages.new_table()
        while job.table.length < depth:
            start = job.table.length
            # Asking for logits makes the device finish, so that none of this is timed.
            with engine.step([BatchEntry(job.table, ids[start : min(start + engine.token_budget(start), depth)])]):
                pass
        jobs.append(job)
    started = time.perf_counter()
    batcher.finish(jobs)
    return time.perf_counter() - started
