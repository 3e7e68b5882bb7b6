"""What NVIDIA's own compiler makes of the kernels."""

import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import PackageNotFoundError, files

import pytest

from benchmarks.launches import plan
from cuda_shim import EmulatedBackend
from cuda_sites import (
    DECODE,
    FEW,
    FORMATS,
    PREFILL,
    attention,
    delta_net,
    down,
    experts,
    gated,
    mamba2,
    plain_attention,
    product,
    qkv,
    site,
)
from devices import missing
from infer import ops
from infer.backend import Unavailable
from infer.compiler.kernel_choice import choose, matching_candidates
from infer.compiler.lowering import LoweredGraph
from infer.compiler.partitioning import PartitionedGraph
from infer.gpu import schedule_for
from infer.gpu.layout import Packed, tuned_layout
from infer.model.loading import trace
from infer.plugins import Plugins
from infer.settings import Settings
from infer.tensor import Rows, Slots, Vector
from infer_cuda.candidates import candidates
from infer_cuda.compiler import Compiler
from infer_cuda.dialect import CudaC
from oracle_cases import MODELS

# Both get the same source, and sm_80 is the one that could lack an instruction.
ARCHITECTURES = [80, pytest.param(90, marks=pytest.mark.thorough)]

HOT = {
    "decode qkv": (qkv(DECODE, "Q4_K", "Q6_K"), "IDP.4A.S8.S8"),
    "decode gate and up": (gated(DECODE, "Q4_K"), "IDP.4A.S8.S8"),
    "decode down": (down(DECODE, "Q8_0"), "IDP.4A.S8.S8"),
    "decode floats": (down(DECODE, "F16"), "FFMA"),
    "a few tokens": (down(FEW, "Q6_K"), "IDP.4A.S8.S8"),
    "32 tokens": (down(32, "Q4_K"), "HMMA.16816.F32"),
    "prefill qkv": (qkv(PREFILL, "Q4_K", "Q6_K"), "HMMA.16816.F32"),
    "prefill gate and up": (gated(PREFILL, "Q4_K"), "HMMA.16816.F32"),
    "prefill down": (down(PREFILL, "Q8_0"), "HMMA.16816.F32"),
    "prefill f16": (gated(PREFILL, "F16"), "HMMA.16816.F32"),
    "prefill bf16": (down(PREFILL, "BF16"), "HMMA.16816.F32.BF16"),
    "decode attention": (attention(DECODE), "SHFL.BFLY"),
    "prefill attention": (attention(PREFILL), "HMMA.16816.F32"),
}
# Built from the same instructions as those above, so one architecture is enough.
VARIANTS = {
    "decode one bit": (down(DECODE, "Q1_0"), "IDP.4A.S8.S8"),
    "decode experts": (experts(DECODE), "IDP.4A.S8.S8"),
    "prefill experts": (experts(PREFILL), "HMMA.16816.F32"),
    "delta net": (delta_net(PREFILL), "LDS.128"),
    "Mamba-2": (mamba2(PREFILL), "LDS.128"),
    "capped attention both ways": (plain_attention(4096, 16, 16, 72, cap=50.0, causal=False), "HMMA.16816.F32"),
}
# Beside 128 sums, the three main loops of this kernel keep a few of their invariants on the stack.
KNOWN_SPILLS = {("prefill qkv", 90): 64}
# Cards for desktops multiply quantised weights as bytes.
ON_BYTES = {
    "qkv on bytes": (qkv(PREFILL, "Q4_K", "Q6_K"), "IMMA.16816.S8.S8"),
    "gate and up on bytes": (gated(PREFILL, "Q4_K"), "IMMA.16832.S8.S8"),
}


@pytest.fixture
def card(architecture):
    backend = EmulatedBackend(architecture=architecture)
    try:
        return backend, backend.devices()[0]
    except Unavailable as error:
        return missing(str(error))


@pytest.fixture(scope="session")
def nvdisasm():
    try:
        return next(file.locate() for file in files("nvidia-cuda-nvdisasm") if file.stem == "nvdisasm")
    except PackageNotFoundError:
        return shutil.which("nvdisasm") or missing("reading machine code needs: pip install nvidia-cuda-nvdisasm")


def machine_code(nvrtc, nvdisasm, architecture, kernel, path):
    """The compiler's report, and the instructions."""
    cubin, report = Compiler(nvrtc, architecture).compile(kernel.name, CudaC().source(kernel), "--ptxas-options=-v")
    path.write_bytes(cubin)
    listing = subprocess.run([nvdisasm, "--print-code", path], capture_output=True, text=True, check=True).stdout
    return report, re.findall(r"\*/\s+(?:@!?U?P\w+ )?([A-Z][\w.]*)", listing)


@pytest.mark.parametrize(
    ("case", "architecture"),
    [
        *((case, 80) for case in HOT),
        *(pytest.param(case, 90, marks=pytest.mark.thorough) for case in HOT),
        *((case, 90) for case in VARIANTS),
        *((case, 89) for case in ON_BYTES),
    ],
)
def test_a_hot_kernel_stays_in_registers_and_has_its_instructions(nvrtc, nvdisasm, card, architecture, case, tmp_path):
    (where, wanted), (_, info) = (HOT | VARIANTS | ON_BYTES)[case], card
    kernels = [launch.code for launch in choose(where, candidates(info), info).launches]
    kernels.sort(key=lambda kernel: -kernel.shared_bytes)
    # Experts are two products, and the rest one kernel. What goes before or after those needs less workgroup memory.
    hot, found = kernels[: 2 if isinstance(where.op, ops.Experts) else 1], set()
    for kernel in hot:
        report, instructions = machine_code(nvrtc, nvdisasm, architecture, kernel, tmp_path / "kernel.cubin")
        assert int(re.search(r"(\d+) bytes stack frame", report)[1]) <= KNOWN_SPILLS.get((case, architecture), 0)
        assert any(instruction.startswith(("LDG.E.128", "LDGSTS.E.BYPASS.128")) for instruction in instructions)
        if architecture >= 90:  # No access to a buffer has been moved before the wait for the previous kernel.
            assert not any(each.startswith(("LDG", "STG")) for each in instructions[: instructions.index("ACQBULK")])
        found.update(instructions)
    assert wanted in found


@pytest.mark.parametrize("architecture", [90])
@pytest.mark.parametrize("shape", ["llama3.1-8b", "qwen3-30b-a3b"])
def test_merged_kernels_stay_in_registers(nvrtc, card, architecture, shape):
    kernels = {run.launches[0].code for run in plan(shape, card=card[1]).body.merged.values()}
    kernels = {kernel.name: kernel for kernel in sorted(kernels, key=lambda kernel: len(kernel.parameters))}
    assert "add_norm_matvec" in kernels
    for name, kernel in kernels.items():
        _, report = Compiler(nvrtc, architecture).compile(name, CudaC().source(kernel), "--ptxas-options=-v")
        assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report


def compile_all(nvrtc, architecture, kernels):
    sources = {CudaC().source(kernel): kernel.name for kernel in kernels}
    compiler = Compiler(nvrtc, architecture)
    with ThreadPoolExecutor(4) as threads:
        for cubin, log in threads.map(compiler.compile, sources.values(), sources):
            assert cubin.startswith(b"\x7fELF") and not log


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_candidate_of_every_op_compiles(nvrtc, card, architecture):
    (backend, info), settings = card, Settings(prefill_chunk=16)
    device = backend.open(info, settings)
    graph = trace(Plugins(), MODELS / "gemma3/model.gguf", None).graph
    sites = [*LoweredGraph(PartitionedGraph(graph, {0: device}, settings), 0, candidates(info)).choices]
    device.close()
    sites += [product(ops.MatMul(), 256, 16, (64, format)) for format in ("Q4_K", "BF16")]
    sites += [site(ops.Route(8), [Rows(256)], [16], 16), delta_net(16, 1, 1, 32)]
    sites += [site(ops.Convolve(4), [Rows(64), Vector(4 * 64), Slots(3 * 64)], [64], 16)]
    plans = {
        (type(each.op), option.name): (option, each)
        for each in sites
        for option in matching_candidates(each, candidates(info))
    }
    assert {name for _, name in plans} == {candidate.name for candidate in candidates(info)}
    compile_all(nvrtc, architecture, (launch.code for option, each in plans.values() for launch in option.plan(each)))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_format_compiles(nvrtc, card, architecture):
    _, info = card
    kernels = []
    for format in FORMATS.all:
        sites = [product(ops.MatMul(), 256, rows, (64, format.name)) for rows in (DECODE, 16)]
        kernels += [launch.code for each in sites for launch in choose(each, candidates(info), info).launches]
        if isinstance(layout := tuned_layout(format), Packed):
            kernels.append(layout.repack(256, schedule_for(info, subgroups=False)))
    compile_all(nvrtc, architecture, kernels)
