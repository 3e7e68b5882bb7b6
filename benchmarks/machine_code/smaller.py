"""The lesser causes of slowness that can be counted. They have no targets."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.machine_code.counts import Counts
from benchmarks.machine_code.figure import number, resources
from benchmarks.machine_code.launch import Sample, spread
from benchmarks.machine_code.products import FEW_LAYERS, ROLES, inner_loops
from benchmarks.machine_code.steps import Stream, paper_model

_DEPTH = 1024


def smaller_items() -> Iterator[str]:
    yield "\nThe inner loops of the prefill products, at the card's chunk"
    yield from _prefill_products()
    yield "\nEvery kernel of a layer"
    yield from _layer_kernels()
    yield "\nThe experts of qwen3-30b-a3b, for one row"
    yield from _experts()


def _prefill_products() -> Iterator[str]:
    for format, model, roles in (
        ("Q4_K_M", paper_model(), ("Q, K and V", "down")),
        ("BF16", paper_model(format="BF16", layers=FEW_LAYERS), ("down",)),
    ):
        step = model.step([Stream(0, model.engine.token_budget(0))])
        for role in roles:
            for launch, matrices in step.products(ROLES[role]):
                sample = Sample.of(launch, matrices, size=1)
                counts = sample.counts
                inner, _ = inner_loops(counts)
                multiply = counts.main_multiply()
                products = counts.of(multiply, among=inner)
                yield (
                    f"  {format}, {role} in {model.formats(matrices)}: "
                    f"{sum(counts.issued[at] for at in inner) / products:.1f} instructions and "
                    f"{counts.of('LDSM', among=inner) / products:.2f} ldmatrix for each {_spelling(counts, multiply)}; "
                    f"{number(sample.bytes_a_round_trip)} B of weights a round trip"
                )
                yield f"    commonest: {counts.commonest(inner)}"


def _layer_kernels() -> Iterator[str]:
    """From one launch that binds a layer's first matrix to the one that binds the next layer's."""
    model = paper_model()
    for title, streams in (
        ("One stream", [Stream(_DEPTH)]),
        ("32 streams", [Stream(_DEPTH)] * 32),
        ("A chunk of a prompt", [Stream(0, model.engine.token_budget(0))]),
    ):
        step = model.step(streams)
        first, end = (len(step.binding([step.matrices[f"blk.{n}.attn_q.weight"]])[0].earlier) for n in (1, 2))
        yield f"  {title}: {end - first} launches"
        for launch in step.launches[first:end]:
            counts = launch.interpret(spread(range(launch.size), 2))
            opcodes = {each.opcode for each in launch.code.instructions}
            overlap = "; programmatic dependent launch" if "ACQBULK" in opcodes else ""
            yield f"    {resources(launch.code)}; {launch.size} workgroups; {_bank_conflicts(counts)}{overlap}"


def _experts() -> Iterator[str]:
    """Which experts are chosen is data, so their loads cannot be followed. The multiplications can."""
    step = paper_model("qwen3-30b-a3b", layers=FEW_LAYERS).step([Stream(_DEPTH)])
    for launch, matrices in step.products("ffn_gate_inp"):
        yield f"  router: {len(launch.with_work(matrices))} workgroups. {resources(launch.code)}"
    for launch in step.binding([step.matrices["blk.1.ffn_down_exps.weight"]]):
        counts = launch.interpret([0])
        multiply = _spelling(counts, counts.main_multiply())
        yield f"  down: {launch.size} workgroups multiply with {multiply}. {resources(launch.code)}"


def _spelling(counts: Counts, opcode: str) -> str:
    """The commonest form of an opcode, with its modifiers."""
    instructions = counts.code.instructions
    at = max((at for at, each in enumerate(instructions) if each.opcode == opcode), key=counts.issued.__getitem__)
    return ".".join((opcode, *instructions[at].modifiers))


def _bank_conflicts(counts: Counts) -> str:
    conflicts = {at: ways for at, ways in counts.bank_conflicts.items() if ways > 1}
    if not conflicts:
        return "no bank conflicts"
    worst = max(conflicts, key=conflicts.__getitem__)
    accesses = sum(counts.issued[at] for at in counts.bank_conflicts)
    passes = accesses + sum(counts.issued[at] * (ways - 1) for at, ways in conflicts.items())
    opcode = counts.code.instructions[worst].opcode
    return f"bank conflicts up to {conflicts[worst]}-way ({opcode}), {passes / accesses:.2f}-way on average"
