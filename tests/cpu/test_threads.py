"""The thread pool: every task once, launches in order, and no thread left behind."""

import ctypes
import os
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest

from infer.host import core_count
from infer.kernels import PerRows
from infer.step import head_table
from infer_cpu.compiler import Toolchain
from infer_cpu.isa import PLAIN
from infer_cpu.threads import POOL, ThreadPool
from random_models import write_model
from tests.cpu.rig import exercise

linux = pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")


@pytest.fixture(scope="module")
def library():
    return Toolchain().build(POOL.source, PLAIN)


@pytest.fixture(scope="module")
def accumulate():
    kernel = ctypes.CDLL(str(Toolchain().build(exercise("accumulate").source, PLAIN))).accumulate
    return ctypes.cast(kernel, ctypes.c_void_p).value


def check_sums(pool, accumulate, width, height, launches, replays=1, pause=0):
    """Each launch reads what the one before wrote, so its cells run through the Fibonacci numbers, less one."""
    cells = np.zeros((2, width * height), np.int32)
    ways = [
        (accumulate, [a.ctypes.data, b.ctypes.data, width, len(a)], (width, height)) for a, b in (cells, cells[::-1])
    ]
    replay = pool.record(ways * (launches // 2), 0)
    for _ in range(replays):
        replay()
        time.sleep(pause)
    older = newer = 0
    for _ in range(launches * replays):
        older, newer = newer, (older + newer + 1) % 2**32
    assert (cells.view(np.uint32) == [[newer], [older]]).all()


@pytest.mark.parametrize("threads", [1, 2, 3, 4 * core_count() + 1, pytest.param(64, marks=pytest.mark.thorough)])
def test_many_short_launches_run_every_task_once_and_in_turn(library, accumulate, threads):
    with closing(ThreadPool(library, threads)) as pool:
        for width, height in [(1, 1), (2, 1), (1, 3), (5, 7), (3, 1000)]:
            check_sums(pool, accumulate, width, height, launches=2000)


def test_tasks_that_are_too_many_to_deal_out_singly_still_run_once(library, accumulate):
    with closing(ThreadPool(library, 11)) as pool:
        check_sums(pool, accumulate, 7, 10007, launches=20)


def test_threads_that_have_gone_to_sleep_take_up_work_again(library, accumulate):
    with closing(ThreadPool(library, 3)) as pool:
        check_sums(pool, accumulate, 3, 1000, launches=2, replays=20, pause=0.003)


def test_a_grid_follows_the_rows_of_the_step_without_being_recorded_again(library, accumulate):
    cells, table = np.zeros((2, 8), np.int32), head_table([0])
    with closing(ThreadPool(library, 2)) as pool:
        replay = pool.record(
            [(accumulate, [*(row.ctypes.data for row in cells), 1, 8], (1, PerRows(3)))], table.ctypes.data
        )
        for rows in (1, 3, 4, 7):
            table[:2] = head_table([0] * rows)[:2]
            replay()
    assert cells[1].tolist() == [4, 2, 1, 0, 0, 0, 0, 0]


def in_a_process(tmp_path, text):
    """Where a crash or a deadlock fails only the one test."""
    start = "import os, sys, time, infer\nthreads = lambda: set(os.listdir('/proc/self/task'))\n"
    load = f"load = lambda: infer.load({str(write_model(tmp_path / 'model.gguf'))!r}, backend='cpu', threads=4)\n"
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", start + load + text], check=True, timeout=300, env=environment)


@linux
def test_pools_that_are_closed_or_only_dropped_leave_no_thread(tmp_path, library):
    in_a_process(
        tmp_path,
        f"""
from infer_cpu.threads import ThreadPool

def wait_to_be_alone():
    while len(threads()) > 1:  # One that has been joined is listed for a moment longer.
        time.sleep(0.01)

for _ in range(50):
    pool = ThreadPool({str(library)!r}, 5)
    pool.close()
    pool.close()
    ThreadPool({str(library)!r}, 5)
wait_to_be_alone()
for _ in range(2):
    with load() as model:
        model.logits([1, 2, 3])
    wait_to_be_alone()
left_open = load()
left_open.logits([1, 2, 3])
""",
    )


@linux
def test_a_forked_child_gets_threads_of_its_own_and_the_parent_keeps_its(tmp_path):
    in_a_process(
        tmp_path,
        """
model = load()
expected = model.logits([1, 2, 3])
for attempt in range(10):
    if not os.fork():
        right = attempt == 0 or ((model.logits([1, 2, 3]) == expected).all() and len(threads()) == 4)
        model.close()
        os._exit(0 if right else 1)
    assert os.wait()[1] == 0
    assert (model.logits([1, 2, 3]) == expected).all()
""",
    )
