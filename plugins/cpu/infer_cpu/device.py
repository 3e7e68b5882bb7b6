"""The processor as a device that one model has opened."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from infer import Settings
from infer.backend import DeviceInfo, DeviceLost, Part, Unavailable
from infer.buffers import Buffer, BufferPool, OutOfMemory
from infer.cache import fingerprint
from infer.checkpoints import StoredTensor, WeightCache
from infer.errors import InferError, format_bytes
from infer.formats import Format
from infer.host import HostMemory, core_count
from infer.kernels import Launch
from infer.lang import Kernel
from infer.tensor import InPlace, Layout, Matrix
from infer_cpu.compiler import Toolchain
from infer_cpu.dialect import C
from infer_cpu.isa import ISAS
from infer_cpu.layouts import layout_for
from infer_cpu.native import Native
from infer_cpu.numa import memory_on_nodes
from infer_cpu.threads import POOL, ThreadPool, thread_count
from infer_cpu.tiles import Tiles

Code = Kernel | Native
Bytes = NDArray[np.uint8]

_PIECE = 8 << 20
"""Bytes of a file that are resident at a time while it is repacked."""
_SLACK = 4096
"""Bytes after the last matrix, which a wide load may reach into."""


class CpuDevice:
    """Compiles and loads a model's kernels, repacks its weights into tiles, and runs launches on a thread pool."""

    def __init__(self, info: DeviceInfo, toolchain: Toolchain, settings: Settings) -> None:
        self.info = info
        self.pool = BufferPool(_allocate, settings.memory_limit)
        self._isa = ISAS[info.id].for_activations(settings.activations)
        self._toolchain = toolchain
        self._settings = settings
        self._thread_count = thread_count(settings)
        self._addresses: dict[Code, int] = {}
        self._repackers: dict[Tiles, Kernel] = {}
        self._cache = WeightCache(toolchain.compilers[0].identity, self._isa.name)

    def buckets(self, max_rows: int) -> list[int]:
        return [max_rows]  # Grids follow the step table, so one recording serves.

    def layout(self, format: Format, *, multiplied: bool) -> Layout:
        return layout_for(format, self._isa.lanes, self._settings) if multiplied else InPlace(format)

    def prepare(self, launches: Sequence[Launch], matrices: Sequence[tuple[StoredTensor, Matrix]]) -> None:
        groups = (_tiled(matrices, indices) for indices in self._arenas(matrices))
        layouts = [layout for tensors in groups if not self._cache.has(tensors) for _, layout in tensors]
        self._load([*_code_in(launches), *map(self._repacker, layouts), POOL])

    def store(self, matrices: Sequence[tuple[StoredTensor, Matrix]]) -> list[Buffer]:
        repacked: dict[int, Bytes] = {}
        for indices in self._arenas(matrices):
            repacked.update(zip(indices, self._repacked(_tiled(matrices, indices)), strict=True))
        buffers = []
        with ExitStack() as undo:
            for index, (stored, _) in enumerate(matrices):
                size = repacked[index].nbytes if index in repacked else 0
                buffers.append(self.pool.adopt(HostMemory(repacked[index] if size else stored.data), size, stored.name))
                undo.callback(self.pool.release, buffers[-1])
            undo.pop_all()
        return buffers

    def identify(self, launches: Sequence[Launch]) -> str:
        return fingerprint(self._toolchain.compilers[0].identity, *map(_source, _code_in(launches)))

    def source(self, launch: Launch) -> str:
        return "\n".join(code.listing if isinstance(code, Native) else _source(code) for code in _code_in([launch]))

    def record(self, parts: Sequence[Part]) -> Callable[[], None]:
        recordings = [self._record(part) for part in parts]

        def replay() -> None:
            for recording in recordings:
                recording()
            try:
                self._cache.check()
            except InferError as error:
                raise DeviceLost(str(error)) from error

        return replay

    def close(self) -> None:
        threads = vars(self).pop("_threads", None)  # The pool may never have been started.
        if threads:
            threads.close()
        self.pool.close()
        self._cache.close()

    @cached_property
    def _threads(self) -> ThreadPool:
        return ThreadPool(self._toolchain.build(POOL.source, self._isa), self._thread_count)

    def _record(self, part: Part) -> Callable[[], None]:
        address_of = cache(_address)

        def number(argument: Buffer | Native | int | float) -> int | float:
            if isinstance(argument, Buffer):
                return address_of(argument)
            return self._addresses[argument] if isinstance(argument, Native) else argument

        self._load(_code_in(part.launches))
        calls = [(self._addresses[each.code], list(map(number, each.arguments)), each.grid) for each in part.launches]
        return self._threads.record(calls, _address(part.table))

    def _load(self, codes: Iterable[Code]) -> None:
        """Compile whatever the disk cache lacks, on all cores."""
        missing = {code: None for code in codes if code not in self._addresses}
        if not missing:
            return
        sources = {code: _source(code) for code in missing}
        # The slowest go first, so that the cores end together: native kernels, and then the longest.
        ranked = sorted(missing, key=lambda code: (not isinstance(code, Native), -len(sources[code])))
        distinct = list(dict.fromkeys(sources[code] for code in ranked))
        with ThreadPoolExecutor(core_count()) as workers:
            paths = workers.map(lambda source: self._toolchain.build(source, self._isa), distinct)
            libraries = dict(zip(distinct, map(open_library, paths), strict=True))
        for code, source in sources.items():
            function = libraries[source][code.symbol if isinstance(code, Native) else "run"]
            self._addresses[code] = ctypes.cast(function, ctypes.c_void_p).value or 0

    def _arenas(self, matrices: Sequence[tuple[StoredTensor, Matrix]]) -> list[list[int]]:
        """The indices of the matrices to repack. Those that the cache can keep lie apart from the rest."""
        groups: dict[bool, list[int]] = {}
        for index, (stored, matrix) in enumerate(matrices):
            if isinstance(matrix.layout, Tiles):
                groups.setdefault(self._cache.can_keep(stored, matrix.layout), []).append(index)
        return list(groups.values())

    def _repacked(self, tensors: Sequence[tuple[StoredTensor, Tiles]]) -> list[Bytes]:
        """Repacked matrices lie end to end on huge pages, in the order that a token reads them."""
        sizes = [-(-layout.nbytes(*stored.shape) // 64) * 64 for stored, layout in tensors]
        starts = [0, *itertools.accumulate(sizes)]

        def repack(arena: Bytes) -> None:
            for (stored, layout), start in zip(tensors, starts, strict=False):
                self._repack(stored, layout, arena.ctypes.data + start)

        try:
            nbytes = sum(sizes) + _SLACK
            arena = self._cache.load(tensors, nbytes, repack, into=memory_on_nodes(sizes, nbytes, self._thread_count))
        except MemoryError:
            raise OutOfMemory(
                f"out of memory: the weights need {format_bytes(sum(sizes))}. Use a smaller model."
            ) from None
        return [arena[start:end] for start, end in itertools.pairwise(starts)]

    def _repacker(self, layout: Tiles) -> Kernel:
        if layout not in self._repackers:
            self._repackers[layout] = layout.repack()
        return self._repackers[layout]

    def _repack(self, stored: StoredTensor, layout: Tiles, target: int) -> None:
        kernel = self._repacker(layout)
        rows, columns = stored.shape
        self._load([kernel])
        row_bytes = stored.nbytes // rows
        piece = max(_PIECE // row_bytes // layout.lanes, self._thread_count) * layout.lanes
        for first in range(0, rows, piece):
            count = min(piece, rows - first)
            sizes = np.array([count, columns // stored.format.weights], np.int32)
            addresses = {
                "sizes": sizes.ctypes.data,
                "source": stored.data.ctypes.data + first * row_bytes,
                "target": target + layout.nbytes(first, columns),
            }
            arguments = [addresses[str(memory.key)] for memory in kernel.parameters]
            self._threads.record([(self._addresses[kernel], arguments, (-(-count // layout.lanes), 1))], 0)()
            stored.evict(first * row_bytes, (first + count) * row_bytes)


def _tiled(matrices: Sequence[tuple[StoredTensor, Matrix]], indices: Iterable[int]) -> list[tuple[StoredTensor, Tiles]]:
    chosen = (matrices[index] for index in indices)
    return [(stored, matrix.layout) for stored, matrix in chosen if isinstance(matrix.layout, Tiles)]


def _allocate(nbytes: int) -> HostMemory:
    """Huge pages are read faster, and waste little of a large buffer."""
    return HostMemory.allocate(nbytes, huge_pages=nbytes >= 8 << 20)


def open_library(path: Path) -> ctypes.CDLL:
    """Load a library. It is never unloaded, so addresses in it stay valid."""
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise Unavailable(
            f"cannot load a kernel: {error}. Set INFER_CACHE_DIR to a folder that allows programs."
        ) from None


def _source(code: Code) -> str:
    return code.source if isinstance(code, Native) else C().source(code)


def _code_in(launches: Iterable[Launch]) -> list[Code]:
    return [code for each in launches for code in (each.code, *each.arguments) if isinstance(code, (Kernel, Native))]


def _address(buffer: Buffer) -> int:
    assert isinstance(buffer.memory, HostMemory)
    return int(buffer.memory.array.ctypes.data)
