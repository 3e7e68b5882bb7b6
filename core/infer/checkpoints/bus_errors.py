"""Keeps the process alive when it reads a mapped page that its file no longer has.

The system answers such a read with SIGBUS. The handler lays zeros over the whole mapping, so that the read can go on,
and marks the mapping. Whoever reads a mapping therefore asks afterwards whether it `has_failed`.

Python's `signal` module cannot do this, since it runs a handler only after the faulting code has returned. A ctypes
callback runs at once, on the thread that faulted. That is safe because the signal comes from a plain read of the
mapping, and never from inside the allocator or the interpreter's own bookkeeping.
"""

from __future__ import annotations

import ctypes
import mmap
import signal
import sys
import weakref

import numpy as np

_IS_LINUX = sys.platform == "linux"
_SA_SIGINFO = 0x4 if _IS_LINUX else 0x40
_MAP_FIXED = 0x10
_FAULT_CODES = range(1, 0x80)
"""The values of `si_code` for a fault. Any other signal was sent by a process."""


class _SignalAction(ctypes.Structure):
    """C's `struct sigaction`. All zeros ask for the default action."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint32 * (32 if _IS_LINUX else 1)),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class _SignalInfo(ctypes.Structure):
    """The start of C's `siginfo_t`."""

    _fields_ = (
        ("number", ctypes.c_int),
        ("errno", ctypes.c_int),
        ("code", ctypes.c_int),
        ("sender", ctypes.c_int * (1 if _IS_LINUX else 3)),
        ("address", ctypes.c_size_t),
    )


class GuardedMapping(mmap.mmap):
    """A mapped file whose lost pages read as zeros, once `guard` has been called."""

    has_failed = False
    """Whether a page could not be read. All of the mapping is then zeros."""

    def guard(self) -> None:
        self.address: int = np.frombuffer(self, np.uint8).ctypes.data
        if _HANDLER:
            _HANDLER.watch(self)

    def is_cut_short(self) -> bool:
        return not self.has_failed and self.size() < len(self)


class _Handler:
    """The process's one SIGBUS handler, with the mappings that it guards."""

    def __init__(self) -> None:
        self._libc = ctypes.PyDLL(None)
        self._libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
        self._libc.mmap.restype = ctypes.c_size_t
        self._mappings = weakref.WeakValueDictionary[int, GuardedMapping]()
        self._previous = _SignalAction()
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_SignalInfo), ctypes.c_void_p)
        self._callback = prototype(lambda number, info, context: self._handle(info.contents))
        self._action = _SignalAction(handler=ctypes.cast(self._callback, ctypes.c_void_p), flags=_SA_SIGINFO)

    def watch(self, mapping: GuardedMapping) -> None:
        """Guard a mapping, and take the signal back from any library that has claimed it since the last call."""
        self._mappings[id(mapping)] = mapping
        replaced = _SignalAction()
        self._libc.sigaction(signal.SIGBUS, ctypes.byref(self._action), ctypes.byref(replaced))
        if replaced.handler != self._action.handler:
            self._previous = replaced

    def _handle(self, info: _SignalInfo) -> None:
        alive = (reference() for reference in self._mappings.valuerefs())
        mappings = [each for each in alive if each is not None and not each.closed]
        is_fault = info.code in _FAULT_CODES
        if is_fault:
            failed = [each for each in mappings if 0 <= info.address - each.address < len(each)]
        else:  # A later handler, such as faulthandler's, passes a fault on without its address.
            failed = [each for each in mappings if each.is_cut_short()]
        if not (failed and all(map(self._fill_with_zeros, failed))):
            self._pass_on(is_fault)

    def _fill_with_zeros(self, mapping: GuardedMapping) -> bool:
        mapping.has_failed = True
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        with memoryview(mapping):  # No other thread can close it meanwhile.
            address: int = self._libc.mmap(mapping.address, len(mapping), mmap.PROT_READ, flags, -1, 0)
        return address == mapping.address

    def _pass_on(self, is_fault: bool) -> None:
        """Give the signal to the previous handler. A fault need not be raised again, since it repeats by itself."""
        self._libc.sigaction(signal.SIGBUS, ctypes.byref(self._previous), None)
        self._previous = _SignalAction()  # If that one passes it back, the default action ends the process.
        if not is_fault:
            self._libc["raise"](signal.SIGBUS)


# Windows has no such signal, and lets nobody shorten a file that is mapped.
_HANDLER = _Handler() if sys.platform in ("linux", "darwin") else None
