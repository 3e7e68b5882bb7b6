"""Figures 1, 2 and 4: how attention fills the card, what prefill spends on a multiply-add, and decode's loads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from benchmarks.machine_code.card import MULTIPROCESSORS
from benchmarks.machine_code.figure import Figure, number, resources
from benchmarks.machine_code.launch import Launch, Sample, spread
from benchmarks.machine_code.steps import PaperModel, Step, Stream, paper_model

DEPTH = 4096
"""The tokens that a sequence holds. One stream's pages are then enough for every workgroup of the target."""
_SHALLOW = 1024
_LEAST_WORKGROUPS = 256
_OTHER_SHAPES = ("qwen3-30b-a3b", "qwen3.5-0.8b", "qwen3.5-35b-a3b")
_OTHER_LAYERS = 12


def least_workgroups() -> Iterator[Figure]:
    model = paper_model()
    steps = {f"{rows} streams": [Stream(DEPTH)] * rows for rows in range(1, 65)}
    steps |= {f"a draft of {rows} rows": [Stream(DEPTH, rows)] for rows in (5, 9)}
    steps["8 streams beside a prompt of 24"] = [*[Stream(DEPTH)] * 8, Stream(0, 24)]
    enough = 2 * _LEAST_WORKGROUPS

    def count(streams: Sequence[Stream]) -> int:
        step = model.step(streams)
        return min(max(len(each.with_work(step.caches, enough)) for each in step.binding(step.caches)), enough)

    counts = {name: count(streams) for name, streams in steps.items()}
    worst = min(counts, key=counts.__getitem__)
    shown = [f"{rows} streams" for rows in (1, 2, 8, 9, 16, 32, 64)] + list(steps)[64:]
    shallow = (f"{rows} streams: {count([Stream(_SHALLOW)] * rows)}" for rows in (1, 2, 9, 32))
    details = [
        f"The least is for {worst}. A workgroup has work if it reads the KV cache. Counting stops at {enough}.",
        f"At depth {DEPTH:,}: " + "; ".join(f"{name}: {counts[name]}" for name in shown),
        f"At depth {_SHALLOW:,}, not judged: " + "; ".join(shallow),
    ]
    name = "Attention: least workgroups with work, over 1 to 64 rows"
    yield Figure(name, counts[worst], _LEAST_WORKGROUPS, more_is_better=True, details=details)


def prefill_multiply_adds() -> Iterator[Figure]:
    """Only the multiply-adds that the definition needs count, so padding and masked scores are overhead."""
    model = paper_model()
    rows = model.engine.token_budget(DEPTH)
    step = model.step([Stream(DEPTH, rows)])
    needed = 2 * model.shape.heads * model.shape.head_dim * sum(range(DEPTH + 1, DEPTH + rows + 1))
    instructions = 0.0
    details = [f"A chunk of {rows} tokens at depth {DEPTH:,}, over every launch that binds the KV cache."]
    for launch in step.binding(step.caches):
        working = launch.with_work(step.caches)
        others = sorted(set(range(launch.size)) - set(working))
        for workgroups in filter(None, (working, others)):
            counts = launch.interpret(spread(workgroups), step.caches)
            issued = counts.instructions * len(workgroups) / counts.workgroups
            instructions += issued
            details += [resources(counts.code), f"  {len(workgroups)} workgroups issue {issued / 1e6:.3g} million"]
            details[-1] += f"; commonest: {counts.commonest()}"
    name = "Prefill attention: multiply-adds a warp instruction"
    yield Figure(name, needed / instructions, 150, more_is_better=True, details=details)


def bytes_in_flight() -> Iterator[Figure]:
    models = {"qwen3-8b": paper_model()} | {shape: paper_model(shape, layers=_OTHER_LAYERS) for shape in _OTHER_SHAPES}
    details = [f"One stream at depth {DEPTH:,}. Bytes that are loaded more than once count once."]
    megabytes = []
    for shape, model in models.items():
        step = model.step([Stream(DEPTH)])
        sample = Sample.of(_reader(step), step.caches)
        resident = min(sample.workgroups, MULTIPROCESSORS * sample.counts.code.resident)
        useful = min(_cache_bytes(model) / (sample.counts.loaded_bytes.sum() * sample.scale), 1)
        megabytes.append(resident * sample.bytes_a_round_trip * useful / 1e6)
        details.append(
            f"{shape}: {megabytes[-1]:.2f} MB, from {resident} workgroups × {number(sample.bytes_a_round_trip)} B "
            f"a round trip × {useful:.2f} needed. {resources(sample.counts.code)}"
        )
    name = "Decode attention: bytes of loads in flight"
    yield Figure(name, min(megabytes), 1.5, more_is_better=True, unit="MB", details=details)


def _reader(step: Step) -> Launch:
    """The launch in which the most workgroups read the cache."""
    return max(step.binding(step.caches), key=lambda launch: len(launch.with_work(step.caches)))


def _cache_bytes(model: PaperModel) -> int:
    """The keys and values of one layer, in f16."""
    return 2 * 2 * model.shape.kv_heads * model.shape.head_dim * (DEPTH + 1)
