"""The kernels and the thread pool under AddressSanitizer and ThreadSanitizer, and faults that they must find."""

import subprocess
import sys
from contextlib import closing

import pytest

from infer.backend import Part
from infer.kernels import Launch
from infer.settings import Settings
from infer_cpu.backend import CpuBackend
from infer_cpu.native import Native
from tests.cpu.rig import need
from tests.cpu.sanitize import FOUND, LIBRARIES, sanitized

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sanitizers are preloaded")

PLANTED = """
#include <unistd.h>
#include "kernel.h"
typedef struct { int *cells; } Cells;
KERNEL(address, Cells) { a->cells[x + 1] = 1; }
KERNEL(thread, Cells) { usleep(1000); a->cells[0] += x; }
"""
REPORTS = {"address": "AddressSanitizer: heap-buffer-overflow", "thread": "ThreadSanitizer: data race"}
MODELS = "tests/cpu/test_models.py"


def run(kind, request, *arguments):
    need("gcc")
    command = sanitized(kind, "-xq", "-p", "no:cacheprovider", *arguments)
    return subprocess.run(command, capture_output=True, text=True, cwd=request.config.rootpath)


@pytest.mark.parametrize("kind", LIBRARIES)
def planted_fault(kind, tmp_path):
    """Only `test_a_planted_fault_is_found` collects this."""
    (file := tmp_path / "planted.c").write_text(PLANTED)
    backend = CpuBackend()
    device = backend.open(backend.devices()[-1], Settings(threads=3))
    with closing(device), device.pool.lease(4 * 99, "cells") as cells:
        device.record([Part([Launch(Native(str(file), kind), (cells,), (99, 1))], cells, 1)])()


@pytest.mark.parametrize("kind", LIBRARIES)
def test_a_planted_fault_is_found(kind, request):
    done = run(kind, request, "-o", "python_functions=planted_fault", f"{__file__}::planted_fault[{kind}]")
    assert done.returncode == FOUND, done.stdout + done.stderr
    assert REPORTS[kind] in done.stderr
    assert "planted.c" in done.stderr


@pytest.mark.thorough
def test_launches_shared_among_64_threads_have_no_race(request):
    done = run("thread", request, "tests/cpu/test_many_threads.py", "-k", "not one_bit")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.thorough
@pytest.mark.parametrize("kind", LIBRARIES)
def test_models_of_ragged_shapes_are_clean(kind, request, native_isas):
    done = run(kind, request, MODELS, "-k", f"{native_isas[0]} and not depend")
    assert done.returncode == 0, done.stdout + done.stderr
