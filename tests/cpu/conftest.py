import subprocess
from pathlib import Path

import pytest

from infer_cpu.backend import CpuBackend
from infer_cpu.compiler import Compiler
from infer_cpu.isa import ISAS
from tests.cpu.emulated import EmulatedBackend, build_runner
from tests.cpu.rig import ARM, EACH_ISA, Bench, Target, need


@pytest.fixture(scope="session")
def native_isas():
    return [device.id for device in CpuBackend().devices()]


@pytest.fixture(scope="session")
def arm_gcc():
    return Compiler((need("aarch64-linux-gnu-gcc"),))


@pytest.fixture(scope="session")
def arm_runner(arm_gcc, tmp_path_factory):
    """For each Arm set, the command that starts the runner on a processor that has it and nothing later."""
    qemu, program = need("qemu-aarch64"), build_runner(arm_gcc.command, tmp_path_factory.mktemp("arm") / "runner")
    libc = subprocess.check_output([*arm_gcc.command, "-print-file-name=libc.so.6"], text=True).strip()
    root = Path(libc).resolve().parents[1]
    cpus = {"neon": "cortex-a53", "neon-dot": "neoverse-n1", "neon-i8mm": "max,sve=off"}
    return {isa: [qemu, "-cpu", cpu, "-L", root, program] for isa, cpu in cpus.items()}


@pytest.fixture(scope="session", params=EACH_ISA)
def target(request, native_isas):
    """Each instruction set: as it is if the machine has it, and else emulated."""
    isa = request.param
    if isa in native_isas:
        return Target(CpuBackend(), isa)
    if isa not in ARM:
        pytest.skip(f"this processor lacks {isa}")
    compiler, runner = map(request.getfixturevalue, ("arm_gcc", "arm_runner"))
    return Target(EmulatedBackend(ISAS[isa], compiler, runner[isa]), isa)


@pytest.fixture(scope="module")
def bench(target):
    with Bench.on(target, threads=2) as bench:
        yield bench
