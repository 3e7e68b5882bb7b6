"""Kernels as CUDA modules, and recordings as CUDA graphs."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from infer.backend import DeviceInfo, DeviceLost
from infer.buffers import OutOfMemory
from infer.errors import InferError
from infer.gpu import Dispatch
from infer.lang import Kernel
from infer_cuda.compiler import Compiler
from infer_cuda.dependent_launch import PROBE_WORDS, LaunchEx, launch_dependent, probe_kernel
from infer_cuda.dialect import CudaC, dynamic_shared_bytes, entry_point
from infer_cuda.stream import Allocation, Stream

log = logging.getLogger("infer")

_PROBE_ROUNDS = 8


@dataclass(frozen=True)
class Pipeline:
    """A loaded kernel: its function's handle, and the threads and the dynamic shared memory of a block."""

    function: int
    workgroup: int
    shared_bytes: int


class CudaDriver:
    """The GPU kit's `Driver` for one card. A recording is a CUDA graph."""

    def __init__(
        self, runtime: Any, driver: Any, compiler: Compiler, info: DeviceInfo, launch_ex: LaunchEx | None = None
    ) -> None:
        """With `launch_ex`, kernels overlap their predecessors, provided that a check of that passes."""
        self._runtime = runtime
        self._driver = driver
        self._compiler = compiler
        self._stream = Stream(runtime, driver, info)
        self._modules: list[int] = []
        self._graphs: dict[int, weakref.ref[Callable[[], None]]] = {}
        self._launch_ex = launch_ex
        try:
            problem = self._check_dependent_launch() if launch_ex else None
        except BaseException:
            self.close()
            raise
        if problem:
            self._launch_ex = None
            log.warning("%s: dependent launches %s, so kernels will not overlap.", info.name, problem)

    def source(self, kernel: Kernel) -> str:
        return CudaC().source(kernel)

    def compile(self, kernels: Sequence[tuple[Kernel, str]]) -> list[Pipeline]:
        cubins = self._compiler.cubins([(kernel.name, source) for kernel, source in kernels])
        with self._stream:
            return [self._load(kernel, cubin) for (kernel, _), cubin in zip(kernels, cubins, strict=True)]

    def allocate(self, nbytes: int) -> Allocation:
        return self._stream.allocate(nbytes)

    def free_memory(self) -> int:
        with self._stream:
            return int(self._runtime.memGetInfo()[0])

    def record(self, dispatches: Sequence[Dispatch]) -> Callable[[], None]:
        runtime = self._runtime
        stream = self._stream
        # Here and not in a finalizer, which could run on any thread, and in the middle of a capture.
        for dropped in [graph for graph, user in self._graphs.items() if user() is None]:
            del self._graphs[dropped]
            stream.release(runtime.graphExecDestroy, dropped)
        with stream:
            captured = self._capture(dispatches)
            try:
                graph = runtime.graphInstantiate(captured)
            finally:
                runtime.graphDestroy(captured)

        def replay() -> None:
            with stream:
                runtime.graphLaunch(graph, stream.handle)

        self._graphs[graph] = weakref.ref(replay)
        return replay

    def close(self) -> None:
        if self._stream.closed:
            return
        self._stream.release(self._runtime.streamSynchronize, self._stream.handle)
        for graph in self._graphs:
            self._stream.release(self._runtime.graphExecDestroy, graph)
        for module in self._modules:
            self._stream.release(self._driver.moduleUnload, module)
        self._stream.close()

    def _check_dependent_launch(self) -> str | None:
        """What goes wrong, if anything, in a chain of kernels that each read what the one before has written."""
        kernel = probe_kernel()
        (pipeline,) = self.compile([(kernel, self.source(kernel))])
        words = np.arange(PROBE_WORDS, dtype=np.int32)
        pair = [self.allocate(words.nbytes) for _ in range(2)]
        groups = PROBE_WORDS // kernel.workgroup, 1, 1
        try:
            pair[0].write(words)
            self.record([Dispatch(pipeline, order, groups) for order in [pair, pair[::-1]] * _PROBE_ROUNDS])()
            counts = pair[0].read(words.nbytes).view(np.int32) - words
        except (DeviceLost, OutOfMemory):
            raise
        except InferError as error:
            return f"are refused ({error})"
        finally:
            for memory in pair:
                memory.free()
        return None if (counts == 2 * _PROBE_ROUNDS).all() else "give wrong results"

    def _load(self, kernel: Kernel, cubin: bytes) -> Pipeline:
        self._modules.append(self._driver.moduleLoadData(cubin))
        function = self._driver.moduleGetFunction(self._modules[-1], entry_point(kernel))
        shared_bytes = dynamic_shared_bytes(kernel)
        if shared_bytes:
            most = self._driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._driver.funcSetAttribute(function, most, shared_bytes)
        return Pipeline(function, kernel.workgroup, shared_bytes)

    def _capture(self, dispatches: Sequence[Dispatch]) -> Any:
        runtime = self._runtime
        handle = self._stream.handle
        # Relaxed, so that other users of CUDA in this process can go on allocating and freeing meanwhile.
        runtime.streamBeginCapture(handle, runtime.streamCaptureModeRelaxed)
        try:
            for dispatch in dispatches:
                if all(dispatch.groups):
                    self._launch(dispatch)
        except BaseException:
            with suppress(runtime.CUDARuntimeError):
                runtime.graphDestroy(runtime.streamEndCapture(handle))
            raise
        return runtime.streamEndCapture(handle)

    def _launch(self, dispatch: Dispatch) -> None:
        # CUDA takes a pointer to each argument, and copies them before it returns.
        arguments = np.array([memory.address for memory in dispatch.memories], np.uintp)
        pointers = np.array([arguments.ctypes.data + 8 * i for i in range(len(arguments))], np.uintp)
        pipeline = dispatch.pipeline
        stream = self._stream.handle
        if self._launch_ex:
            shape = dispatch.groups, pipeline.workgroup, pipeline.shared_bytes
            status = launch_dependent(self._launch_ex, pipeline.function, *shape, stream, pointers.ctypes.data)
            if status:
                raise self._driver.CUDADriverError(status)
            return
        block = (pipeline.workgroup, 1, 1, pipeline.shared_bytes)
        self._driver.launchKernel(pipeline.function, *dispatch.groups, *block, stream, pointers.ctypes.data, 0)
