"""The `Device` of every GPU backend."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infer.backend import DeviceInfo, KnowsFreeMemory, Part
from infer.buffers import Buffer, BufferPool
from infer.cache import fingerprint
from infer.checkpoints import StoredTensor
from infer.errors import InferError
from infer.formats import Format
from infer.gpu.driver import Dispatch, Driver, Feature
from infer.gpu.layout import Packed, tuned_layout
from infer.gpu.variants import schedule_for
from infer.kernels import Launch, PerRows
from infer.lang import Kernel
from infer.lang.kernel import Tables
from infer.settings import Settings
from infer.tensor import InPlace, Layout, Matrix

_PIECE = 16 << 20
"""Bytes of a file that are on their way to the device at a time."""
_CARD_BUCKETS = 1, 8, 16, 32, 64, 512
_SOFTWARE_BUCKETS = 1, 8, 64
"""A software driver takes longer to compile a bucket's kernels than they would save."""


class GpuDevice:
    """Runs a model over any `Driver`: it uploads and repacks weights, compiles kernels, and fits grids to limits."""

    def __init__(self, info: DeviceInfo, driver: Driver, settings: Settings) -> None:
        self.info = info
        self.driver = driver
        self._settings = settings
        self.pool = BufferPool(lambda n: driver.allocate(-(-n // 16) * 16), settings.memory_limit, info.limits.binding)
        self._sources: dict[tuple[Kernel, int], tuple[Kernel, Any]] = {}
        self._pipelines: dict[str | bytes, Any] = {}
        self._repackers: dict[tuple[Packed, int], Kernel] = {}
        self._tables: dict[bytes, Buffer] = {}

    def free_memory(self) -> int | None:
        return self.driver.free_memory() if isinstance(self.driver, KnowsFreeMemory) else None

    def buckets(self, max_rows: int) -> list[int]:
        buckets = _CARD_BUCKETS if self.info.kind == "gpu" else _SOFTWARE_BUCKETS
        return sorted({min(rows, max_rows) for rows in (*buckets, self._settings.matvec_rows, max_rows)})

    def layout(self, format: Format, *, multiplied: bool) -> Layout:
        permutes = Feature.PERMUTE in self.info.features
        return tuned_layout(format, permutes=permutes) if multiplied and self._settings.repack else InPlace(format)

    def identify(self, launches: Sequence[Launch]) -> str:
        return fingerprint(*(self._source(launch)[1] for launch in launches))

    def source(self, launch: Launch) -> str:
        source = self._source(launch)[1]
        return source if isinstance(source, str) else getattr(self.driver, "listing", bytes.hex)(source)

    @property
    def printer(self) -> object:
        """All that a kernel's source depends on, besides the kernel and the device's `info`."""
        return type(self), type(self.driver), getattr(self.driver, "quirks", None), self._settings.model_dump_json()

    def printed(self, kernel: Kernel) -> str | bytes:
        source: str | bytes = self._source(Launch(kernel, ()))[1]
        return source

    def remember_printed(self, kernel: Kernel, source: str | bytes) -> None:
        self._sources[kernel, 0] = kernel, source

    def prepare(self, launches: Sequence[Launch], matrices: Sequence[tuple[StoredTensor, Matrix]]) -> None:
        repacks = [self._repack(matrix) for _, matrix in matrices if isinstance(matrix.layout, Packed)]
        self._compile([*launches, *repacks])

    def store(self, matrices: Sequence[tuple[StoredTensor, Matrix]]) -> list[Buffer]:
        with ExitStack() as undo:
            buffers = []
            packed = []
            for stored, matrix in matrices:
                buffers.append(self.pool.acquire(matrix.nbytes, stored.name))
                undo.callback(self.pool.release, buffers[-1])
                if isinstance(matrix.layout, Packed):
                    packed.append((stored, matrix, buffers[-1]))
            if packed:
                self._store_packed(packed)
            for (stored, matrix), buffer in zip(matrices, buffers, strict=True):
                if not isinstance(matrix.layout, Packed):
                    for start in range(0, stored.nbytes, _PIECE):
                        buffer.memory.write(_whole_words(stored.data[start : start + _PIECE]), start)
                        stored.evict(start, min(start + _PIECE, stored.nbytes))
            undo.pop_all()
        return buffers

    def record(self, parts: Sequence[Part]) -> Callable[[], None]:
        self._compile(launch for part in parts for launch in part.launches)
        return self.driver.record([self._dispatch(each, part.max_rows) for part in parts for each in part.launches])

    def close(self) -> None:
        try:
            while self._tables:
                self.pool.release(self._tables.popitem()[1])
            self.pool.close()
        finally:
            self.driver.close()

    def _store_packed(self, matrices: Sequence[tuple[StoredTensor, Matrix, Buffer]]) -> None:
        """A piece of the file's rows goes to a staging buffer, and a kernel moves it from there into its layout."""
        spare = (self.pool.limit or 2**62) - self.pool.in_use - 8
        pieces = {matrix: self._piece_rows(matrix, spare) for _, matrix, _ in matrices}
        nbytes = max(pieces[matrix] * (stored.nbytes // matrix.rows) for stored, matrix, _ in matrices)
        with ExitStack() as held:
            held.callback(self.pool.trim)
            sizes, staging = (held.enter_context(self.pool.lease(n, "staging")) for n in (8, nbytes))
            for stored, matrix, target in matrices:
                row_bytes = stored.nbytes // matrix.rows
                launch = self._repack(matrix)
                arguments = sizes, staging, target, *(tables.key for tables in launch.code.parameters[3:])
                replay = self.record([Part([Launch(launch.code, arguments, launch.grid)], sizes, 1)])
                for first in range(0, matrix.rows, pieces[matrix]):
                    count = min(pieces[matrix], matrix.rows - first)
                    sizes.memory.write(np.array([count, first], np.int32))
                    staging.memory.write(_whole_words(stored.data[first * row_bytes : (first + count) * row_bytes]))
                    replay()
                    stored.evict(first * row_bytes, (first + count) * row_bytes)

    def _piece_rows(self, matrix: Matrix, spare: int = _PIECE) -> int:
        nbytes = min(spare, _PIECE, self.info.limits.binding, (self.pool.limit or 2**62) // 64)
        return min(max(nbytes // matrix.layout.format.size_of((matrix.columns,)), 1), matrix.rows)

    def _repack(self, matrix: Matrix) -> Launch:
        layout = matrix.layout
        assert isinstance(layout, Packed)
        if (layout, matrix.columns) not in self._repackers:
            schedule = schedule_for(self.info, subgroups=False)
            self._repackers[layout, matrix.columns] = layout.repack(matrix.columns, schedule)
        kernel = self._repackers[layout, matrix.columns]
        return Launch(kernel, (), (-(-self._piece_rows(matrix) * matrix.columns // 32 // kernel.workgroup), 1))

    def _source(self, launch: Launch) -> tuple[Kernel, Any]:
        """The kernel as the driver gets it: folded, if it has more workgroups along x than the device allows."""
        width = launch.grid[0]
        limit = self.info.limits.groups
        key = launch.code, width if isinstance(width, int) and width > limit else 0
        if key not in self._sources:
            kernel = launch.code.folded(limit, key[1]) if key[1] else launch.code
            self._sources[key] = kernel, self.driver.source(kernel)
        return self._sources[key]

    def _compile(self, launches: Iterable[Launch]) -> None:
        missing = {source: kernel for kernel, source in map(self._source, launches) if source not in self._pipelines}
        if missing:
            pipelines = self.driver.compile([(kernel, source) for source, kernel in missing.items()])
            self._pipelines.update(zip(missing, pipelines, strict=True))

    def _dispatch(self, launch: Launch, max_rows: int) -> Dispatch:
        x, y = (-(-max_rows // axis.count) if isinstance(axis, PerRows) else axis for axis in launch.grid)
        limit = self.info.limits.groups
        groups = min(x, limit), y, -(-x // limit)
        if max(groups) > limit:
            raise InferError(
                f"{launch.code.name} needs {x} × {y} workgroups, too many for {self.info.name}. "
                "Use a smaller prefill_chunk."
            )
        pipeline = self._pipelines[self._source(launch)[1]]
        buffers = (self._upload(each) if isinstance(each, Tables) else each for each in launch.arguments)
        return Dispatch(pipeline, [buffer.memory for buffer in buffers], groups)

    def _upload(self, tables: Tables) -> Buffer:
        if tables.data not in self._tables:
            self._tables[tables.data] = self.pool.acquire(len(tables.data), "tables")
            self._tables[tables.data].memory.write(np.frombuffer(tables.data, np.uint8))
        return self._tables[tables.data]


def _whole_words(data: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return np.pad(data, (0, -len(data) % 4)) if len(data) % 4 else data
