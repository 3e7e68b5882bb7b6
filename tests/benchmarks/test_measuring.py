import itertools
import math
import sys

import numpy as np
import pytest

from benchmarks.accuracy import mean_kl
from benchmarks.ceilings import Ceilings, Machine
from benchmarks.compare import top_speed
from benchmarks.plot import Bar, bars_in
from benchmarks.processes import run
from benchmarks.report import markdown
from benchmarks.rounds import Spread, alternate
from benchmarks.speed import Trial
from benchmarks.table import Figure
from benchmarks.work import Work
from infer import InferError


def test_sides_take_turns_at_going_first():
    clock = itertools.count().__next__
    assert alternate(3, clock, clock) == [[0, 3, 4], [1, 2, 5]]


def test_ratios_are_taken_within_rounds():
    assert f"{Spread.of([10, 30, 80]) / Spread.of([5, 30, 20]):.1f}" == "2.0 (1.0 to 4.0)"


def test_kl_is_weighted_by_the_exact_side_and_ignores_offsets():
    exact, approximate = np.log([[0.5, 0.5], [0.1, 0.9]]), np.log([[0.25, 0.75], [0.1, 0.9]]) + 1000
    assert mean_kl(exact, approximate) == pytest.approx((0.5 * math.log(2) + 0.5 * math.log(2 / 3)) / 2)


def test_the_ceiling_of_decode_counts_the_cache_halfway_through():
    work, trial = Work(weight_bytes=600, multiply_adds=50, caches=((2, None),)), Trial(1, 8, tokens=20, depth=90)
    assert top_speed(work, trial, Ceilings(3000, 1, 0, 500, "plain")) == {"prefill": 10, "decode": 3}


def test_streams_share_the_reading_of_the_weights():
    work, trial = Work(weight_bytes=600, multiply_adds=50, caches=((2, None),)), Trial(1, 8, tokens=20, depth=90)
    assert top_speed(work, trial, Ceilings(3000, 1, 0, 500, "plain"), streams=3)["decode"] == 5


def test_a_figure_shows_the_speeds_the_ratio_to_the_faster_peer_and_the_share_of_the_ceiling():
    ours, llama, ik, ceiling = (Spread.of([each]) for each in (120, 40, 48, 160))
    figure = Figure("a", "decode", ours, {"llama.cpp": llama, "ik_llama.cpp": ik}, ceiling)
    assert figure.cell() == "**2.50** (2.50–2.50), 75%<br>120 / 40.0 / 48.0"


def test_the_plot_has_a_bar_for_each_ratio_of_the_first_table():
    rows = [{"Model": "a, F16", "Zen 3, prefill": "", "Zen 3, decode": "**2.50** (2.10–2.70), 75%<br>120 / 40.0 / –"}]
    page = f"# Speed\n\n{markdown(rows)}\n\n{markdown(rows)}\n"
    assert bars_in(page) == [Bar("a, F16", "Zen 3", "decode", 2.5, 2.1, 2.7)]


def test_the_loops_of_the_ceilings_are_not_optimised_away():
    ceilings = Machine(threads=1, nbytes=2**26).ceilings()
    assert ceilings.bytes_per_s < 1e12
    assert ceilings.multiply_adds_per_s < 5e12


def test_a_process_is_timed_to_its_first_output():
    finished = run(sys.executable, "-c", "import time; b = b'x' * 10**8; time.sleep(0.1); print('done')")
    assert finished.output == "done\n"
    assert finished.first_output_s > 0.1
    assert finished.peak_bytes > 10**8


def test_a_process_that_fails_is_quoted():
    with pytest.raises(InferError, match="status 1:\nno such model"):
        run(sys.executable, "-c", "raise SystemExit('no such model')")


def test_tables_line_up():
    assert markdown([{"Model": "a", "s": "1.25"}]) == "| Model | s    |\n| ----- | ---- |\n| a     | 1.25 |"
