"""The device report keeps what it has, whatever a backend does."""

import sys
from dataclasses import asdict

import pytest
from click.testing import CliRunner

from benchmarks.devices.__main__ import main
from benchmarks.devices.document import render
from benchmarks.devices.launches import seconds_of_each
from benchmarks.devices.plan import SIZES, Check, Device, Job, Outcome, Stage, allowance, sizes_for, stages_for
from benchmarks.devices.results import FIND_DEVICE, Results
from benchmarks.devices.runner import Runner
from benchmarks.devices.session import Session
from devices import require

SCRIPTED_WORKER = """
import logging, os, time
from benchmarks.devices.worker import serve

class Session:
    def cell(self, act):
        if act == "crash":
            os.abort()
        if act == "hang":
            time.sleep(600)
        if act == "raise":
            raise ValueError("planted")
        logging.getLogger("infer").warning("a kernel is dropped")
        return {"status": "pass"}

serve(lambda job: Session())
"""


def device(backend, kind="gpu", priority=0, sizes="card", memory=None):
    return Device(
        backend, kind, priority, f"a {kind}", [], memory, ["arch/qwen3", "matmul/Q4_K", "attention", "norm"], sizes
    )


def cells(*acts):
    return [Check("cell", (act,)) for act in acts]


def scripted(tmp_path, jobs, source=SCRIPTED_WORKER):
    """The runner, its results, and every version of the report that it saves."""
    results = Results()
    reports = []
    runner = Runner(results, tmp_path, 600, lambda: reports.append(render(results)), [sys.executable, "-c", source])
    runner.plan([Stage(jobs, 1)])
    return runner, results, reports


def test_a_crash_or_an_error_costs_one_check_and_stops_no_backend(tmp_path):
    jobs = [Job("first", cells("a", "crash", "raise", "b")), Job("second", cells("c"))]
    runner, results, reports = scripted(tmp_path, jobs)
    runner.run([Stage([job], 1) for job in jobs])
    assert [each.status for each in results.outcomes.values()] == ["done", "failed", "failed", "done", "done"]
    assert "- first: crash: the process ended with signal 6" in reports[-1]
    assert "- first: raise: ValueError: planted" in reports[-1]
    assert reports[-1].count("- first: a kernel is dropped") == 1
    assert "- second: c" in reports[0] and "Not reached" not in reports[-1]
    assert any("ValueError" in report and "- second: c" in report for report in reports)


@pytest.mark.thorough
def test_a_hang_is_cut_off_and_the_report_says_where(tmp_path):
    jobs = [Job("first", cells("a", "hang", "b")), Job("second", cells("c"))]
    runner, results, reports = scripted(tmp_path, jobs)
    runner.run_together(jobs, 20)
    assert results.values("second", *cells("c")) and results.values("first", *cells("a"))
    assert "- first: hang was cut off: after" in reports[-1] and "in cell" in reports[-1]
    assert results.not_reached("first") == cells("b")
    assert any("killed during: first, hang" in report for report in reports)


def test_a_worker_that_cannot_start_is_not_started_for_ever(tmp_path):
    job = Job("first", [Check("load"), Check("decode", (1, 0))])
    runner, results, reports = scripted(tmp_path, [job], "raise SystemExit('no such library')")
    runner.run([Stage([job], 1)])
    assert "ended with status 1. no such library" in reports[-1]
    assert results.not_reached("first") == [Check("decode", (1, 0))]  # It needs the model.


def test_the_best_card_comes_first_and_software_last():
    devices = [device("opencl", "software", sizes="tiny"), device("vulkan", priority=200), device("cuda", priority=310)]
    order = [(job.backend, check) for stage in stages_for(devices) for job in stage.jobs for check in job.checks]
    telling = [
        ("cuda", Check("cell", ("arch/qwen3",))),
        ("cuda", Check("decode", (1, 0))),
        ("cuda", Check("decode", (32, 1024))),
        ("cuda", Check("prefill", (16384,))),
        ("cuda", Check("decode", (9, 1024))),
        ("cuda", Check("decode", (64, 1024))),
        ("cuda", Check("decode", (1, 16384))),
        ("vulkan", Check("decode", (1, 0))),
        ("cuda", Check("cell", ("norm",))),
        ("opencl", Check("cell", ("arch/qwen3",))),
    ]
    assert [each for each in dict.fromkeys(order) if each in telling] == telling


def test_stages_that_all_hang_share_the_time_limit():
    stages = stages_for([device(name) for name in ("cuda", "vulkan", "webgpu", "opencl")])
    left = 450
    for first in range(len(stages)):
        seconds = allowance(stages[first:], left)
        assert 0 < seconds <= left
        assert seconds > 15 or first > 5  # The first cells, the best card's two stages, and the others' headlines.
        left -= seconds


def test_only_a_real_card_with_the_memory_gets_the_large_model():
    kinds = [("gpu", 80 << 30), ("gpu", 4 << 30), ("cpu", 80 << 30), ("software", 80 << 30), ("emulated", 80 << 30)]
    devices = [device("any", kind, memory=memory) for kind, memory in kinds]
    assert [sizes_for(each, devices) for each in devices] == ["card", "small-card", "cpu", "tiny", "tiny"]
    assert [sizes_for(device("webgpu"), others) for others in (devices[1:], devices[2:])] == ["small-card", "card"]


def test_shares_and_ratios_are_of_this_runs_ceilings():
    sizes = SIZES["card"]
    launches = [
        {"role": "down", "kernel": "matvec", "count": 10, "seconds": 1e-5, "bytes": 5e6, "multiply_adds": 1e6},
        {"role": "up", "kernel": "tiles", "count": 10, "seconds": 3e-5, "bytes": 1e6, "multiply_adds": 3e8},
    ]
    values = {
        ("cuda", FIND_DEVICE): asdict(device("cuda", priority=1)),
        ("vulkan", FIND_DEVICE): asdict(device("vulkan")),
        ("opencl", FIND_DEVICE): asdict(device("opencl", "software", sizes="tiny")),
        ("cuda", Check("bandwidth")): {"bytes_per_s": 1e12},
        ("cuda", Check("arithmetic")): {"float32": 1e13, "matrix": 1e14},
        ("cuda", sizes.one_stream): {"tokens_per_s": 120, "bytes_per_s": 6e11},
        ("vulkan", sizes.one_stream): {"tokens_per_s": 90, "bytes_per_s": 4.5e11},
        ("cuda", Check("unfused_decode", (1, 0))): {"tokens_per_s": 100},
        ("cuda", Check("decode", (8, 1024))): {"tokens_per_s": 1800},
        ("cuda", Check("decode", (9, 1024))): {"tokens_per_s": 290},
        ("cuda", sizes.profiles[0]): {"rows": 1, "launches": 20, "seconds": 4e-4, "slowest": launches},
    }
    outcomes = {key: Outcome("done", each) for key, each in values.items()}
    report = render(Results({backend: [] for backend, _ in values}, outcomes))
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in report.splitlines()]
    assert ["One stream, share of bandwidth", "60%", "–"] in rows
    assert ["One stream, over CUDA's", "1.00×", "0.75×"] in rows
    assert ["decode of 1 at depth 0", "120", "100", "1.20×"] in rows
    assert ["9", "290 (less than with fewer)", "–", "–"] in rows
    assert ["down", "matvec", "10", "10", "25%", "50% of bandwidth"] in rows
    assert ["up", "tiles", "10", "30", "75%", "10% of arithmetic"] in rows
    assert ["", "opencl (software driver)"] in rows


@pytest.mark.parametrize("microseconds", [[10], [2, 10, 3], [40_000, 7]])
def test_a_short_launch_is_not_lost_in_the_hosts_overhead(microseconds):
    now = [0.0]

    def spend(seconds):
        now[0] += seconds

    def record(launches, repeats):
        assert repeats == 1 or repeats * sum(microseconds) <= 20_000  # No watchdog would mind.
        return lambda: spend(1e-6 * repeats * sum(microseconds[:launches]))

    seconds = seconds_of_each(record, lambda: spend(125e-6), len(microseconds), lambda: now[0])
    assert [1e6 * each for each in seconds] == pytest.approx(microseconds)


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["vulkan", "webgpu", "opencl"])
def test_every_kind_of_check_runs_on_a_driver(backend, tmp_path):
    require(backend)
    session = Session(backend, "tiny", tmp_path)
    assert session.bandwidth()["bytes_per_s"] > 0 and session.arithmetic()["float32"] > 0
    assert max(session.agreement().values()) < 0.05
    assert 64 < session.decode(9, 64)["depth"] < 64 + 512
    assert session.prefill(32)["tokens_per_s"] > 0
    assert len(session.launches(1, 1, 64)["slowest"]) == 10
    assert session.unfused_decode(1, 0)["tokens_per_s"] > 0


@pytest.mark.thorough
def test_the_command_writes_its_report(tmp_path):
    path = tmp_path / "report.md"
    result = CliRunner().invoke(main, [str(path), "--backend", "cpu", "--sizes", "tiny", "--seconds", "90"])
    assert result.exit_code == 0 and path.read_text(encoding="utf-8") in result.output
    assert "Failures" not in result.output and "Decode at depth 64" in result.output
