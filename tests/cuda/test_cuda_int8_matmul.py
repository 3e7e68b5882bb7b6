"""The product on int8 tensor cores. Conformance allows for quantised activations; here they are quantised alike."""

from contextlib import closing
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest

from cuda_sites import DECODE, PREFILL, down, product, silu
from infer import ops
from infer.compiler.kernel_choice import choose
from infer.compiler.trial import Trial
from infer.settings import Settings
from infer_cuda.candidates import candidates
from infer_cuda.matmul_candidates import FAST_HALVES

NAME = "matrix units, int8"
CASES = {
    "signed bytes, and a last round that is short": product(ops.MatMul(), 160, 70, (130, "Q8_0")),
    "a zero point": product(ops.MatMul(), 96, 19, (77, "Q4_0")),
    "scales of 32 bits": product(ops.MatMul(), 256, 19, (33, "Q8_K")),
    "minima in groups of 16": product(ops.MatMul(), 256, 19, (33, "Q2_K")),
    "mixed formats": product(ops.MatMul(), 256, 19, (65, "Q4_K"), (9, "Q6_K"), (17, "IQ4_XS")),
    "gated": product(ops.GatedMatMul(silu), 256, 70, (70, "Q5_K"), (70, "Q5_K")),
}


@pytest.mark.parametrize("case", CASES)
def test_it_equals_the_product_by_dot_instructions(backend, info, case):
    site, trial = CASES[case], Trial(CASES[case])
    plans = {each.name: each.plan for each in candidates(info) if each.op is type(site.op)}
    with closing(backend.open(info, site.settings)) as device:
        actual, expected = (trial.run(device, plans[name](site)) for name in (NAME, "tiled, int8"))
    trial.check(actual, trial.definition)
    for got, wanted in zip(chain(*actual), chain(*expected), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())


@pytest.mark.parametrize(
    ("rows", "format", "settings", "chosen"),
    [
        (PREFILL, "Q4_K", {}, True),
        (PREFILL, "F16", {}, False),
        (DECODE, "Q4_K", {}, False),
        (32, "Q4_K", {}, False),
        (PREFILL, "Q4_K", {"deterministic": True}, False),
        (PREFILL, "Q4_K", {"activations": "f32"}, False),
    ],
)
def test_it_is_chosen_for_quantised_prefill_where_halves_are_slow(info, rows, format, settings, chosen):
    site = replace(down(rows, format), settings=Settings(**settings))
    info = replace(info, features=info.features - {FAST_HALVES})
    assert (choose(site, candidates(info), info).candidate.name == NAME) == chosen
