"""Loading and closing, and loads that stop half way, leave nothing behind. Each backend has a process of its own."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import infer
import leaks
from devices import GPU_BACKENDS, usable
from oracle_cases import MODELS, images_of

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it reads /proc and glibc's heap")

EVERY_BACKEND = [pytest.param(name, 50, marks=pytest.mark.thorough) for name in ("reference", "cpu", *GPU_BACKENDS)]


@pytest.mark.parametrize(("backend", "loads"), [("cpu", 10), ("vulkan", 2), *EVERY_BACKEND])
def test_loads_leave_no_memory_thread_or_file(backend, loads):
    with usable(backend):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        gains = json.loads(
            subprocess.check_output([sys.executable, leaks.__file__, backend, str(loads)], env=environment)
        )
    assert (gains["threads"], gains["files"]) == (0, 0)
    # Allocators and caches settle, and lavapipe keeps a few kilobytes of each device, whoever opens it.
    assert gains["mappings"] < max(loads, 25)  # One that leaked would come with each load.
    assert gains["objects"] < 500
    assert gains["heap bytes"] < 2**18 + loads * 2**15


@pytest.mark.parametrize(("case", "backend"), [("llama", "cpu"), ("qwen35", "reference"), ("qwen3vl", "reference")])
def test_a_closed_model_has_let_go_of_its_files_and_keeps_its_tokenizer(case, backend, tmp_path):
    folder = shutil.copytree(MODELS / case, tmp_path / case)
    with infer.load(folder / "model.gguf", backend, repack=False) as model:
        model.generate("Hi", images=images_of(case), max_tokens=2)
        assert str(folder) in Path("/proc/self/maps").read_text()
    assert str(folder) not in Path("/proc/self/maps").read_text()
    assert model.tokenizer.decode(model.tokenizer.encode("Hi there")).strip() == "Hi there"
