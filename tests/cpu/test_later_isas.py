"""GFNI, AMX and i8mm. What the machine lacks is emulated: Arm by qemu, and x86 by `x86_intrinsics.h`."""

import ctypes
import errno
import platform
import subprocess
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from infer import Settings
from infer.backend import DeviceInfo
from infer.cache import fingerprint
from infer.checkpoints import StoredTensor
from infer.cli import doctor
from infer.ops import MatMul
from infer.plugins import Plugins
from infer_cpu import probe
from infer_cpu.backend import CpuBackend
from infer_cpu.compiler import Compiler, Toolchain
from infer_cpu.isa import ISAS
from infer_cpu.native import SHARED, SOURCES
from random_models import Shape, random_ids, write_model
from tests.cpu.emulated import EmulatedBackend, build_runner
from tests.cpu.rig import ALL_FORMATS, ARM, Bench, Target, assert_same_bits, need, random_matrix
from tests.cpu.test_compilers import script
from tests.cpu.test_products import QUANTISED, activations, assert_product, extreme_blocks, widths

thorough = pytest.mark.thorough
on_x86_linux = pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="needs it")

# Either side of where matrix instructions take over, of their blocks of rows, and of a task.
COUNTS = 1, 2, 3, 11, 12, 13, 14, 15, 16, 17, 33
# Between them: minima, two scales in a chunk, several planes of bits, a table, and codes that fill a byte.
IN_PLACE = "Q4_K", "Q6_K", "IQ4_NL", "Q8_0"


def with_emulated_intrinsics(isa):
    header = Path(__file__).with_name("x86_intrinsics.h")
    extensions = [f"-DEMULATES_{flag.removeprefix('-m').replace('-', '_')}" for flag in isa.flags]
    content = f"-DCONTENT={fingerprint(header.read_bytes())}"
    return replace(isa, flags=(*ISAS["avx2"].flags, *extensions, content, "-Wno-psabi", "-include", str(header)))


@pytest.fixture(scope="module")
def target_for(request, native_isas, tmp_path_factory):
    runners = []

    def target(name):
        if name in native_isas:
            return Target(CpuBackend(), name)
        if name in ARM:
            compiler, runner = map(request.getfixturevalue, ("arm_gcc", "arm_runner"))
            return Target(EmulatedBackend(ISAS[name], compiler, runner[name]), name)
        if "avx2" not in native_isas:
            pytest.skip(f"{name} is emulated with AVX2")
        gcc = Compiler((need("gcc"),))
        if not runners:
            runners.append(build_runner(gcc.command, tmp_path_factory.mktemp("x86") / "runner"))
        return Target(EmulatedBackend(with_emulated_intrinsics(ISAS[name]), gcc, runners), name)

    return target


def assert_right_and_the_same_in_any_batch(target, name, columns, **settings):
    matrix = random_matrix(ALL_FORMATS[name], 67, columns)
    x = activations(110, columns)
    with Bench.on(target, threads=3, **settings) as bench:
        (product,) = bench.run(MatMul(), x, matrix)
        assert bench.chosen.name == "panels"
        assert_product(product, x if matrix.format.float_kind else bench.rounded(x, matrix.format), matrix)
    with Bench.on(target, threads=1, **settings) as bench:
        for count in COUNTS:
            assert_same_bits(bench.run(MatMul(), x[-count:], matrix)[0], product[-count:])
    return product


def quick_or_thorough(isas, names, quick):
    return [pytest.param(isa, name, marks=() if (isa, name) in quick else thorough) for isa in isas for name in names]


@pytest.mark.parametrize(
    ("isa", "name"),
    quick_or_thorough(["amx", "neon-i8mm"], QUANTISED, {("amx", "Q4_1"), ("neon-i8mm", "Q4_1")})
    + quick_or_thorough(["avx-vnni-gfni", "avx512-gfni"], ["Q2_K", "Q3_K", "Q5_0", "IQ4_NL"], ()),
)
def test_quantised_products_are_right_and_the_same_in_any_batch(target_for, isa, name):
    assert_right_and_the_same_in_any_batch(target_for(isa), name, widths(ALL_FORMATS[name])[-1])


@thorough
@pytest.mark.parametrize("name", ["Q8_0", "Q6_K", "IQ4_NL"])
@pytest.mark.parametrize("isa", ["amx", "neon-i8mm"])
def test_the_most_extreme_codes_keep_their_sign(target_for, isa, name):
    format = ALL_FORMATS[name]
    matrix = StoredTensor(name, (2, format.weights), format, extreme_blocks(format).tobytes())
    x = np.tile(np.float32([[1], [-1]]), (8, format.weights))
    with Bench.on(target_for(isa)) as bench:
        assert_product(bench.run(MatMul(), x, matrix)[0], x, matrix)


@thorough
@pytest.mark.parametrize("columns", [1, 37, 577])
@pytest.mark.parametrize("name", ["BF16", "F16", "F32"])
def test_bfloat16_sums_are_as_accurate_as_float32_and_the_same_in_any_batch(target_for, name, columns):
    assert_right_and_the_same_in_any_batch(target_for("amx-bf16"), name, columns)


@thorough
@pytest.mark.parametrize(
    ("isa", "name"),
    [*((isa, name) for isa in ("amx", "neon-i8mm") for name in IN_PLACE), ("amx-bf16", "BF16"), ("amx-bf16", "F16")],
)
def test_weights_in_place_give_the_bits_of_repacked_ones(target_for, isa, name):
    products = [assert_right_and_the_same_in_any_batch(target_for(isa), name, 768, repack=on) for on in (True, False)]
    assert_same_bits(*products)


@thorough
@pytest.mark.parametrize("isa", ["amx-bf16", "neon-i8mm"])
def test_a_model_gives_the_reference_s_logits(target_for, isa, tmp_path):
    shape = Shape(layers=1, width=64, mlp_width=32, heads=1, kv_heads=1, head_dim=32, vocab=23, tied=True)
    path = write_model(tmp_path / "model.gguf", "qwen3", shape, {"*": "Q8_0", "ffn_down": "BF16"})
    ids = random_ids(21, vocab=23)
    target = target_for(isa)
    with target.load(path) as model, target.reference(path) as reference:
        assert np.sqrt(np.mean((model.logits(ids) - reference.logits(ids)) ** 2)) < 0.05


@thorough
@on_x86_linux
@pytest.mark.parametrize(("precision", "uses_it"), [("f32", False), ("int8", True)])
def test_exact_activations_never_meet_bfloat16_sums(precision, uses_it):
    info = DeviceInfo("cpu", "amx-bf16", "amx-bf16", "cpu")
    with closing(CpuBackend().open(info, Settings(activations=precision))) as device:
        isa = device._isa
    defines = {**SHARED, "LANES": 16, "ISA_HEADER": '"isa/amx.h"', "LOAD_WEIGHTS": "load_bf16"}
    command = [need("gcc"), "-E", *isa.flags, *(f"-D{name}={value}" for name, value in defines.items())]
    assert ("tdpbf16ps" in subprocess.check_output([*command, SOURCES / "panel_float.c"], text=True)) == uses_it


@pytest.fixture
def sapphire_rapids(monkeypatch):
    """A stand-in for the probe's library, on a processor that has every x86 set."""
    library = SimpleNamespace(has_feature=lambda name: name.decode() not in ARM, request_amx=lambda: 0)
    monkeypatch.setattr(probe, "open_library", lambda path: library)
    return library


@on_x86_linux
def test_a_compiler_that_is_too_old_leaves_the_next_best_set_and_a_reason(sapphire_rapids, tmp_path):
    refusal = 'case "$*" in *-mamx*) echo "error: unrecognized option -mamx-tile" >&2; exit 1;; esac'
    old = Compiler((str(script(tmp_path / "cc", f'{refusal}\nexec {need("gcc")} "$@"')),))
    found = probe.probe_isas(Toolchain([old]))
    assert found.usable[-1].name == "avx512-gfni"
    assert found.unusable.keys() == {"amx", "amx-bf16"}
    assert "unrecognized option -mamx-tile. Set CC" in found.unusable["amx"]


@on_x86_linux
def test_amx_is_preferred_unless_linux_refuses_it(sapphire_rapids):
    toolchain = Toolchain([Compiler((need("gcc"),))])
    assert probe.probe_isas(toolchain).usable[-1].name == "amx"
    sapphire_rapids.request_amx = lambda: errno.EPERM
    found = probe.probe_isas(toolchain)
    assert found.usable[-1].name == "avx512-gfni"
    assert found.unusable["amx"] == "Linux does not let this process use AMX: Operation not permitted"


@on_x86_linux
def test_doctor_says_why_a_set_cannot_be_used(sapphire_rapids, capsys):
    sapphire_rapids.request_amx = lambda: errno.EPERM
    doctor._show_backend(Plugins(), CpuBackend())
    assert "amx cannot be used: Linux does not let this process use AMX" in capsys.readouterr().out


@on_x86_linux
def test_linux_grants_amx_only_where_the_processor_has_it():
    library = ctypes.CDLL(str(Toolchain().build('#include "probe.c"\n', ISAS["plain"])))
    assert (library.request_amx() == 0) == ("amx_tile" in Path("/proc/cpuinfo").read_text())


@thorough
@pytest.mark.parametrize("isa", ARM)
def test_the_probe_finds_each_arm_set_on_a_processor_that_has_nothing_later(isa, arm_gcc, arm_runner, tmp_path):
    main = "int main(int n, char **names) { while (*++names) if (has_feature(*names)) puts(*names); }"
    source = tmp_path / "main.c"
    source.write_text(f'#include <stdio.h>\n#include "probe.c"\n{main}\n')
    defines = [f"-D{name}={value}" for name, value in SHARED.items()]
    subprocess.run([*arm_gcc.command, *defines, "-I", SOURCES, source, "-o", tmp_path / "probe"], check=True)
    found = subprocess.check_output([*arm_runner[isa][:-1], tmp_path / "probe", *ISAS], text=True)
    assert found.split() == list(ARM[: ARM.index(isa) + 1])
