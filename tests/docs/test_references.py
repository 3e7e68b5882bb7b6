"""Whatever the manual names exists, and whatever users can name is in the manual."""

import functools
import re
import tomllib
from importlib.util import find_spec

import click
import pytest

from infer import Settings, hookspecs
from infer.cli.ask import ask
from infer.engine.options import Options
from infer.plugins import Plugins
from manual import PAGES, ROOT, blocks_of, prose_of, quoted_in, text_of

each_page = pytest.mark.parametrize("page", PAGES)
FOREIGN_FLAGS = {
    "--thorough",
    "--infer-backend",
    "--infer-subject",
}
"""Of pytest."""


@pytest.fixture(scope="module")
def plugins():
    return Plugins()


@functools.cache
def flags_of(command):
    params = command.get_params(click.Context(command, obj=Plugins()))  # Clusters bring some of them.
    return {"--debug", *(flag for each in params for flag in (*each.opts, *each.secondary_opts))}


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), link


def test_the_readme_leads_to_every_page():
    assert {*PAGES[1:]} <= {*re.findall(r"\]\(([^)#]+)", text_of("README.md"))}


@each_page
def test_named_paths_exist(page):
    folders = [ROOT, ROOT / "core/infer", ROOT / "plugins/server/infer_server", *ROOT.glob("examples/*")]
    folders += ROOT.glob("examples/*/src/*")
    tops = "|".join(folder.name for folder in ROOT.iterdir() if folder.is_dir())
    for path in quoted_in(page):
        if re.fullmatch(rf"({tops})/[\w./-]+|[\w/]+(\.py|\.c|\w/)", path):
            assert any((folder / path).exists() for folder in folders), path


@each_page
def test_named_commands_flags_and_extras_exist(page, plugins):
    commands = {name: plugins.commands[name] for name in plugins.commands.names}
    every_flag = FOREIGN_FLAGS.union(*map(flags_of, (ask, *commands.values())))
    extras = tomllib.loads(text_of("pyproject.toml"))["project"]["optional-dependencies"]
    typed = [words for block in blocks_of(page) for words in block.commands]
    for words in (*typed, *map(str.split, quoted_in(page))):
        flags = {word.partition("=")[0] for word in words if re.match(r"--\w", word)}
        match words:
            case ["infer", name, *_]:
                assert flags <= flags_of(commands.get(name, ask)), words
            case ["make", target, *_]:
                assert f"\n{target}:" in text_of("Makefile")
            case ["python", "-m", module, *_] if "NAME" not in module:
                assert find_spec(module), module
            case ["pip", "install", package] if named := re.search(r"\[(.+)\]", package):
                assert set(named[1].split(",")) <= extras.keys()
            case [first, *_] if first.startswith("--") and page not in ("docs/performance.md", "docs/quantize.md"):
                assert flags <= every_flag, words


def test_every_name_is_on_its_page(plugins):
    wanted = {
        "README.md": [*plugins.architectures.names, *plugins.backends.names],
        "docs/command-line.md": plugins.commands.names,
        "docs/python.md": Options.model_fields,
        "docs/presets.md": [*Settings.model_fields, *plugins.presets.names],
        "docs/backends.md": plugins.backends.names,
        "docs/models.md": [*plugins.architectures.names, *plugins.formats.names],
        "docs/plugins.md": [name for name in vars(hookspecs) if name.startswith("infer_")],
        "docs/compatibility.md": [
            file.name for file in ROOT.glob("tests/compatibility/samples/*") if "00002-of" not in file.name
        ],
    }
    for page, names in wanted.items():
        assert not [name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", text_of(page))]


def test_the_default_models_are_those_of_the_table(plugins):
    rows = dict(re.findall(r"^\| `([\w-]+)` \|.*`(\S+/\S+)` \|$", text_of("docs/models.md"), re.MULTILINE))
    assert rows == {name: plugins.architectures[name].default_model for name in plugins.architectures.names}
