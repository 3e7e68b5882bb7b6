"""What the command imports on its way to the first token, which is most of the time that it takes."""

import fnmatch
import json
import subprocess
import sys

MAIN = """
import json, sys
from infer.cli import main
status = main()
print(json.dumps({"status": status, "modules": sorted(sys.modules)}), file=sys.stderr)
"""
NOT_IMPORTED = """
    huggingface_hub httpx rich jinja2 llguidance PIL fastapi uvicorn ray cupy vulkan wgpu pyopencl cffi
    infer.checkpoints.hub infer.checkpoints.towers infer.checkpoints.heads infer.cli.bench infer.cli.quantize
    infer.compiler.launch_merging infer.compiler.plan_cache infer.compiler.trial infer.conformance
    infer.engine.draft_head infer.gpu infer.model.vision.encoder infer.text.masks infer.text.schemas infer.tools
    infer_server.* infer_ray.* infer_*.dialect infer_*.driver
"""


def start(gguf, backend):
    arguments = ["-m", gguf, "--backend", backend, "--raw", "--max-tokens", "1", "Two words"]
    done = subprocess.run([sys.executable, "-c", MAIN, *arguments], stdin=subprocess.DEVNULL, capture_output=True)
    report = json.loads(done.stderr.splitlines()[-1])
    assert report["status"] == 0, done.stderr
    return report


def test_a_warm_start_imports_only_what_it_needs(gguf):
    start(gguf, "cpu")
    modules = set(start(gguf, "cpu")["modules"]) - {"infer_cpu.dialect"}
    assert not [name for pattern in NOT_IMPORTED.split() for name in fnmatch.filter(modules, pattern)]
    families = fnmatch.filter(modules, "infer_architectures.*")
    assert sorted(families) == ["infer_architectures.builtin_config", "infer_architectures.llama"]
