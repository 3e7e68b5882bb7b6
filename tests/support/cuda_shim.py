"""CUDA on the processor, for tests. It stands in for the CuPy calls that the plugin makes, and for nothing else.

    with emulated_cuda():
        model = infer.load(path, backend="cuda")

    python tests/support/cuda_shim.py matrix --backend cuda

g++ compiles the very source that NVRTC would, but for the inline PTX. Like a card, the shim runs queued work only when
someone waits for it. Unlike one, it poisons new memory, takes threads in both orders, and faults on the first byte
beyond a buffer, on an index beyond an array, and on a barrier or shuffle that some threads miss.
"""

import _ctypes
import ctypes
import dataclasses
import functools
import itertools
import mmap
import platform
import re
import shutil
import struct
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from infer.backend import Unavailable
from infer.cache import cached_file, fingerprint
from infer_cuda.backend import CudaBackend

SOURCES = Path(__file__).with_name("cuda_shim_sources")
NATIVE = ["-march=native"] if platform.machine() == "x86_64" else []
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-ffp-contract=off", "-fno-strict-aliasing", *NATIVE]
# Not optimised: on the small shapes of tests, compiling takes longer than running.
KERNEL_FLAGS = ["-O0", "-nostdlib", "-fno-exceptions", "-fno-asynchronous-unwind-tables", "-fvisibility-inlines-hidden"]
CHECKS = ["-fsanitize=bounds,alignment", "-fsanitize-undefined-trap-on-error"]
MACHINE_FLAGS = ["-O3", "-fwrapv", "-fcf-protection=none", "-D__CUDA_ARCH__=800"]

INVALID_VALUE, NO_MEMORY, INVALID_DEVICE, NO_CONTEXT, BAD_HANDLE, NOT_FOUND, CAPTURING = 1, 2, 101, 201, 400, 500, 900
POISON = 0x7FFF7FFF
MOST_GROUPS = (2**31 - 1, 65535, 65535)
SHARED_MEMORY = 48 << 10
SHARED_ON_REQUEST = {70: 96 << 10, 75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10}
ONE_GRID_AT_A_TIME = threading.Lock()


@contextmanager
def emulated_cuda(**card):
    """Inside, a new `Plugins()` or `infer.load` finds one `cuda` device, of kind `emulated`. Gives the backend."""
    backend = EmulatedBackend(**card)
    with mock.patch("infer_cuda.backend.CudaBackend", lambda: backend):
        yield backend


class EmulatedBackend(CudaBackend):
    def __init__(self, **card):
        self.runtime = self.driver = Card(**card)
        self.nvrtc = Nvrtc()
        self.launch_ex = self.driver.launch_ex

    def devices(self):
        if sys.platform != "linux" or not shutil.which("g++"):
            raise Unavailable("emulating CUDA needs Linux and g++ 12 or newer")
        return [dataclasses.replace(device, kind="emulated") for device in super().devices()]


@functools.cache
def identity():
    """Changes with all that the compiled code depends on."""
    target = subprocess.run(["g++", *NATIVE, "-dM", "-E", "-x", "c++", "/dev/null"], capture_output=True, check=True)
    files = [Path(__file__), *sorted(SOURCES.iterdir())]
    return fingerprint(*sorted(target.stdout.splitlines()), *(file.read_bytes() for file in files))[:8]


@functools.cache
def machine():
    def build(path):
        subprocess.run(["g++", *FLAGS, *MACHINE_FLAGS, SOURCES / "machine.cpp", "-o", path], check=True)

    # Global, since kernels are linked against nothing. It brings them the maths library too.
    return ctypes.CDLL(cached_file("cuda-shim", f"{identity()}.so", build), ctypes.RTLD_GLOBAL)


class Entry(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_size_t) for name in ("run", "shared", "shared_end")),
        *((name, ctypes.c_int) for name in ("parameters", "threads")),
    )


class Nvrtc:
    """For `cupy_backends.cuda.libs.nvrtc`. Its cubins are shared libraries."""

    class NVRTCError(RuntimeError):
        pass

    def getVersion(self):
        return "emulated", identity()

    def getSupportedArchs(self):
        return 75, 80, 86, 89, 90

    def createProgram(self, source, name, headers, include_names):
        return SimpleNamespace(source=source, headers=dict(zip(include_names, headers, strict=True)), log="")

    def compileProgram(self, program, options):
        architecture = re.search(r"--gpu-architecture=sm_(\d+)", " ".join(options))[1]
        threads, name, listed = re.search(r"__launch_bounds__\((\d+), \d+\) (\w+)\((.*)\)", program.source).groups()
        types = re.findall(r"(\w[\w ]*\*)", listed)
        call = f"{name}({', '.join(f'({kind})values[{i}]' for i, kind in enumerate(types))})"
        entry = f"""
            extern char __start_shared_memory[] __attribute__((weak, visibility("hidden")));
            extern char __stop_shared_memory[] __attribute__((weak, visibility("hidden")));
            static void run(void **values) {{ {call}; }}
            Entry {name}_entry = {{run, __start_shared_memory, __stop_shared_memory, {len(types)}, {threads}}};
        """
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            for header, text in program.headers.items():
                (folder / header.decode()).write_bytes(text)
            shutil.copy(SOURCES / "ptx.cuh", folder)
            (folder / "kernel.cpp").write_text(program.source + entry)
            prelude = [f"-D__CUDA_ARCH__={architecture}0", "-include", SOURCES / "builtins.h"]
            command = ["g++", *FLAGS, *KERNEL_FLAGS, *CHECKS, *prelude, "kernel.cpp", "-o", "kernel.so"]
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            program.log = result.stderr
            if result.returncode:
                raise self.NVRTCError("NVRTC_ERROR_COMPILATION (6)")
            program.cubin = (folder / "kernel.so").read_bytes()

    def getCUBIN(self, program):
        return program.cubin[:-1]

    def getProgramLog(self, program):
        return program.log

    def destroyProgram(self, program):
        del program.source


class CudaError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"emulated CUDA status {status}")
        self.status = status


def in_context(call):
    """A call that needs the device to be this thread's, and to be well."""

    @functools.wraps(call)
    def checked(card, *arguments):
        if status := card.fault or (0 if hasattr(card._thread, "device") else NO_CONTEXT):
            raise CudaError(status)
        return call(card, *arguments)

    return checked


class Card:
    """For `cupy_backends.cuda.api.runtime` and `driver`."""

    CUDARuntimeError = CUDADriverError = CudaError
    memcpyHostToDevice, memcpyDeviceToHost, memcpyDeviceToDevice = 1, 2, 3
    hostAllocDefault, streamNonBlocking, streamCaptureModeRelaxed = 0, 1, 2
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8

    def __init__(self, architecture=80, memory=4 << 30, watchdog=False, cores=4):
        self._cores, self._dynamic_shared = cores, {}
        self._architecture, self._memory, self._watchdog = architecture, memory, watchdog
        self._thread, self._numbers = threading.local(), itertools.count(1)
        self.held = {}
        """Everything that has been made and not yet destroyed, by handle or address."""
        self.dependent_launches = 0
        self.fault = 0
        """The status that every call fails with, once the device is lost."""
        self.backward = False
        """The order of the next launch. Each is the opposite of the last, and so is each replay of a graph."""

    def driverGetVersion(self):
        return 13000

    def runtimeGetVersion(self):
        return 13000

    def getDeviceCount(self):
        return 1

    def getDeviceProperties(self, device):
        return {
            "name": b"CUDA emulated on the processor",
            "major": self._architecture // 10,
            "minor": self._architecture % 10,
            "totalGlobalMem": self._memory,
            "integrated": 0,
            "maxGridSize": MOST_GROUPS,
            "maxThreadsPerBlock": 1024,
            "sharedMemPerBlock": SHARED_MEMORY,
            "sharedMemPerBlockOptin": SHARED_ON_REQUEST.get(self._architecture, SHARED_MEMORY),
            "multiProcessorCount": self._cores,
            "kernelExecTimeoutEnabled": int(self._watchdog),
        }

    def setDevice(self, device):
        if device != 0:
            raise CudaError(INVALID_DEVICE)
        self._thread.device = device

    # Memory

    @in_context
    def malloc(self, size):
        if size + sum(held.size for held in self._all("device")) > self._memory:
            raise CudaError(NO_MEMORY)
        return self._map("device", size)

    @in_context
    def hostAlloc(self, size, flags):
        return self._map("pinned", size)

    @in_context
    def free(self, address):
        self._destroy("device", address)

    @in_context
    def freeHost(self, address):
        self._destroy("pinned", address)

    @in_context
    def memcpyAsync(self, target, source, size, kind, stream):
        sides = self._within("device", target, size), self._within("device", source, size)
        if size and sides != (kind != self.memcpyDeviceToHost, kind != self.memcpyHostToDevice):
            raise CudaError(INVALID_VALUE)
        self._idle(stream).queue.append(lambda: ctypes.memmove(target, source, size))

    # Streams and graphs

    @in_context
    def streamCreateWithFlags(self, flags):
        return self._create("stream", queue=[], captured=None)

    @in_context
    def streamSynchronize(self, stream):
        queue = self._idle(stream).queue
        while queue:
            queue.pop(0)()

    @in_context
    def streamDestroy(self, stream):
        self._destroy("stream", stream)

    @in_context
    def streamBeginCapture(self, stream, mode):
        self._idle(stream).captured = []

    @in_context
    def streamEndCapture(self, stream):
        held = self._find("stream", stream)
        launches, held.captured = held.captured, None
        return self._create("graph", launches=launches)

    @in_context
    def graphInstantiate(self, graph):
        return self._create("executable", launches=self._find("graph", graph).launches)

    @in_context
    def graphDestroy(self, graph):
        self._destroy("graph", graph)

    @in_context
    def graphExecDestroy(self, graph):
        self._destroy("executable", graph)

    @in_context
    def graphLaunch(self, graph, stream):
        self._idle(stream).queue.append(functools.partial(self._run, self._find("executable", graph).launches))

    # Kernels

    @in_context
    def moduleLoadData(self, image):
        machine()
        with tempfile.NamedTemporaryFile(suffix=f"-{next(self._numbers)}.so") as file:
            Path(file.name).write_bytes(image)
            return self._create("module", library=ctypes.CDLL(file.name))

    @in_context
    def moduleGetFunction(self, module, name):
        try:
            entry = Entry.in_dll(self._find("module", module).library, f"{name}_entry")
        except ValueError:
            raise CudaError(NOT_FOUND) from None
        return ctypes.addressof(entry)

    @in_context
    def funcSetAttribute(self, function, attribute, value):
        most = self.getDeviceProperties(0)["sharedMemPerBlockOptin"]
        if attribute != self.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES or value > most:
            raise CudaError(INVALID_VALUE)
        self._dynamic_shared[function] = value

    @in_context
    def moduleUnload(self, module):
        _ctypes.dlclose(self._destroy("module", module).library._handle)

    @in_context
    def launchKernel(self, function, x, y, z, threads, threads_y, threads_z, shared, stream, parameters, extra):
        entry = Entry.from_address(function)
        fits = all(0 < count <= most for count, most in zip((x, y, z), MOST_GROUPS, strict=True))
        fits &= threads <= entry.threads and entry.shared_end - entry.shared <= (shared or SHARED_MEMORY)
        fits &= shared <= self._dynamic_shared.get(function, SHARED_MEMORY)
        if not fits or (threads_y, threads_z, extra) != (1, 1, 0):
            raise CudaError(INVALID_VALUE)
        pointers = (ctypes.c_size_t * entry.parameters).from_address(parameters)
        values = (ctypes.c_size_t * entry.parameters)(*(ctypes.c_size_t.from_address(at).value for at in pointers))
        self._find("stream", stream).captured.append((ctypes.c_void_p(function), values, x, y, z, threads))

    def launch_ex(self, config, function, parameters, extra):
        """`cuLaunchKernelEx`, with the structures at the offsets of cuda.h. Kernels here never overlap."""
        *shape, stream, attributes, count = struct.unpack("7IPPI", ctypes.string_at(config, 52))
        if (count, struct.unpack("i4xi", ctypes.string_at(attributes, 12)), extra) != (1, (6, 1), None):
            return INVALID_VALUE
        self.launchKernel(function.value, *shape, stream, parameters.value, 0)
        self.dependent_launches += 1
        return 0

    def _run(self, launches):
        first = self.backward
        for n, (function, values, *shape) in enumerate(launches):
            for address in values:
                self._find("device", address)
            with ONE_GRID_AT_A_TIME:
                self.fault = machine().run_grid(function, values, *shape, (first + n) % 2)
            if self.fault:
                raise CudaError(self.fault)
        self.backward = not first

    def _map(self, kind, size):
        """Poisoned memory that ends where a forbidden page starts."""
        pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        mapping = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE, mmap.MAP_PRIVATE), np.int32)
        mapping[:] = POISON
        end = mapping.ctypes.data + pages
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), ctypes.c_size_t(mmap.PAGESIZE), 0)
        self.held[end - size] = SimpleNamespace(kind=kind, start=end - size, size=size, mapping=mapping)
        return end - size

    def _within(self, kind, address, size):
        return any(held.start <= address and address + size <= held.start + held.size for held in self._all(kind))

    def _all(self, kind):
        return [held for held in list(self.held.values()) if held.kind == kind]

    def _create(self, kind, **state):
        handle = next(self._numbers)
        self.held[handle] = SimpleNamespace(kind=kind, **state)
        return handle

    def _find(self, kind, handle):
        if handle not in self.held or self.held[handle].kind != kind:
            raise CudaError(BAD_HANDLE)
        return self.held[handle]

    def _destroy(self, kind, handle):
        self._find(kind, handle)
        return self.held.pop(handle)

    def _idle(self, stream):
        if self._find("stream", stream).captured is not None:
            raise CudaError(CAPTURING)
        return self.held[stream]


if __name__ == "__main__":
    from infer.cli import main

    with emulated_cuda():
        main()
