"""A model's kernels and the thread pool, linked by Zig for Windows and macOS, export what is looked up in them."""

import re
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

import infer
from infer.backend import DeviceInfo
from infer.host import core_count
from infer_cpu import compiler
from infer_cpu.device import CpuDevice, _source
from infer_cpu.isa import ISAS
from infer_cpu.native import Native
from oracle_cases import MODELS
from tests.cpu.rig import need

pytestmark = pytest.mark.thorough  # Zig takes minutes to build its C runtime for Windows.

ALSO_LOOKED_UP = [
    Native("probe.c", "has_feature"),
    *(Native("threads.c", f"pool_{n}") for n in ("size", "start", "stop")),
]
_SYMBOL_TABLE, _DEFINED_AND_EXTERNAL = 2, 0x0F


def exports_of_dll(path):
    listing = subprocess.check_output([need("objdump"), "--private-headers", path], text=True)
    return set(re.findall(r"(\w+)$", listing.split("Name Pointer] Table")[1].split("\n\n")[0], re.MULTILINE))


def exports_of_dylib(path):
    data, command = path.read_bytes(), 32
    while (header := struct.unpack_from("<5I", data, command))[0] != _SYMBOL_TABLE:
        command += header[1]
    _, _, symbols, count, names = header
    entries = struct.iter_unpack("<IB11x", data[symbols : symbols + 16 * count])
    starts = [names + name + len("_") for name, kind in entries if kind == _DEFINED_AND_EXTERNAL]
    return {data[start : data.index(0, start)].decode() for start in starts}


def code_of(case, isa, monkeypatch):
    """What a load would compile for an instruction set. None of it is run."""

    class LoweredNode(Exception):
        pass

    def stop(device, codes):
        raise LoweredNode(*codes)

    info = DeviceInfo("cpu", isa, isa, "cpu", frozenset({isa}))
    monkeypatch.setattr("infer_cpu.backend.CpuBackend.devices", lambda _: [info])
    monkeypatch.setattr(CpuDevice, "_load", stop)
    with pytest.raises(LoweredNode) as planned:
        infer.load(MODELS / case / "model.gguf", "cpu")
    return planned.value.args


@pytest.mark.parametrize(
    ("system", "isa", "exports"),
    [("aarch64-macos", "neon-dot", exports_of_dylib), ("x86_64-windows-gnu", "avx2", exports_of_dll)],
    ids=["macos", "windows"],
)
def test_kernels_link_and_export_their_functions(system, isa, exports, monkeypatch):
    zig, codes = compiler.find_zig(), code_of("qwen35moe", isa, monkeypatch)
    monkeypatch.setattr(compiler, "_ZIG_FLAGS", ())
    monkeypatch.setattr(compiler, "sys", SimpleNamespace(platform="win32" if "windows" in system else "darwin"))
    zig, wanted = replace(zig, command=(*zig.command, "-target", system)), {}
    for code in (*codes, *ALSO_LOOKED_UP):
        wanted.setdefault(_source(code), set()).add(code.symbol if isinstance(code, Native) else "run")
    assert len(wanted) > 8
    with ThreadPoolExecutor(core_count()) as workers:
        libraries = workers.map(lambda source: zig.build(source, ISAS[isa]), wanted)
        for library, symbols in zip(libraries, wanted.values(), strict=True):
            assert symbols <= exports(library)
