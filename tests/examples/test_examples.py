"""The packages under `examples/`, installed by pip and put through their own tests."""

import json
from pathlib import Path

import pytest

from devices import GPU_BACKENDS, require
from infer.conformance import Suite
from oracle_cases import MODELS

EXAMPLES = Path(__file__).parents[2] / "examples"
thorough = pytest.mark.thorough


def on_each_backend(usual):
    """The others run only with --thorough."""
    names = "reference", "cpu", "llvm", *GPU_BACKENDS
    return pytest.mark.parametrize("backend", [pytest.param(n, marks=() if n == usual else thorough) for n in names])


@pytest.fixture(scope="module", autouse=True)
def installed(site):
    site.install(*(project.parent for project in EXAMPLES.glob("*/pyproject.toml")))


@on_each_backend(usual="cpu")
def test_granite(site, backend):
    assert site.passes(EXAMPLES / "infer-granite", backend) == 3


@on_each_backend(usual="cpu")
def test_bert(site, backend):
    assert site.passes(EXAMPLES / "infer-bert", backend) == 3


@on_each_backend(usual="cpu")
def test_q6_32(site, backend):
    assert site.passes(EXAMPLES / "infer-q6-32", backend) == 3


def test_llvm_on_some_cells(site):
    subjects = ["matmul/IQ2_XS", "attention/q4", "pick", "arch/llama"]
    assert site.passes(EXAMPLES / "infer-llvm", "llvm", subjects) == len(subjects) + 1


@thorough
def test_llvm_on_every_cell(site):
    from_examples = ["arch/granite", "arch/example-bert", "matmul/Q6_32", "embed/Q6_32"]
    assert site.passes(EXAMPLES / "infer-llvm", "llvm") == len([*Suite().subjects, *from_examples]) + 1


@on_each_backend(usual="vulkan")
def test_one_pass_norm(site, backend):
    assert site.passes(EXAMPLES / "infer-one-pass-norm", backend) == 1


def test_the_added_kernel_is_the_chosen_one(site):
    require("vulkan")
    assert "one-pass norm" in site.run(
        "-m", "infer", "inspect", MODELS / "llama/model.gguf", "--plan", "--backend=vulkan"
    )


def test_a_model_is_quantised_by_one_plugin_and_run_by_another(site, tmp_path):
    site.run("-m", "infer", "quantize", MODELS / "llama/hf", tmp_path / "model.gguf", "--format=Q6_32")

    def answer(*flags):
        options = "--raw", "--json", "--temperature=0", "--max-tokens=8", "--preset=exact"
        return json.loads(site.run("-m", "infer", "-m", tmp_path / "model.gguf", "Once", *options, *flags))

    assert answer("--backend=llvm")["token_ids"] == answer("--backend=reference")["token_ids"]


def test_llvm_shows_its_source(site):
    code = site.run("-m", "infer", "inspect", MODELS / "llama/model.gguf", "--source=down", "--backend=llvm")
    assert "define void @run(" in code
