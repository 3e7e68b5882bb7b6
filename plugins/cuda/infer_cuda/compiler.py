"""Source to machine code, through NVRTC. It needs no driver and no card."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from typing import Any

from infer.cache import cached_file, fingerprint
from infer.errors import InferError
from infer.host import core_count

_HEADERS = ("ptx.cuh", "warp.cuh")
_OPTIONS = ("--fmad=false", "--std=c++17", "--diag-suppress=177,550")  # Tracing leaves unused values behind.


class Compiler:
    """Compiles CUDA C to cubins for one compute capability, and caches them on disk."""

    def __init__(self, nvrtc: Any, architecture: int) -> None:
        """`architecture` is the compute capability: 80 for sm_80."""
        self._nvrtc = nvrtc
        self._options = [f"--gpu-architecture=sm_{architecture}", *_OPTIONS]
        self._headers = {name: (files("infer_cuda") / "kernels" / name).read_bytes() for name in _HEADERS}
        self._identity = fingerprint(str(nvrtc.getVersion()), *self._options, *self._headers.values())

    def cubins(self, sources: Sequence[tuple[str, str]]) -> list[bytes]:
        """The code for each name and source, from the cache where it can be."""
        with ThreadPoolExecutor(core_count()) as threads:
            return list(threads.map(lambda named: self._cached(*named), sources))

    def compile(self, name: str, source: str, *options: str) -> tuple[bytes, str]:
        """A cubin, and what the compiler had to say."""
        nvrtc = self._nvrtc
        headers = list(self._headers.values())
        header_names = [header.encode() for header in self._headers]
        program = nvrtc.createProgram(source, f"{name}.cu", headers, header_names)
        try:
            nvrtc.compileProgram(program, [*self._options, *options])
            # CuPy takes a cubin's last byte for the end of a string, and drops it.
            return nvrtc.getCUBIN(program) + b"\0", nvrtc.getProgramLog(program)
        except nvrtc.NVRTCError as error:
            raise InferError(
                f"cannot compile the CUDA kernel {name}: {error}\n{nvrtc.getProgramLog(program)}"
            ) from None
        finally:
            nvrtc.destroyProgram(program)

    def _cached(self, name: str, source: str) -> bytes:
        entry = f"{fingerprint(self._identity, source)}.cubin"
        return cached_file(
            "cuda", entry, lambda path: path.write_bytes(self.compile(name, source)[0]), "Compiling kernels"
        ).read_bytes()
