"""The examples are short, use public names only, and are what the tutorials show."""

import ast
import dataclasses
import importlib
import re
from pathlib import Path

import pytest

import infer.cli.scaffold
from infer import layers
from infer.architecture import Architecture, Name

ROOT = Path(__file__).parents[2]
TEMPLATES = Path(infer.cli.scaffold.__file__).parent / "templates"
PUBLIC = {
    "infer",
    *(f"infer.{name}" for name in ("architecture", "layers", "config", "formats", "backend", "buffers", "kernels")),
    *(f"infer.{name}" for name in ("tensor", "lang", "lang.ir", "lang.printer", "ops", "step", "checkpoints")),
    *(f"infer.{name}" for name in ("presets", "gpu", "host", "cache", "errors", "conformance")),
}


@pytest.mark.parametrize(("example", "limit"), [("infer-granite", 100), ("infer-q6-32", 30), ("infer-llvm", 400)])
def test_an_example_is_short(example, limit):
    lines = [line for file in (ROOT / "examples" / example).glob("src/*/*.py") for line in file.read_text().split("\n")]
    assert 0 < sum(bool(line.strip()) for line in lines) < limit


def test_examples_and_templates_import_public_names_only():
    files = [*ROOT.glob("examples/*/src/*/*.py"), *ROOT.glob("examples/*/tests/*.py"), *TEMPLATES.glob("*/*.py.*")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text().replace("$", "")))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "infer"]
    assert imports
    for node in imports:
        assert node.module in PUBLIC
        module = importlib.import_module(node.module)
        for name in (alias.name for alias in node.names if f"{node.module}.{alias.name}" not in PUBLIC):
            assert not name.startswith("_") and name in getattr(module, "__all__", [name])


@pytest.mark.parametrize(
    "page", ["plugins", "plugin-architecture", "plugin-encoder", "plugin-format", "plugin-backend"]
)
def test_a_tutorial_shows_the_code_of_its_example(page):
    """Each block follows a link to its file, and is a piece of that file."""
    text = (ROOT / "docs" / f"{page}.md").read_text()
    blocks = re.findall(r"\]\((\.\./examples/[^)]+)\):\n\n```(?:python|toml)\n(.*?)```", text, re.DOTALL)
    assert len(blocks) == len(re.findall("```(python|toml)", text)) > 0
    for link, code in blocks:
        assert code in (ROOT / "docs" / link).read_text(), link


def test_the_reference_has_every_name_that_an_architecture_is_written_with():
    reference = (ROOT / "docs/plugin-architecture.md").read_text().partition("\n## Reference")[2]
    names = [*layers.__all__, *(field.name for kind in (Architecture, Name) for field in dataclasses.fields(kind))]
    assert not [name for name in names if not re.search(rf"`(nn\.)?{name}[`(.]", reference)]
