"""What the command imports and generates on its way to the first token, which is most of the time that it takes."""

import fnmatch
import json
import subprocess
import sys

MAIN = """
import json, sys
compiled = []
sys.addaudithook(lambda event, args: event == "compile" and "__create_fn__" in str(args[0]) and compiled.append(1))
from infer.cli import main
status = main()
print(json.dumps({"status": status, "modules": sorted(sys.modules), "compiled": len(compiled)}), file=sys.stderr)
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
    return report | {"output": done.stdout}


def test_a_warm_start_imports_only_what_it_needs(gguf):
    start(gguf, "cpu")
    modules = set(start(gguf, "cpu")["modules"]) - {"infer_cpu.dialect"}
    assert not [name for pattern in NOT_IMPORTED.split() for name in fnmatch.filter(modules, pattern)]
    families = fnmatch.filter(modules, "infer_architectures.*")
    assert sorted(families) == ["infer_architectures.builtin_config", "infer_architectures.llama"]


def test_generated_methods_are_compiled_once_and_again_after_damage(gguf, tmp_path, monkeypatch):
    monkeypatch.setenv("INFER_CACHE_DIR", str(tmp_path))
    first = start(gguf, "reference")
    (file,) = tmp_path.glob("bytecode/*/*")
    file.write_bytes(file.read_bytes().replace(b"self", b"elfs"))
    damaged = start(gguf, "reference")
    warm = start(gguf, "reference")
    assert first["compiled"] == damaged["compiled"] > 100
    assert warm["compiled"] == 0
    assert first["output"] == damaged["output"] == warm["output"]
