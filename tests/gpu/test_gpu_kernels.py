"""Which kernels published shapes get, and what conformance cannot see of them."""

from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest

from cuda_sites import DECODE, FEW, PREFILL, delta_net, down, experts, mamba2, plain_attention, product, silu, site
from devices import usable
from infer import ops
from infer.backend import DeviceInfo, Limits
from infer.compiler.kernel_choice import KernelChoice, attempt, choose
from infer.compiler.trial import Trial
from infer.gpu import gpu_candidates
from infer.lang.ir import Let, walk
from infer.placement.devices import choose_device
from infer.plugins import Plugins
from infer.settings import Settings
from infer.step import Span, body_table
from infer.tensor import Rows, Slots, Vector

LEAST = Limits(workgroup=128, shared=16 << 10, bindings=8, groups=65_535)


def with_vector(where, op, index, width):
    """A site with another op, which has one more input."""
    inputs = [operand.spec for operand in where.inputs]
    inputs.insert(index, Vector(width))
    return site(op, inputs, [operand.spec.width for operand in where.outputs], where.max_rows)


_EXPERTS = experts(PREFILL, ["MXFP4"] * 3, count=32, chosen=4, width=2880, inner=2880)
_ATTENTION = plain_attention(PREFILL, 64, 8, 64)
PUBLISHED = {
    "experts with biases in prefill": (with_vector(_EXPERTS, _EXPERTS.op, 5, 32 * 3 * 2880), "tiled, int8"),
    "sinks in prefill": (with_vector(_ATTENTION, replace(_ATTENTION.op, sinks=True), 5, 64), "flash"),
    "one token's experts": (experts(DECODE), "matvec, int8"),
    "experts in prefill": (experts(PREFILL, count=256, inner=512), "tiled, int8"),
    "deterministic experts": (replace(experts(PREFILL), settings=Settings(deterministic=True)), "matvec, int8"),
    "routing": (site(ops.Route(8), [Rows(256)], [16], PREFILL), "ranks"),
    "delta net": (delta_net(PREFILL), "registers"),
    "heads of 256 in decode": (plain_attention(DECODE, 16, 2, 256), "flash"),
    "heads of 256 in prefill": (plain_attention(PREFILL, 24, 4, 256, cap=50.0), "flash"),
    "heads of 512 in decode": (plain_attention(DECODE, 8, 1, 512), "flash"),
    "heads of 512 in prefill": (plain_attention(PREFILL, 8, 2, 512), "flash"),
    "an image's attention": (plain_attention(4096, 16, 16, 72, causal=False), "flash"),
    "an image's product": (product(ops.MatMul(), 4304, 4096, (1152, "F16")), "tiled"),
    "one bit for a few tokens": (down(FEW, "Q1_0"), "matvec, int8"),
}


def on_the_least_device(where):
    info = DeviceInfo("any", "0", "the least", "gpu", features=frozenset({"int8-dot"}), limits=LEAST)
    return choose(where, gpu_candidates(info), info)


@pytest.mark.parametrize("case", PUBLISHED)
def test_the_least_device_gets_a_tuned_kernel(case):
    where, name = PUBLISHED[case]
    assert on_the_least_device(where).candidate.name == name


@pytest.mark.parametrize("format", ["Q1_0", "PQ2_0"])
def test_narrow_codes_are_read_sixteen_bytes_at_a_time_and_not_looked_up(format):
    where = down(DECODE, format)
    launch = on_the_least_device(where).launches[-1]
    reads = [each for each in walk(launch.code.body) if isinstance(each, Let) and each.memory]
    # For each of four rows, the codes and then a scale.
    assert [each.op for each in reads if each.memory.key == where.inputs.weights[0]] == ["load4"] * 4 + ["load"] * 4
    assert not any(each.memory.space == "table" for each in reads)


@contextmanager
def runner(backend, settings):
    """Gives a function that runs a trial with the kernel that a model would get."""
    with usable(backend):
        plugins = Plugins()
        info = choose_device(plugins, backend, None)
        with closing(plugins.backends[backend].open(info, settings)) as device:
            yield lambda trial: trial.run(device, choose(trial.site, plugins.kernels(info), info).launches)


BEYOND_CONFORMANCE = {
    "floats that end within a chunk, in decode": product(ops.MatMul(), 72, DECODE, (31, "F16")),
    "floats that end within a chunk, in tiles": replace(
        product(ops.MatMul(), 72, 9, (31, "F16")), settings=Settings(activations="f32")
    ),
    "floats that end within a fragment": product(ops.MatMul(), 72, 9, (31, "F16")),
    "runs of chunks in several rounds": product(ops.MatMul(), 80 * 128, 5, (9, "Q1_0")),
    "more experts than choices": experts(9, ["Q8_0"] * 3, count=40, chosen=2, width=32, inner=64),
    "sequences cut into runs": site(ops.Convolve(4), [Rows(5), Vector(20), Slots(15)], [5], 19),
}


@pytest.mark.parametrize("case", BEYOND_CONFORMANCE)
def test_a_path_that_conformance_does_not_reach_meets_the_definition(case):
    trial = Trial(BEYOND_CONFORMANCE[case])
    with runner("cuda", trial.site.settings) as run:
        trial.check(run(trial), trial.definition)


TUNABLE = {
    "several matrices": product(ops.MatMul(), 256, DECODE, (601, "Q4_K"), (70, "Q6_K"), (531, "Q8_0")),
    "a gate for a few tokens": product(ops.GatedMatMul(silu), 2048, 7, *[(299, "Q8_0")] * 2),
    "a gate in tiles": product(ops.GatedMatMul(silu), 96, 131, *[(70, "Q8_0")] * 2),
    "one token's experts": experts(DECODE, ["Q8_0"] * 3, count=5, chosen=3, width=288, inner=160),
    "experts in tiles": experts(67, ["Q8_0"] * 3, count=3, chosen=2, width=64, inner=32),
    "attention in decode": plain_attention(DECODE, 8, 1, 16),
    "attention in prefill": plain_attention(19, 8, 2, 16),
}


@pytest.mark.parametrize(
    ("backend", "case"),
    [
        pytest.param(backend, case, marks=() if (backend, n) == ("vulkan", 0) else pytest.mark.thorough)
        for backend in ("vulkan", "cuda")
        for n, case in enumerate(TUNABLE)
    ],
)
def test_every_schedule_that_tuning_tries_meets_the_definition(backend, case):
    trial, plugins = Trial(TUNABLE[case]), Plugins()
    with usable(backend) as info, closing(plugins.backends[backend].open(info, Settings())) as device:
        variants = choose(trial.site, plugins.kernels(info), info).candidate.variants
        choices = [each for variant in variants if isinstance(each := attempt(trial.site, variant, info), KernelChoice)]
        assert choices
        for choice in choices:
            trial.check(trial.run(device, choice.launches), trial.definition)


def outputs(run, where, steps):
    """Of one sequence. A step is how many tokens of another go first, and then how many of its own."""
    trial, rng = Trial(where), np.random.default_rng(0)
    given = [(n, operand) for n, operand in enumerate(where.inputs) if isinstance(operand.spec, Rows)]
    rows = {o: where.op.legal(n, rng.standard_normal((40, o.spec.width), np.float32)) for n, o in given}
    pages, start, template = np.zeros((1, 1), np.int32), 0, trial._steps[0]
    trial._steps = []
    for others, count in steps:
        spans = [Span([0] * others, 0, pages + 1, slot=1), Span([0] * count, start, pages)][not others :]
        order = np.r_[40 - others : 40, start : start + count]
        trial._steps.append(replace(template, table=body_table(spans), rows={o: x[order] for o, x in rows.items()}))
        start += count
    return np.concatenate([out[others:] for (out,), (others, _) in zip(run(trial), steps, strict=True)])


BATCHED = {
    "experts": lambda rows: experts(rows, ["Q8_0"] * 3, count=5, chosen=2, width=64, inner=32),
    "delta net": lambda rows: delta_net(rows, 1, 2, 32),
    "Mamba-2": lambda rows: mamba2(rows, 2, 8, 32),
    "convolution": lambda rows: site(ops.Convolve(4), [Rows(5), Vector(20), Slots(15)], [5], rows),
}


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=pytest.mark.thorough) if c == "Mamba-2" else c for c in BATCHED]
)
def test_deterministic_rows_are_bit_identical_however_they_are_batched(case):
    settings = Settings(deterministic=True)
    alone, batched = (replace(BATCHED[case](rows), settings=settings) for rows in (1, 40))
    with runner("vulkan", settings) as run:
        expected = outputs(run, alone, [(0, 1)] * 37)
        for steps in ([(0, 37)], [(3, 2), (1, 18), (0, 17)]):
            assert np.array_equal(outputs(run, batched, steps), expected)


def test_attention_both_ways_is_bit_identical_beside_any_other_sequence():
    where = plain_attention(40, 1, 1, 16, causal=False)
    where = replace(where, op=replace(where.op, window=9), settings=Settings(deterministic=True))
    with runner("cuda", where.settings) as run:
        assert np.array_equal(outputs(run, where, [(0, 37)]), outputs(run, where, [(3, 37)]))


@pytest.mark.parametrize(
    ("logits", "chosen"),
    [([0, 1, 1, 0, 1], [1, 2, 4]), ([np.nan] * 5, [0, 1, 2]), ([-np.inf, 2, -np.inf, -np.inf, -np.inf], [1, 0, 2])],
)
def test_ties_go_to_the_lower_expert_whatever_the_logits_hold(logits, chosen):
    trial = Trial(site(ops.Route(3), [Rows(5)], [6], 1))
    for step in trial._steps:
        step.rows[trial.site.inputs.logits] = np.array([logits], np.float32)
    with runner("vulkan", Settings()) as run:
        assert run(trial)[0][0][0, :3].tolist() == chosen
