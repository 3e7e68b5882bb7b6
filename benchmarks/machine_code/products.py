"""Figures 3, 5, 7 and 8: the grids and the instructions of the matrix products."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from benchmarks.machine_code.card import MULTIPROCESSORS, WARP, IdleMemory
from benchmarks.machine_code.counts import Counts
from benchmarks.machine_code.figure import Figure, resources
from benchmarks.machine_code.launch import Sample
from benchmarks.machine_code.steps import Stream, paper_model

ROLES = {"Q, K and V": "attn_q", "output": "attn_output", "gate and up": "ffn_gate", "down": "ffn_down"}
_DEPTH = 64
FEW_LAYERS = 3


def down_workgroups() -> Iterator[Figure]:
    model = paper_model()
    counts = {}
    details = []
    for rows in (5, 8, 9, 16, 32, 64):
        for launch, matrices in model.step([Stream(_DEPTH)] * rows).products("ffn_down"):
            sample = Sample.of(launch, matrices, size=2)
            counts[rows, launch.code] = sample.workgroups
            reads = sample.counts.loaded_bytes.sum() * sample.scale / _nbytes(matrices)
            details.append(
                f"{rows} rows: {sample.workgroups} workgroups read the weights {reads:.1f} times, in "
                f"{sample.counts.instructions * sample.scale / 1e6:.1f} million instructions, "
                f"with {_megabytes_in_flight(sample):.2f} MB in flight. {resources(sample.counts.code)}"
            )
    least = min(count for (rows, _), count in counts.items() if rows == 32)
    yield Figure("Down projection at 32 rows: workgroups", least, 256, more_is_better=True, details=details)


def prefill_waves() -> Iterator[Figure]:
    """A wave is as many workgroups as the card holds at a time."""
    model = paper_model()
    chunk = model.engine.token_budget(0)
    waves = {}
    details = [f"A step of {chunk} tokens is judged, which is the card's chunk."]
    for rows in sorted({chunk, min(chunk, 512)}, reverse=True):
        step = model.step([Stream(0, rows)])
        for role, tensor in ROLES.items():
            for launch, matrices in step.products(tensor):
                code = launch.code
                workgroups = len(launch.with_work(matrices))
                waves[rows, role, code] = workgroups / (MULTIPROCESSORS * code.resident)
                source = f"from {workgroups} workgroups. {resources(code)}"
                details.append(f"{rows} rows, {role}: {waves[rows, role, code]:.2f} {source}")
    least = min(value for (rows, *_), value in waves.items() if rows == chunk)
    name = f"Prefill products: least waves over {MULTIPROCESSORS} SMs"
    yield Figure(name, least, 1.9, more_is_better=True, details=details)


def codebook_instructions() -> Iterator[Figure]:
    for format, target, others in (("IQ4_XS", 2.5, ("IQ4_NL", "MXFP4", "Q4_K")), ("IQ3_XXS", 5, ())):
        value, details = instructions_a_weight(format)
        for other in others:
            details += instructions_a_weight(other)[1]
        yield Figure(f"Instructions a weight: {format}", value, target, more_is_better=False, details=details)


def instructions_a_weight(format: str) -> tuple[float, list[str]]:
    """A thread's instructions for each weight in the inner loops of the gate and up projection of one row."""
    model = paper_model(format=format, layers=FEW_LAYERS)
    ((launch, matrices),) = model.step([Stream(_DEPTH)]).products("ffn_gate")
    sample = Sample.of(launch, matrices)
    counts = sample.counts
    weights = model.elements(matrices) / sample.scale
    inner, share = inner_loops(counts)
    value = WARP * sum(counts.issued[at] for at in inner) / (weights * share)
    in_all = WARP * counts.instructions / weights
    return value, [
        f"{format}: {value:.2f} in the inner loops, {in_all:.2f} in all. {resources(counts.code)}",
        f"  commonest there: {counts.commonest(inner)}",
    ]


def inner_loops(counts: Counts) -> tuple[set[int], float]:
    """The innermost loops that both load weights and multiply, and the share of the products that they do.

    Where no loop does both, it is all that follows the first load of a weight.
    """
    multiply = counts.main_multiply()
    inner: set[int] = set()
    for loop in counts.code.loops:
        if counts.loads.intersection(loop) and counts.of(multiply, among=loop) and inner.isdisjoint(loop):
            inner.update(loop)
    inner = inner or set(range(min(counts.loads), len(counts.issued)))
    return inner, counts.of(multiply, among=inner) / counts.of(multiply)


def prologue_share() -> Iterator[Figure]:
    model = paper_model()
    step = model.step([Stream(_DEPTH)])
    shares = []
    details = []
    for role, tensor in ROLES.items():
        for launch, matrices in step.products(tensor):
            sample = Sample.of(launch, matrices)
            counts = sample.counts
            share = counts.before_first_load / counts.instructions
            shares += [share] if tensor == "ffn_gate" else []
            details.append(
                f"{role}: {share:.0%} before the first load and {counts.before_first_use / counts.instructions:.0%} "
                f"before its use, of {counts.instructions * sample.scale / 1e6:.2f} million in {sample.workgroups} "
                f"workgroups, with {_megabytes_in_flight(sample):.2f} MB in flight. {resources(counts.code)}"
            )
    name = "Gate and up: share of instructions before the first weight load"
    yield Figure(name, 100 * max(shares), 15, more_is_better=False, unit="%", details=details)


def _nbytes(memories: Sequence[IdleMemory]) -> int:
    return sum(memory.nbytes for memory in memories)


def _megabytes_in_flight(sample: Sample) -> float:
    return min(sample.workgroups, MULTIPROCESSORS * sample.counts.code.resident) * sample.bytes_a_round_trip / 1e6
