"""The C library that the `wgpu` package ships, with a fresh instance of it for whoever asks.

It is called directly, because the package's Python classes only log the loss of a device, and take milliseconds to
encode a step and a quarter of a second to import.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import runpy
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes.util import find_library
from pathlib import Path
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

from infer.backend import Unavailable
from infer.cache import cached_file, fingerprint

Handle: TypeAlias = Any
"""A pointer to one of the library's objects."""

_VERSION = 29
_VULKAN_METAL_AND_DIRECTX = 0b1101  # OpenGL is left out: its contexts are slow to probe, and add no device worth using.
INSTALL = "Run: pip install 'infer-framework[webgpu]'"


class Instance:
    """An instance of the library. It releases each object made from it when that is dropped, or else on `close`."""

    def __init__(self) -> None:
        self.ffi, self.lib = _load()
        self._owned: WeakValueDictionary[int, Handle] = WeakValueDictionary()
        chain = {"sType": self.lib.WGPUSType_InstanceExtras}
        extras = self.struct("InstanceExtras", chain=chain, backends=_VULKAN_METAL_AND_DIRECTX)
        descriptor = self.struct("InstanceDescriptor", nextInChain=self.ffi.addressof(extras.chain))
        with _no_display_lookup():
            self.handle = self.own("Instance", self.lib.wgpuCreateInstance(descriptor))

    def own(self, kind: str, handle: Handle) -> Handle:
        """The handle, which as a context manager is released on leaving."""
        lib = self.lib  # The closure keeps the library loaded for as long as any of its objects lives.
        owned = self.ffi.gc(handle, lambda pointer: getattr(lib, f"wgpu{kind}Release")(pointer))
        self._owned[id(owned)] = owned
        return owned

    def struct(self, kind: str, /, **fields: object) -> Any:
        """A pointer to a struct, zero but for `fields`. It does not keep alive what they point to."""
        return self.ffi.new(f"WGPU{kind} *", fields)

    def text(self, view: Any) -> str:
        return str(self.ffi.unpack(view.data, view.length), errors="replace") if view.length else ""

    def close(self) -> None:
        for handle in reversed(list(self._owned.values())):
            self.ffi.release(handle)


@functools.cache
def _load() -> tuple[Any, Any]:
    package = importlib.util.find_spec("wgpu")
    if not (package and package.origin):
        raise Unavailable(f"the package wgpu is not installed. {INSTALL}")
    resources = Path(package.origin).with_name("resources")
    try:
        ffi = _declarations((resources / "combined_header.h").read_text("utf-8"))
        path = os.environ.get("WGPU_LIB_PATH") or next(resources.glob("*wgpu_native-release.*"), None)
        lib = ffi.dlopen(str(path or find_library("wgpu_native") or "wgpu_native"))
        version = lib.wgpuGetVersion() >> 24
    except (ImportError, OSError, AttributeError) as error:
        raise Unavailable(f"the library of the package wgpu does not load ({error}). {INSTALL}") from None
    if version != _VERSION:
        raise Unavailable(f"the package wgpu has version {version} of its library, not {_VERSION}. {INSTALL}")
    return ffi, lib


def _declarations(header: str) -> Any:
    """Parsing the header is slow, so its tables are cached."""
    import cffi
    from cffi.recompiler import make_py_source

    def parse(path: Path) -> None:
        ffi = cffi.FFI()
        ffi.cdef(header)
        make_py_source(ffi, "webgpu", str(path))

    return runpy.run_path(str(cached_file("webgpu", f"{fingerprint(header, cffi.__version__)}.py", parse)))["ffi"]


@contextmanager
def _no_display_lookup() -> Iterator[None]:
    """Mesa has a layer that asks the desktop which GPU to list first, and prints errors where there is no desktop."""
    if {"XDG_RUNTIME_DIR", "NODEVICE_SELECT", "MESA_VK_DEVICE_SELECT"} & os.environ.keys():
        yield
        return
    os.environ["NODEVICE_SELECT"] = "1"
    try:
        yield
    finally:
        os.environ.pop("NODEVICE_SELECT", None)
