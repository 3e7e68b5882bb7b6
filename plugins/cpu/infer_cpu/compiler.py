"""Turns C into shared libraries in the disk cache, with the system's compiler or else with Zig's."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import logging
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from infer.backend import Unavailable
from infer.cache import cached_file, fingerprint
from infer.errors import InferError
from infer_cpu.isa import PLAIN, Isa
from infer_cpu.native import SHARED, SOURCES

log = logging.getLogger("infer")

# No fast-math and no contraction: each output is rounded in one way, whatever the compiler makes of its loop.
_FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fwrapv", "-g0")
# Loops over elements become vector code, choices included. Neither flag changes a value.
_VECTORIZE = ("-ftree-vectorize", "-fno-trapping-math")
_SHARED_LIBRARY = ("-shared", "-fPIC", "-fvisibility=hidden")
# Zig would spend ten seconds on building its own runtime library, of which Linux needs nothing.
_ZIG_FLAGS = ("-rtlib=none",) if sys.platform == "linux" else ()
_CONTROL_C_EXIT = 0xC000013A  # On Windows.
_INTERRUPTED = {_CONTROL_C_EXIT, *(-each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP"))}


class CompileError(InferError):
    """The C compiler failed on a kernel, or made a library that cannot be loaded."""


@dataclass(frozen=True)
class Compiler:
    """One C compiler, which builds a kernel's source into a cached shared library."""

    command: tuple[str, ...]
    is_zig: bool = False

    @property
    def name(self) -> str:
        return "ziglang" if self.is_zig else Path(self.command[0]).name

    def build(self, source: str, isa: Isa) -> Path:
        defines = {**SHARED, "LANES": isa.lanes, "ISA_HEADER": f'"isa/{isa.header}"'}
        text = "".join(f"#define {name} {value}\n" for name, value in defines.items()) + source
        target = (f"-mcpu={isa.zig_cpu}", *_ZIG_FLAGS) if self.is_zig else isa.flags
        flags = (*_FLAGS, *_VECTORIZE, *_SHARED_LIBRARY, *target)
        name = fingerprint(self.identity, *flags, text) + (".dll" if sys.platform == "win32" else ".so")
        try:
            return cached_file("cpu", name, lambda library: self._compile(text, flags, library), "Compiling kernels")
        except OSError as error:
            raise CompileError(f"cannot compile a kernel with {self.name}: {error}") from None

    @functools.cached_property
    def identity(self) -> str:
        """All that a library depends on besides its own text and flags."""
        program = Path(self.command[0]).resolve().stat()
        files = [file.read_bytes() for file in sorted(SOURCES.rglob("*.[ch]"))]
        return fingerprint(*self.command, f"{program.st_size} {program.st_mtime_ns} {platform.machine()}", *files)

    def _compile(self, text: str, flags: Sequence[str], library: Path) -> None:
        source = library.with_name("kernel.c")
        source.write_text(text, encoding="utf-8")
        inputs: Sequence[str | Path] = (*flags, "-I", SOURCES, source)
        if self.is_zig and sys.platform == "win32":
            if not (library.parents[1] / "zig").exists():
                log.warning("Zig is building its C runtime. That takes a minute or two, and happens once.")
            # Linked in the same step, each instruction set would get a runtime of its own.
            compiled = source.with_suffix(".obj")
            self._run([*inputs, "-c"], compiled)
            inputs = (*_FLAGS, *_SHARED_LIBRARY, f"-mcpu={PLAIN.zig_cpu}", compiled)
        self._run([*inputs, "-lm", "-lpthread"], library)

    def _run(self, arguments: Sequence[str | Path], output: Path) -> None:
        # Zig builds its own support libraries once, and keeps them beside ours.
        zig_caches = {"ZIG_GLOBAL_CACHE_DIR": output.parents[1] / "zig", "ZIG_LOCAL_CACHE_DIR": output.parent}
        done = subprocess.run(
            [*self.command, *arguments, "-o", output],
            env=os.environ | {name: str(path) for name, path in zig_caches.items()},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode in _INTERRUPTED:  # What stops this process reaches the compiler too, which is not at fault.
            raise KeyboardInterrupt
        if done.returncode or not output.exists():
            lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
            reason = next((line for line in lines if "error" in line), lines[-1])
            raise CompileError(f"{self.name} cannot compile a kernel: {reason}")


class Toolchain:
    """The compilers here, in order of preference. One that fails is passed over from then on, with a warning."""

    def __init__(self, compilers: Sequence[Compiler] | None = None) -> None:
        self.compilers = list(find_compilers() if compilers is None else compilers)
        if not self.compilers:
            raise Unavailable("the cpu backend needs a C compiler. Install gcc or clang, or run: pip install ziglang")

    def build(self, source: str, isa: Isa) -> Path:
        *preferred, last = self.compilers
        for compiler in preferred:
            try:
                return _loadable(compiler.build(source, isa), compiler)
            except CompileError as error:
                if compiler in self.compilers:
                    self.compilers = [other for other in self.compilers if other != compiler]
                    log.warning("%s. Using %s instead.", error, self.compilers[0].name)
        try:
            return last.build(source, isa)
        except CompileError as error:
            raise CompileError(f"{error}. Set CC to a recent gcc or clang, or use --backend reference.") from None


def _loadable(library: Path, compiler: Compiler) -> Path:
    """A compiler can succeed and still be of no use: CC may name one for another processor."""
    try:
        ctypes.CDLL(str(library))
    except OSError as error:
        raise CompileError(f"a kernel from {compiler.name} cannot be loaded: {error}") from None
    return library


def find_compilers() -> list[Compiler]:
    """The compiler that CC names or else the system's, and then Zig's."""
    return [compiler for compiler in (_named_compiler() or _system_compiler(), find_zig()) if compiler]


def _named_compiler() -> Compiler | None:
    words = _words(os.environ.get("CC", ""))
    if not words:
        return None
    program = shutil.which(words[0])
    if not program:
        log.warning("CC names %s, which is not on the PATH, so another C compiler is used.", words[0])
        return None
    return Compiler((program, *words[1:]))


def _words(command: str) -> list[str]:
    if shutil.which(command):  # A path, which may have spaces.
        return [command]
    try:
        return shlex.split(command.replace("\\", "\\\\") if sys.platform == "win32" else command)
    except ValueError:  # Unbalanced quotes, so it can only be one name.
        return [command]


def _system_compiler() -> Compiler | None:
    if sys.platform == "win32":  # MinGW's gcc does not align AVX vectors on the stack, and MSVC's clang lacks pthreads.
        return None
    found = list(filter(None, map(shutil.which, ("cc", "gcc", "clang"))))
    if sys.platform == "darwin" and not _has_developer_tools():
        found = [program for program in found if not program.startswith("/usr/bin/")]
    return Compiler((found[0],)) if found else None


def _has_developer_tools() -> bool:
    """Without them, the compilers of macOS are stubs that open a dialog."""
    program = shutil.which("xcode-select")
    return program is not None and subprocess.run([program, "--print-path"], capture_output=True).returncode == 0


def find_zig() -> Compiler | None:
    package = importlib.util.find_spec("ziglang")
    program = package and package.origin and shutil.which("zig", path=Path(package.origin).parent)
    return Compiler((program, "cc"), is_zig=True) if program else None
