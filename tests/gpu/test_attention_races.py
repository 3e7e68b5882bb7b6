"""Attention with a card's schedules under Oclgrind, in steps that mix sequences."""

import pytest

from devices import require
from oclgrind import under_oclgrind

# Subgroups of 16 leave each query's softmax to one invocation, so no emulated shuffle hides a missing barrier.
SCRIPT = """
from contextlib import closing

from attention_steps import StepsTrial, attention_site
from emulated_card import EmulatedCard
from infer.gpu import gpu_candidates
from infer.settings import Settings

card = EmulatedCard(16, (16, 16, 16), on="opencl")
trial = StepsTrial({site}, {steps})
(candidate,) = (each for each in gpu_candidates(card.info) if each.name == {name!r})
with closing(card.open(card.info, trial.site.settings)) as device:
    trial.check(trial.run(device, candidate.plan(trial.site)), trial.definition, candidate)
"""
MIXED = [{"a": 66, "b": 1}, {"b": 2, "a": 9}, {"a": 1, "b": 1}]
CASES = {
    "a lone token": ("attention_site(3, 1, 256, 1, 'q8', norms=3)", [{"a": 1}] * 18, "flash"),
    "mixed steps": ("attention_site(3, 1, 24, 67, norms=2)", MIXED, "flash"),
    "splits in turn": (
        "attention_site(1, 1, 8, 67, settings=Settings(deterministic=True))",
        [{"a": 67}],
        "flash",
    ),
    "matrix units": ("attention_site(1, 1, 24, 67)", MIXED, "flash, matrix units"),
}


@pytest.mark.thorough
@pytest.mark.parametrize("case", CASES)
def test_it_has_no_race_or_stray_access(case, tmp_path):
    require("opencl")
    site, steps, name = CASES[case]
    assert under_oclgrind(SCRIPT.format(site=site, steps=steps, name=name), tmp_path) == ""
