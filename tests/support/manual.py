"""The pages of the manual, and what is in them."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "CONTRIBUTING.md", *(f"docs/{page.name}" for page in sorted(ROOT.glob("docs/*.md")))]

_BLOCK = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```$', re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    language: str
    title: str
    """The name of the file that it shows."""
    code: str

    @property
    def commands(self):
        lines = self.code.replace("\\\n", " ").splitlines() if self.language == "sh" else []
        return [[word for word in shlex.split(line, comments=True) if word != "&"] for line in lines]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks_of(page):
    return [Block(*found) for found in _BLOCK.findall(text_of(page))]


def prose_of(page):
    return _BLOCK.sub("", text_of(page))


def quoted_in(page):
    """All that is set as code within its prose."""
    return re.findall(r"`([^`]+)`", prose_of(page))
