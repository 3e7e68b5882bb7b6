"""The policy for a head's drafts, on make-believe devices whose best draft length follows from arithmetic."""

import random
from types import SimpleNamespace

import pytest

from infer.engine.draft_head import HeadSpeculator
from infer.engine.draft_policy import Acceptance, RoundTimes
from infer.engine.generation import Generation
from infer.engine.options import Options

LONGEST = 7
COSTS = {
    "a large model": lambda length: 1 + 0.15 * length,
    "a small model with a large vocabulary": lambda length: 1 + 0.5 * length,
    "a kernel for four rows": lambda length: 1 + 0.12 * length + 0.8 * (length > 3),
    "many streams": lambda length: 1 + 1.1 * length,
    "multi-step decode is far faster": lambda length: 4 + 0.5 * length if length else 1,
}


class Run:
    def __init__(self):
        self.acceptance = Acceptance()
        self.times = RoundTimes()
        self.rng = random.Random(0)
        self.compiled = set()

    def speed(self, cost, rate, rounds):
        """Tokens in the time of a plain step. The policy is told noisy times, and a huge one for each first run."""
        tokens = seconds = 0
        for _ in range(rounds):
            length = self.times.choose(self.acceptance, LONGEST)
            accepted = next((n for n in range(length) if self.rng.random() >= rate), length)
            self.acceptance.record(length, accepted)
            self.times.record(length, cost(length) * self.rng.uniform(1, 1.1) + 500 * (length not in self.compiled))
            self.compiled.add(length)
            tokens += 1 + accepted
            seconds += cost(length)
        return tokens / seconds


def best_speed(cost, rate):
    return max((1 - rate ** (length + 1)) / (1 - rate) / cost(length) for length in range(LONGEST + 1))


@pytest.mark.parametrize("rate", [0.0, 0.5, 0.8, 0.95])
@pytest.mark.parametrize("device", COSTS)
def test_it_comes_near_the_best_length_and_loses_little_where_none_pays(device, rate):
    speed = Run().speed(COSTS[device], rate, 1500)
    assert speed > 0.92 * best_speed(COSTS[device], rate) and speed > 0.96


def test_it_drafts_again_once_the_text_or_the_costs_allow():
    cost = COSTS["a large model"]
    for before in ((cost, 0.0), (COSTS["many streams"], 0.8)):
        run = Run()
        run.speed(*before, 500)
        run.speed(cost, 0.8, 400)
        assert run.speed(cost, 0.8, 500) > 0.9 * best_speed(cost, 0.8)


@pytest.mark.parametrize(
    ("is_batch_invariant", "temperature", "seed", "lengths"),
    [(False, 1, 1, 1), (False, 0, None, 1), (False, 1, None, 2), (True, 1, 1, 2)],
)
def test_timing_has_no_say_where_it_could_change_a_repeatable_reply(is_batch_invariant, temperature, seed, lengths):
    chosen = set()
    for cost in (COSTS["a large model"], COSTS["many streams"]):
        speculator = HeadSpeculator(SimpleNamespace(max_streams=16), is_batch_invariant=is_batch_invariant)
        jobs = [Generation([1], Options.check("option", {"seed": seed, "temperature": temperature}), 99)]
        for length in [0, 1, 2, 3] * 3:
            speculator.record_round(jobs, length, cost(length), 1)
        chosen.add(speculator.length_for(jobs))
    assert len(chosen) == lengths
