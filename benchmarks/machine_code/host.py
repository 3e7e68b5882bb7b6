"""Figure 6: what a step of many streams costs the host, through the real engine over a driver that does no work."""

from __future__ import annotations

import functools
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks import vocabulary
from benchmarks.machine_code.figure import Figure
from benchmarks.machine_code.steps import PaperModel, paper_model
from infer.checkpoints.gguf_writer import write_to
from infer.engine.batcher import Batcher
from infer.engine.generation import Generation
from infer.engine.options import Options
from infer.model.loading import load_tokenizer
from infer.text import Tokenizer
from infer.text.reply import Reader

_STREAMS = 32
_DEPTH = 1024
_LAUNCH_SECONDS = 20e-6
"""A step of 32 streams then lasts about 6 ms, as on a card that meets its target. That sets how many are queued."""
_SLOW_LAUNCH_SECONDS = 100e-6
"""A step then lasts so long that no other is queued behind it."""
_WARM_UP_STEPS = 12
_ROUND_STEPS = 12
_ROUNDS = 5
_LOGIT_DEVIATION = 3.0


@dataclass(frozen=True)
class StepCost:
    """The host's share of a decode step."""

    milliseconds: float
    """Processor time, in the best of several rounds. Waiting for the device takes none."""
    kilobytes: float
    """Read back from the device."""

    def __str__(self) -> str:
        return f"{self.milliseconds:.2f} ms and {self.kilobytes:,.1f} KB"


def sampling_cost() -> Iterator[Figure]:
    model = paper_model()
    sampling = {"temperature": 0.6, "top_p": 0.9, "top_k": 0}
    cost = step_cost(model, _STREAMS, **sampling)
    details = [
        "The device's results read as zeros, and its logits as normal noise. Text is decoded.",
        f"One step at a time, as on a slow card: {step_cost(model, _STREAMS, _SLOW_LAUNCH_SECONDS, **sampling)}.",
        f"Greedy: {step_cost(model, _STREAMS, temperature=0)}. At 64 streams: {step_cost(model, 64, temperature=0)}.",
    ]
    name = f"Host, for a step of {_STREAMS} streams at temperature 0.6 and top-p 0.9"
    yield Figure(f"{name}: time", cost.milliseconds, 1.5, more_is_better=False, unit="ms", details=details)
    yield Figure(f"{name}: bytes read", cost.kilobytes, 64, more_is_better=False, unit="KB")


def step_cost(model: PaperModel, streams: int, launch_seconds: float = _LAUNCH_SECONDS, **options: float) -> StepCost:
    engine = model.engine
    driver = model.driver
    row_bytes = 4 * engine.width
    logits = np.random.default_rng(0).normal(0, _LOGIT_DEVIATION, streams * engine.width).astype(np.float32)

    def contents(nbytes: int) -> NDArray[np.uint8]:
        return np.zeros(nbytes, np.uint8) if nbytes % row_bytes else logits.view(np.uint8)[:nbytes]

    jobs = []
    for seed in range(streams):
        chosen = Options.model_validate({"max_tokens": _DEPTH, "seed": seed, **options})
        prompt = [1] * (_DEPTH + 1)
        job = Generation(prompt, chosen, engine.context, Reader(_tokenizer(), prompt, ()))
        job.uses_cache = False
        job.table = engine.pages.new_table()
        model.pretend_filled(job.table, _DEPTH)
        jobs.append(job)
    batcher = Batcher(engine, model.settings)

    def take_steps(steps: int) -> StepCost:
        tokens_before = sum(len(job.tokens) for job in jobs)
        goal = len(jobs[0].tokens) + steps
        driver.bytes_read = 0
        started = time.process_time()
        batcher.wait(jobs[0], lambda: len(jobs[0].tokens) >= goal)
        seconds = time.process_time() - started
        for job in jobs:
            job.raise_error()
        taken = (sum(len(job.tokens) for job in jobs) - tokens_before) / streams
        return StepCost(1000 * seconds / taken, driver.bytes_read / 1000 / taken)

    with driver.pretending(contents, launch_seconds):
        with batcher.submitted(jobs):
            take_steps(_WARM_UP_STEPS)
            rounds = [take_steps(_ROUND_STEPS) for _ in range(_ROUNDS)]
        batcher.step()  # This frees the pages.
    return StepCost(min(each.milliseconds for each in rounds), max(each.kilobytes for each in rounds))


@functools.cache
def _tokenizer() -> Tokenizer:
    """A small one, since the only token that it is given is the first."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "tokenizer.gguf"
        with path.open("wb") as file:
            metadata = {"general.architecture": "qwen3", **vocabulary.byte_level(512, "qwen2")}
            write_to(file, metadata, [], advance=lambda count: None)
        return load_tokenizer(path)
