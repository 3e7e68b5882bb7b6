"""The GPU extras, as a resolver and NVIDIA's older compiler see them. These need the network."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
UV = sys.executable, "-m", "uv"
pytestmark = pytest.mark.thorough

COMPILE_FOR_OLDER_CARDS = """
from cuda_shim import EmulatedBackend
from infer.gpu import GpuDevice
from infer.model.loading import trace
from infer.placement.one_device import compile_on
from infer.plugins import Plugins
from infer.settings import Settings
from infer_cuda.backend import CudaBackend
from infer_cuda.compiler import Compiler
from infer_cuda.dialect import CudaC
from types import SimpleNamespace

nvrtc = CudaBackend().nvrtc
assert nvrtc.getVersion()[0] == 12
plugins = Plugins()
for architecture in (52, 60, 61, 70, 90):
    backend = EmulatedBackend(architecture=architecture)
    backend.nvrtc = nvrtc
    (info,) = CudaBackend.devices(backend)
    compiler = Compiler(nvrtc, architecture)
    cubins = []

    def compile_all(kernels):
        cubins.extend(compiler.cubins([(kernel.name, source) for kernel, source in kernels]))
        return [None] * len(kernels)

    driver = SimpleNamespace(source=lambda kernel: CudaC().source(kernel), compile=compile_all)
    device = GpuDevice(info, driver, Settings())
    for case in ("llama-kquants", "qwen35") if architecture == 61 else ("llama-kquants",):
        graph = trace(plugins, f"tests/oracle/models/{case}/model.gguf", None).graph
        lowered = compile_on(plugins, device, graph, Settings(prefill_chunk=64), vetted=False)
        device.prepare(lowered.launches, [(weight.stored, matrix) for weight, matrix in lowered.matrices.items()])
    assert cubins and all(cubin.startswith(b"\\x7fELF") for cubin in cubins)
    print(f"sm_{architecture}: {len(cubins)} kernels")
"""


def run(*command, **variables):
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("cuda", ["cuda", "cuda12"])
@pytest.mark.parametrize("platform", ["aarch64-apple-darwin", "x86_64-apple-darwin", "x86_64-pc-windows-msvc"])
def test_the_line_for_a_report_resolves_to_wheels(platform, cuda):
    extras = [f"--extra={name}" for name in ("dev", cuda, "vulkan", "webgpu", "opencl")]
    target = f"--python-platform={platform}", "--python-version=3.12", "--only-binary=:all:"
    pins = run(*UV, "pip", "compile", "pyproject.toml", *extras, *target, MACOSX_DEPLOYMENT_TARGET="14.0")
    assert ("cupy-cuda" in pins) == ("darwin" not in platform)


@pytest.mark.skipif(sys.platform != "linux", reason="the emulated card needs Linux")
def test_the_extra_for_cuda_12_compiles_models_from_maxwell_to_hopper(tmp_path):
    run(*UV, "venv", "--python", sys.executable, tmp_path / "venv")
    run(*UV, "pip", "install", "-p", tmp_path / "venv", ".[cuda12]")
    printed = run(tmp_path / "venv/bin/python", "-c", COMPILE_FOR_OLDER_CARDS, PYTHONPATH=str(ROOT / "tests/support"))
    assert printed.count("kernels") == 5
