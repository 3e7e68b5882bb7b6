"""The examples are short, use public names only, and are what the tutorials show."""

import dataclasses
import re
from pathlib import Path

import pytest

from infer import layers
from infer.architecture import Architecture, Name

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("example", "limit"), [("infer-granite", 100), ("infer-q6-32", 30), ("infer-llvm", 400)])
def test_an_example_is_short(example, limit):
    lines = [line for file in (ROOT / "examples" / example).glob("src/*/*.py") for line in file.read_text().split("\n")]
    assert 0 < sum(bool(line.strip()) for line in lines) < limit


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
