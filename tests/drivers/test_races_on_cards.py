"""The kernels under Oclgrind with a card's own schedules, which differ from those that software drivers get."""

import pytest

from devices import require
from oclgrind import under_oclgrind

CARD = """
from dataclasses import replace

from cuda_sites import experts, plain_attention, product, silu
from emulated_card import EmulatedCard
from infer import ops

card = EmulatedCard(32, (16, 16, 16), on="opencl")
"""

WITHOUT_BARRIERS = """
import copy
from contextlib import suppress

from infer.compiler.trial import Mismatch
from infer.lang.ir import Barrier, If, Loop

def strip(statements):
    kept = (each for each in statements if not isinstance(each, Barrier))
    return [replace(each, body=strip(each.body)) if isinstance(each, If | Loop) else each for each in kept]

def without_barriers(kernel):
    stripped = copy.copy(kernel)
    stripped.body = strip(kernel.body)
    return stripped

with suppress(Mismatch):
    replace(card, fault=without_barriers).check(product(ops.MatMul(), 64, 1, (9, "Q8_0")), "matvec, int8")
"""

EVERY_CANDIDATE = """
from infer.compiler.kernel_choice import KernelChoice, attempt, matching_candidates
from infer.gpu import gpu_candidates

site = {site}
for candidate in matching_candidates(site, gpu_candidates(card.info)):
    if candidate.op and isinstance(attempt(site, candidate, card.info), KernelChoice):
        card.check(site, candidate.name, pages=0)
"""
SITES = {
    "a product for one token": 'product(ops.MatMul(), 512, 1, (40, "Q4_K"), (9, "Q6_K"))',
    "a gate for a few tokens": 'product(ops.GatedMatMul(silu), 256, 7, *[(33, "Q4_K")] * 2)',
    "a product that is split": 'product(ops.MatMul(), 1024, 16, (9, "Q8_0"))',
    "a product in large tiles": 'product(ops.MatMul(), 64, 131, (70, "F16"))',
    "experts": 'experts(19, ["Q8_0"] * 3, count=3, chosen=2, width=32, inner=32)',
    "attention in decode": "plain_attention(1, 4, 2, 32)",
    "attention in prefill": "plain_attention(35, 2, 1, 32)",
}

# The barriers that stand in for subgroup operations could hide a race, so this card has none.
MODEL = """
from infer.conformance import models
from infer.conformance.models import compare, results_on, tiny_model
from infer.settings import Settings

models.PROMPT = 9  # The simulator is slow.
models.DECODED = 1
plugins = card.plugins
model = tiny_model(plugins, plugins.architectures[{name!r}])
settings = Settings(hide_features=["subgroups"])
wanted = results_on(plugins, model, plugins.backends["reference"].devices()[0], Settings(activations="f32"))
compare(results_on(plugins, model, card.info.restricted(settings), settings), wanted, exact=False)
"""


@pytest.fixture
def findings(tmp_path):
    require("opencl")
    return lambda script: under_oclgrind(CARD + script, tmp_path)


def test_a_product_for_one_token_has_no_race_or_stray_access(findings):
    assert findings('card.check(product(ops.MatMul(), 64, 1, (9, "Q8_0")), "matvec, int8")') == ""


@pytest.mark.thorough
def test_missing_barriers_are_found(findings):
    assert "data race" in findings(WITHOUT_BARRIERS)


@pytest.mark.thorough
@pytest.mark.parametrize("site", SITES)
def test_every_candidate_has_no_race_or_stray_access(findings, site):
    assert findings(EVERY_CANDIDATE.format(site=SITES[site])) == ""


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3moe", "qwen35"])
def test_a_model_has_no_race_or_stray_access(findings, name):
    assert findings(MODEL.format(name=name)) == ""
