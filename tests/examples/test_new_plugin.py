"""`infer new-plugin`."""

import os
import re
import tomllib
from pathlib import Path

import pytest

from devices import GPU_BACKENDS
from infer.cli import main
from infer.conformance import Suite

# A keyword, a module of the standard library, and capitals with a hyphen.
NAMES = {"backend": "class", "architecture": "json", "format": "My-Q4", "dialect": "calls"}
thorough = pytest.mark.thorough


@pytest.fixture(scope="module")
def projects(site, tmp_path_factory):
    folder = tmp_path_factory.mktemp("projects")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert [main(["new-plugin", kind, name]) for kind, name in NAMES.items()] == [0] * len(NAMES)
    site.install(*folder.iterdir())
    return {kind: folder / name for kind, name in NAMES.items()}


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    """The message of a command that must fail and leave the folder as it was."""
    monkeypatch.chdir(tmp_path)

    def refusal(*arguments, status=2):
        before = sorted(tmp_path.rglob("*"))
        assert main(["new-plugin", *arguments]) == status
        out, error = capsys.readouterr()
        assert (out, error.count("\n"), sorted(tmp_path.rglob("*"))) == ("", 1, before)
        return error

    return refusal


def test_each_appears_in_doctor(site, projects):
    report = site.run("-m", "infer", "doctor")
    for name in NAMES.values():
        assert re.search(rf"^ +{name} +infer-{name.lower()} +ok$", report, re.MULTILINE), report
    assert re.search(r"^  class\n.*\n +host ", report, re.MULTILINE)


@pytest.mark.parametrize(
    "backend", ["class", *(pytest.param(name, marks=thorough) for name in ("reference", "cpu", *GPU_BACKENDS))]
)
@pytest.mark.parametrize(("kind", "tests"), [("architecture", 1), ("format", 2)])
def test_it_passes_its_own_tests(site, projects, kind, tests, backend):
    assert site.passes(projects[kind], backend) == tests


def test_a_dialect_passes_its_own_tests(site, projects):
    assert site.passes(projects["dialect"], "reference") == 2


def test_a_backend_passes_some_cells(site, projects):
    assert site.passes(projects["backend"], "class", ["elementwise", "attention/q8"]) == 3


@thorough
def test_a_backend_passes_every_cell(site, projects):
    from_the_others = ["arch/json", "matmul/My-Q4", "embed/My-Q4"]
    assert site.passes(projects["backend"], "class") == len([*Suite().subjects, *from_the_others]) + 1


def test_each_is_tidy(site, projects):
    rules = "--extend-select=E,W,I,B,UP,SIM,C4,RUF"
    assert "passed" in site.run("-m", "ruff", "check", "--no-cache", rules, *projects.values())
    assert "already formatted" in site.run("-m", "ruff", "format", "--no-cache", "--check", *projects.values())


@thorough
def test_each_is_typed(site, projects, tmp_path):
    sources = [module for project in projects.values() for module in (project / "src").iterdir()]
    flags = "--strict", "--no-warn-return-any", f"--cache-dir={tmp_path}"
    assert "Success" in site.run("-m", "mypy", *flags, *sources, cwd=tmp_path)


@pytest.mark.parametrize("name", ["", "../up", "a/b", ".", "4bit", "a b", "a--b", "a_", "naïve", "a\n", "x" * 41])
def test_what_is_no_name_is_refused(refusal, name):
    assert "cannot be called" in refusal("format", name)


@pytest.mark.parametrize(
    ("kind", "name", "holder"),
    [
        ("backend", "CPU", "the backend 'cpu'"),
        ("backend", "auto", "the choice of backend 'auto'"),
        ("format", "q4-0", "the format 'Q4_0'"),
        ("architecture", "gemma_embedding", "the architecture 'gemma-embedding'"),
        ("architecture", "mixtral", "the model type 'mixtral'"),
        ("dialect", "Hermes", "the dialect 'hermes'"),
        ("format", "quants", "the plugin 'quants'"),
        ("format", "framework", "the installed package 'infer-framework'"),
    ],
)
def test_a_name_that_is_taken_is_refused(refusal, kind, name, holder):
    assert f"is taken by {holder}" in refusal(kind, name)


def test_no_module_is_shadowed(refusal, tmp_path, monkeypatch):
    Path("infer_mine.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert "the module 'infer_mine'" in refusal("format", "mine")


def test_a_format_gets_the_type_that_is_asked_for_if_it_is_free(refusal):
    assert "type 12 is taken by the format 'Q4_K'" in refusal("format", "mine", "--ggml-id=12")
    assert "only a format" in refusal("backend", "mine", "--ggml-id=777")
    assert main(["new-plugin", "format", "mine", "--ggml-id=777"]) == 0
    assert "ggml_id = 777\n" in Path("mine/src/infer_mine/format.py").read_text()
    assert tomllib.loads(Path("mine/pyproject.toml").read_text())["project"]["name"] == "infer-mine"


@pytest.mark.parametrize("make", [Path.mkdir, Path.touch, lambda path: path.symlink_to("nowhere")])
def test_nothing_is_overwritten(refusal, make):
    make(Path("mine"))
    assert "./mine exists already" in refusal("format", "mine", status=1)


def test_a_failed_write_leaves_nothing(refusal, monkeypatch):
    def full(*_, **__):
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(Path, "write_text", full)
    assert "cannot write ./mine" in refusal("format", "mine", status=1)
