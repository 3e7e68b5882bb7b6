"""Runs tests with the CPU kernels and their thread pool under one of gcc's sanitizers. It needs Linux.

    python -m tests.cpu.sanitize address tests/cpu/test_models.py -k avx2
    python -m tests.cpu.sanitize thread tests/architectures/test_oracle.py -k cpu

Python is started again with the sanitizer's library in it, and with this file as a plugin of pytest. Every buffer,
matrix and mapped tensor then has an allocation of its own, of just its size, so that the first byte beyond is a fault.
"""

import ctypes
import os
import platform
import subprocess
import sys
import weakref

import numpy as np
import pytest

LIBRARIES = {"address": "libasan.so", "thread": "libtsan.so"}
FOUND = 66
"""The exit status after a report."""


def sanitized(kind, *arguments):
    """The command that runs pytest so."""
    library = subprocess.check_output(["gcc", f"-print-file-name={LIBRARIES[kind]}"], text=True).strip()
    options = f"exitcode={FOUND}:halt_on_error=1:allocator_may_return_null=1"
    variables = {
        "CC": f"gcc -fsanitize={kind} --param=asan-instrumentation-with-call-threshold=0",  # Calls compile sooner.
        "LD_PRELOAD": library,
        "ASAN_OPTIONS": f"{options}:detect_leaks=0:redzone=256:max_malloc_fill_size=0",
        # What other libraries' threads do among themselves cannot be seen, and would look like races.
        "TSAN_OPTIONS": f"{options}:ignore_noninstrumented_modules=1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    fixed_addresses = ["setarch", platform.machine(), "-R"]  # Recent kernels put mappings where the shadow must go.
    python = [sys.executable, "-m", "pytest", "-p", __spec__.name, "--capture=sys", *arguments]
    return [*fixed_addresses, "env", *(f"{name}={value}" for name, value in variables.items()), *python]


def pytest_configure(config):
    from infer.host import HostMemory
    from infer_cpu import compiler
    from infer_cpu.device import CpuDevice

    os.environ.pop("LD_PRELOAD")  # The compiler is not under test.
    patch, store = pytest.MonkeyPatch(), CpuDevice.store

    def store_apart(device, matrices):
        buffers = store(device, matrices)
        for buffer, (_, matrix) in zip(buffers, matrices, strict=True):
            data = buffer.memory.array[: matrix.nbytes]
            buffer.memory.array = exactly(len(data), alignment=64 if buffer.nbytes else 16)
            buffer.memory.array[:] = data
        return buffers

    patch.setattr(compiler, "find_zig", lambda: None)  # Nothing may give way to a compiler that checks nothing.
    patch.setattr(compiler, "_FLAGS", (*compiler._FLAGS, "-O1", "-g1"))
    patch.setattr(HostMemory, "allocate", classmethod(lambda cls, nbytes, **_: cls(exactly(nbytes))))
    patch.setattr(CpuDevice, "store", store_apart)
    config.add_cleanup(patch.undo)


def exactly(nbytes, alignment=4096):
    """Zeroed bytes from the sanitizer's allocator."""
    libc, address = ctypes.CDLL(None), ctypes.c_void_p()
    if libc.posix_memalign(ctypes.byref(address), ctypes.c_size_t(alignment), ctypes.c_size_t(nbytes)):
        raise MemoryError
    ctypes.memset(address, 0, nbytes)
    memory = (ctypes.c_uint8 * nbytes).from_address(address.value)
    weakref.finalize(memory, libc.free, address).atexit = False
    return np.frombuffer(memory, np.uint8)


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in LIBRARIES:
        sys.exit(__doc__)
    command = sanitized(*sys.argv[1:])
    os.execvp(command[0], command)
