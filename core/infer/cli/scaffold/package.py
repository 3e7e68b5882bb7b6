"""Fills in the templates of one kind of plugin, and writes them to a new folder."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from pathlib import Path
from string import Template

from infer.cli.scaffold.names import Names
from infer.errors import InferError

_TEMPLATES = Path(__file__).parent / "templates"


def render(kind: str, names: Names, **extra: object) -> dict[Path, str]:
    """Each file of the package, by its path within it."""
    values = {"kind": kind, "name": names.name, "module": names.module, "distribution": names.distribution, **extra}
    files = {}
    for template in (*(_TEMPLATES / "common").glob("*.template"), *(_TEMPLATES / kind).glob("*.template")):
        files[_place(template.stem, names)] = Template(template.read_text(encoding="utf-8")).substitute(values)
    return dict(sorted(files.items()))


def write(folder: Path, files: Mapping[Path, str]) -> None:
    """Writes all the files or none, and never into a folder that is there already."""
    try:
        folder.mkdir()
        try:
            for path, text in files.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_text(text, encoding="utf-8")
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    except FileExistsError:
        raise InferError(f"./{folder} exists already. Move it away, or choose another name.") from None
    except OSError as error:
        raise InferError(f"cannot write ./{folder}: {error.strerror}. Run this in another folder.") from None


def _place(file: str, names: Names) -> Path:
    if file.startswith("test_"):
        return Path("tests", file)
    return Path("src", names.module, file) if file.endswith(".py") else Path(file)
