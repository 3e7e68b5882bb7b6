"""Which compiler is used, what happens when it is missing or broken, and that each of them can build every set."""

import logging
import platform
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import infer
from infer.backend import Unavailable
from infer.host import core_count
from infer_cpu import compiler as compilers
from infer_cpu import in_place
from infer_cpu.backend import CpuBackend
from infer_cpu.compiler import CompileError, Compiler, Toolchain, find_compilers, find_zig
from infer_cpu.isa import ISAS, PLAIN
from infer_cpu.native import SOURCES, Native
from infer_cpu.threads import POOL
from infer_cpu.tiles import tuned_layout
from random_models import FORMATS, Shape, random_ids, write_model
from tests.cpu.emulated import EmulatedBackend
from tests.cpu.rig import ARM, EACH_ARM, X86, Target, need, usually

STRICT = "-Wall", "-Werror"
PROBE, SUMS = Native("probe.c", "has_feature"), Native("sums.c", "", (("RUN", 16384),))
ROTATE = Native("rotate.c", "")
ATTENTION = Native("attention.c", "", (("HEAD_DIM", 72), ("CACHE_BITS", 16), ("SPLITS", 16), ("CAP", "50.f")))
EXPERTS = Native("experts.c", "")
CONVOLVE = Native("convolve.c", "", (("TAPS", 4), ("ACTIVATION", "SILU"), ("LOG", 4)))
_HEADS = ("KEY_HEADS", 2), ("VALUE_HEADS", 4), ("VALUE_DIM", 128)
_STRIPS = ("WIDE", 2), ("STATE_ROWS", 128), ("STATE_FLOATS", 4 * 129 * 128), ("LOG", 4), ("ENTRY_FLOATS", 1024)
DELTA_NET = Native("delta_net.c", "", (*_HEADS, *_STRIPS, ("TILED", 1), ("L2_EPS", "1e-6f")))
MAMBA2 = Native("mamba2.c", "", (*_STRIPS, ("HEADS", 4), ("HEAD_DIM", 128), ("GROUPS", 1)))
_LATENT = ("RANK", 128), ("ROPE_DIM", 64), ("HEAD_DIM", 64), ("CACHE_BITS", 16), ("SPLITS", 16), ("WIDE", 3)
LATENT = Native("latent_attention.c", "", _LATENT)
IDS = random_ids(9, vocab=23)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Between them, its formats use every function that an instruction set supplies."""
    shape = Shape(layers=1, width=256, mlp_width=32, heads=1, kv_heads=1, head_dim=32, vocab=23, tied=True)
    formats = {"*": "IQ4_XS", "attn_output": "BF16", "ffn_down": "BF16", "attn_v": "Q2_K"}
    return write_model(tmp_path_factory.mktemp("small") / "model.gguf", "qwen3", shape, formats)


@pytest.fixture(scope="module")
def expected(path):
    with infer.load(path, backend="reference") as model:
        return model.logits(IDS)


@pytest.fixture
def empty_path(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    return tmp_path


def assert_right(model, expected):
    with model:
        assert np.sqrt(np.mean((model.logits(IDS) - expected) ** 2)) < 0.05


def script(file, body):
    file.write_text(f"#!/bin/sh\n{body}\n")
    file.chmod(0o755)
    return file


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def zig_for(machine, *flags):
    return replace(zig := find_zig(), command=(*zig.command, "-target", f"{machine}-linux-gnu", *flags))


@pytest.mark.parametrize("isa", usually("avx2"))
def test_with_no_compiler_on_the_path_zig_gives_right_answers(isa, native_isas, empty_path, path, expected, caplog):
    if isa not in native_isas:
        pytest.skip(f"this processor lacks {isa}")
    assert [compiler.name for compiler in find_compilers()] == ["ziglang"]
    assert_right(infer.load(path, backend="cpu", device=isa), expected)
    assert not warnings(caplog)


@pytest.mark.parametrize("isa", EACH_ARM)
def test_arm_kernels_from_zig_give_right_answers(isa, arm_runner, path, expected):
    backend = EmulatedBackend(ISAS[isa], zig_for("aarch64"), arm_runner[isa])
    assert_right(Target(backend, isa).load(path), expected)


@pytest.mark.thorough
@pytest.mark.parametrize("isa", ISAS)
def test_kernels_from_zig_give_right_answers_in_place(isa, native_isas, request, path, expected, caplog):
    if isa in native_isas:
        request.getfixturevalue("empty_path")
        backend = CpuBackend()
    elif isa in ARM:
        backend = EmulatedBackend(ISAS[isa], zig_for("aarch64"), request.getfixturevalue("arm_runner")[isa])
    else:
        pytest.skip(f"this processor lacks {isa}")
    assert_right(Target(backend, isa).load(path, repack=False), expected)
    assert not warnings(caplog)


@pytest.mark.skipif(platform.system() != "Linux", reason="other systems may need it")
def test_zig_does_not_build_its_runtime_library(empty_path, monkeypatch):
    monkeypatch.setenv("INFER_CACHE_DIR", str(empty_path))
    Toolchain().build(POOL.source, PLAIN)
    assert not list(empty_path.rglob("libcompiler_rt*"))


BROKEN = {
    "fails": ("echo 'fatal error: stdint.h: No such file' >&2; exit 1", "cc cannot compile a kernel: .*stdint.h"),
    "writes nothing": ("exit 0", "cc cannot compile a kernel: exit status 0"),
    "writes what cannot be loaded": ('while [ "$1" != -o ]; do shift; done; echo x > "$2"', "cc cannot be loaded"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_compiler_gives_way_to_zig_with_one_warning(fault, empty_path, path, expected, caplog):
    script(empty_path / "cc", BROKEN[fault][0])
    assert_right(infer.load(path, backend="cpu"), expected)
    (warning,) = warnings(caplog)
    assert re.search(f"{BROKEN[fault][1]}.*Using ziglang instead", warning)


def test_cc_names_the_compiler_with_its_flags_or_is_passed_over_with_a_warning(empty_path, monkeypatch, caplog):
    named = [str(script(empty_path / name, "")) for name in ("cc", "other")]
    monkeypatch.setenv("CC", "other -O1")
    assert find_compilers()[0].command == (named[1], "-O1")
    monkeypatch.setenv("CC", "absent")
    assert find_compilers()[0].command == (named[0],)
    assert "CC names absent" in warnings(caplog)[0]


def test_cc_may_be_a_path_with_spaces_or_on_windows_with_backslashes(empty_path, monkeypatch):
    monkeypatch.setenv("CC", spaced := str(script(empty_path / "my cc", "")))
    assert find_compilers()[0].command == (spaced,)
    with monkeypatch.context() as patch:
        patch.setattr(compilers, "sys", SimpleNamespace(platform="win32"))
        assert compilers._words(r'"C:\Program Files\cc.exe" -IC:\new') == [r"C:\Program Files\cc.exe", r"-IC:\new"]


@pytest.mark.parametrize(
    ("system", "status", "first"), [("win32", 0, "zig"), ("darwin", 2, "zig"), ("darwin", 0, "cc")]
)
def test_compilers_that_are_of_no_use_on_a_system_are_left_alone(system, status, first, empty_path, monkeypatch):
    programs = {"cc": "/usr/bin/cc", "xcode-select": script(empty_path / "select", f"exit {status}"), "zig": "/zig"}
    monkeypatch.setattr(compilers, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(compilers, "shutil", SimpleNamespace(which=lambda name, path=None: programs.get(name)))
    assert find_compilers()[0].command[0] == programs[first]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "kill"])
def test_a_compiler_that_is_stopped_is_not_called_broken(number, empty_path, caplog):
    script(empty_path / "cc", f"kill -{int(number)} $$")
    with pytest.raises(KeyboardInterrupt):
        CpuBackend().devices()
    assert not warnings(caplog)


def test_without_any_working_compiler_the_error_says_what_to_do(empty_path, monkeypatch):
    monkeypatch.setattr(compilers, "find_zig", lambda: None)
    with pytest.raises(Unavailable, match="pip install ziglang"):
        CpuBackend().devices()
    script(empty_path / "cc", "exit 1")
    with pytest.raises(CompileError, match="Set CC to a recent gcc or clang"):
        CpuBackend().devices()


@pytest.mark.parametrize("isa", usually("neon-dot", "avx2", "avx512-gfni"))
def test_every_set_compiles_without_warnings_whether_or_not_the_machine_has_it(isa, request):
    if isa in X86 and platform.machine() != "x86_64":
        compiler = zig_for("x86_64", *STRICT)
    else:
        compiler = Compiler((*(request.getfixturevalue("arm_gcc").command if isa in ARM else [need("gcc")]), *STRICT))
    codes, floats = (tuple(tuned_layout(FORMATS[name], ISAS[isa].lanes).defines.items()) for name in ("IQ4_XS", "F16"))
    units = [
        # Files whose names do not clash share a unit, as reading the vector headers is half of each one's cost.
        POOL.source + PROBE.source,
        Native("panel_int8.c", "", codes).source,
        Native("matmul.c", "").source + Native("norm.c", "").source + Native("panel_float.c", "", floats).source,
        ATTENTION.source + ROTATE.source + Native("gelu.c", "").source,
        in_place.int8_panel(FORMATS["IQ4_NL"], ISAS[isa].lanes).source,
        in_place.float_panel(FORMATS["BF16"], ISAS[isa].lanes).source,
        LATENT.source,
        Native("head_matmul.c", "").source,
        EXPERTS.source + CONVOLVE.source + DELTA_NET.source + MAMBA2.source + SUMS.source,
        Native(
            "panel_in_place.c", "", (("SPAN", 32), ("SPAN_BYTES", 18), ("DECODE", "*weights = from_halves(*words);"))
        ).source,
    ]
    assert all(f'"{file.name}"' in "".join(units) for file in SOURCES.glob("*.c"))
    with ThreadPoolExecutor(core_count()) as workers:
        list(workers.map(lambda source: compiler.build(source, ISAS[isa]), units))


@pytest.mark.skipif(platform.system() != "Linux" or platform.machine() != "x86_64", reason="reads x86 Linux's flags")
def test_the_devices_are_the_sets_that_linux_reports_from_the_fastest(native_isas):
    with open("/proc/cpuinfo") as file:
        flags = set(next(line for line in file if line.startswith("flags")).split())
    avx512 = {"avx512_vnni", "avx512bw"}
    needs = {
        "amx": avx512 | {"gfni", "amx_int8"},
        "amx-bf16": avx512 | {"gfni", "amx_int8", "amx_bf16"},
        "avx512-gfni": avx512 | {"gfni"},
        "avx512-vnni": avx512,
        "avx-vnni-gfni": {"avx_vnni", "gfni"},
        "avx-vnni": {"avx_vnni"},
        "avx2": {"avx2"},
        "plain": set(),
    }
    assert native_isas == [isa for isa, needed in needs.items() if needed <= flags]
