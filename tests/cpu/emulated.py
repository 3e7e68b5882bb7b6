"""The CPU backend's kernels, layouts and thread pool in another process: `runner.c`, under an emulator."""

import functools
import mmap
import struct
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from infer.backend import DeviceInfo
from infer.buffers import Buffer, BufferPool
from infer.cache import fingerprint
from infer.host import HostMemory, core_count
from infer.kernels import Launch
from infer.lang import Kernel
from infer.tensor import InPlace
from infer_cpu.dialect import C
from infer_cpu.layouts import layout_for
from infer_cpu.native import SHARED, SOURCES, Native
from infer_cpu.threads import pack_arguments, pack_launch, thread_count
from infer_cpu.tiles import Tiles

FIND, RUN = range(2)
MEMORY = 256 << 20


def build_runner(command, program):
    defines = [f"-D{name}={value}" for name, value in SHARED.items()]
    source = Path(__file__).with_name("runner.c")
    subprocess.run([*command, "-O2", *defines, "-I", SOURCES, source, "-o", program, "-ldl", "-lpthread"], check=True)
    return program


class EmulatedBackend:
    name = "emulated"

    def __init__(self, isa, compiler, runner):
        self.isa, self.compiler, self.runner = isa, compiler, runner

    def devices(self):
        return [DeviceInfo(self.name, self.isa.name, self.isa.name, "cpu", frozenset({self.isa.name}))]

    def open(self, info, settings):
        return EmulatedDevice(info, self, settings)


class EmulatedDevice:
    """All its memory lies in one file, which both processes map. None is ever given back."""

    def __init__(self, info, backend, settings):
        self.info, self.pool = info, BufferPool(self._allocate)
        self._backend, self._settings, self._functions, self._used = backend, settings, {}, 0
        with tempfile.NamedTemporaryFile() as file:
            file.truncate(MEMORY)
            self._memory = np.frombuffer(mmap.mmap(file.fileno(), MEMORY), np.uint8)
            command = [*backend.runner, file.name, str(thread_count(settings))]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
            self._shift = self._answer() - self._memory.ctypes.data

    def buckets(self, max_rows):
        return [max_rows]

    def layout(self, format, *, multiplied):
        return layout_for(format, self._backend.isa.lanes, self._settings) if multiplied else InPlace(format)

    def prepare(self, launches, matrices):
        codes = [code for launch in launches for code in (launch.code, *launch.arguments)]
        codes += [_repacker(matrix.layout) for _, matrix in matrices if isinstance(matrix.layout, Tiles)]
        missing = [c for c in dict.fromkeys(codes) if isinstance(c, Kernel | Native) and c not in self._functions]
        sources = {code: _source(code) for code in missing}
        distinct = list(set(sources.values()))
        with ThreadPoolExecutor(core_count()) as workers:
            build = functools.partial(self._backend.compiler.build, isa=self._backend.isa)
            paths = dict(zip(distinct, workers.map(build, distinct), strict=True))
        for code, source in sources.items():
            names = paths[source], code.symbol if isinstance(code, Native) else "run"
            self._functions[code] = self._ask(FIND, *(self._put(f"{name}\0".encode()) for name in names), 0)

    def store(self, matrices):
        buffers = []
        for stored, matrix in matrices:
            buffers.append(target := self.pool.acquire(matrix.nbytes, stored.name))
            if isinstance(matrix.layout, Tiles):
                kernel, sizes = _repacker(matrix.layout), (matrix.rows, matrix.columns // stored.format.weights)
                given = {"sizes": self._put(struct.pack("2i", *sizes)), "source": self._put(stored.data)}
                arguments = tuple(given.get(memory.key, target) for memory in kernel.parameters)
                self._record([Launch(kernel, arguments, (-(-matrix.rows // matrix.layout.lanes), 1))], 0)()
            else:
                target.memory.write(stored.data)
        return buffers

    def identify(self, launches):
        return fingerprint(self._backend.compiler.identity, *(_source(launch.code) for launch in launches))

    def record(self, parts):
        recordings = [self._record(part.launches, part.table) for part in parts]
        return lambda: [recording() for recording in recordings]

    def close(self):
        self._process.communicate()
        self.pool.close()
        assert self._process.returncode == 0

    def _record(self, launches, table):
        self.prepare(launches, [])
        packed = b""
        for launch in launches:
            packed += pack_launch(self._number(launch.code), self._put(self._words(*launch.arguments)), launch.grid)
        return functools.partial(self._ask, RUN, self._put(packed), self._number(table), len(launches))

    def _allocate(self, nbytes):
        start, self._used = self._used, self._used + -(-nbytes // 64) * 64
        if self._used > MEMORY:
            raise MemoryError
        return HostMemory(self._memory[start : start + nbytes])

    def _put(self, data):
        memory = self._allocate(len(data))
        memory.write(np.frombuffer(data, np.uint8))
        return memory.array.ctypes.data + self._shift

    def _number(self, value):
        if isinstance(value, Buffer):
            return value.memory.array.ctypes.data + self._shift
        return self._functions[value] if isinstance(value, Kernel | Native) else value

    def _words(self, *values):
        return pack_arguments(map(self._number, values))

    def _ask(self, *request):
        self._process.stdin.write(self._words(*request))
        return self._answer()

    def _answer(self):
        answer = self._process.stdout.read(8)
        assert answer, f"the runner ended with status {self._process.wait()}"
        return struct.unpack("q", answer)[0]


def _source(code):
    return code.source if isinstance(code, Native) else C().source(code)


@functools.cache
def _repacker(layout):
    return layout.repack()
