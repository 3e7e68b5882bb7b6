"""The package as strangers get it. All but the first two tests need the network, and run with `make installs`."""

import json
import os
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest

from oracle_cases import MODELS, description, expected

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = [ROOT / path for path in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]
PYTHONS = os.environ.get("INFER_TEST_PYTHONS", "").split() or [sys.executable]
UV = sys.executable, "-m", "uv"
thorough = pytest.mark.thorough


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CC")}
    done = subprocess.run(command, cwd=cwd, env=environment | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def make_environment(python, folder):
    """Gives the folder of its programs."""
    run(*UV, "venv", "--seed", "--python", python, folder / "venv", cwd=folder)
    return folder / "venv" / ("Scripts" if sys.platform == "win32" else "bin")


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", folder, cwd=ROOT)
    return next(folder.iterdir())


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    """Built from the sdist, so that it lacks whatever that does."""
    folder = tmp_path_factory.mktemp("wheel")
    with tarfile.open(sdist) as archive:
        archive.extractall(folder, filter="data")
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=next(folder.iterdir()))
    return next(folder.glob("*.whl"))


def test_the_wheel_has_every_file_of_every_package(wheel):
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = ((package, file) for package in PACKAGES for file in package.rglob("*") if file.is_file())
    assert shipped == {file.relative_to(package.parent).as_posix() for package, file in files if file.suffix != ".pyc"}
    assert {"infer_cpu/kernels/matmul.c", *(f"{package.name}/py.typed" for package in PACKAGES)} <= shipped


def test_the_sdist_has_the_licence_and_the_manual_and_no_models(sdist):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"LICENSE", "README.md", "docs/python.md"} <= names
    assert not [name for name in names if name.endswith((".gguf", ".safetensors"))]


@thorough
@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("python", PYTHONS)
def test_a_new_install_answers_with_no_compiler_on_the_path(wheel, python, installer, origin, tmp_path):
    programs = make_environment(python, tmp_path)
    install = [programs / "pip", "install"] if installer == "pip" else [*UV, "pip", "install", "-p", programs.parent]
    run(*install, wheel if origin == "wheel" else f"git+{ROOT.as_uri()}", cwd=tmp_path)

    question = "-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?", "--json"
    printed = run(programs / "infer", *question, cwd=tmp_path, PATH=str(programs), INFER_CACHE_DIR="cache")
    assert "Paris" in json.loads(printed)["text"]


@thorough
def test_the_oldest_dependencies_that_are_allowed_work(wheel, tmp_path):
    programs, extras = make_environment(PYTHONS[0], tmp_path), PROJECT["project"]["optional-dependencies"]
    together = extras.keys() - {"dev", "cuda12"}
    needs = [*PROJECT["project"]["dependencies"], *(each for name in together for each in extras[name])]
    oldest = [each.replace(">=", "==") for each in needs]
    tools = [each for each in extras["dev"] if not each.startswith("infer-framework")]
    run(*UV, "pip", "install", "-p", programs.parent, wheel, *oldest, *tools, cwd=tmp_path)

    flags = "-m", MODELS / "llama/hf", "--raw", "--preset=exact", "--temperature=0", "--max-tokens=16", "--json"
    prompt = description("llama")["prompt"]
    printed = run(programs / "infer", *flags, prompt, cwd=tmp_path, PATH=str(programs), INFER_CACHE_DIR="cache")
    assert json.loads(printed)["token_ids"] == expected("llama")["greedy_ids"].tolist()
    folders = (f"tests/{name}" for name in ("checkpoints", "cli", "core", "server", "text"))
    run(programs / "pytest", "-q", *folders, cwd=ROOT)
