"""What programs and plugins may rely on: the published names that the manual or an example shows.

Nothing in the snapshot may go, or change but by an optional argument. After adding to it on purpose, raise
`API_VERSION` if plugins can use the addition, and run this file to write it again.
"""

import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import re
from pathlib import Path

import click
import pydantic
import pytest

from infer import hookspecs
from infer.architecture import Weights
from infer.cli.ask import ask
from infer.cli.commands import infer_commands
from infer.ops import Op
from infer.plugins import Plugins
from infer_server import infer_commands as server_commands

ROOT = Path(__file__).parents[2]
SNAPSHOT = Path(__file__).with_name("public_api.txt")
STABLE = (
    ". architecture backend buffers cache checkpoints cli.choice cli.help compiler.passes config conformance "
    "engine.logits_processor errors forking formats host kernels lang lang.ir lang.printer layers library ops "
    "presets step tensor text.dialects text.testing"
)
STABLE_MODULES = [f"infer.{name}".rstrip(".") for name in STABLE.split()]
PUBLISHED_MODULES = {*STABLE_MODULES, "infer.gpu", "infer.serving", "infer_server.api", "infer_server.cluster_api"}
PROVISIONAL = re.compile(
    r"infer\.(tensor\.(CHUNK|MatrixReader|packable|pack_chunk|unpack_step)|step\.LAYOUT|ops\.(Sums|L2_EPS|gelu|silu))\b"
    r"|hook infer_clusters"
)
MODULE_WORDS = {word for module in STABLE_MODULES for word in module.split(".")}
MADE_BY_US = re.compile("Array|Buffer|Model|Probe|Step|StepTable|Tensor|Tokenizer|Value|Variable")
"""Users never call their constructors."""
INTERNAL = re.compile(
    r"Tokenizer\.(decoder|dialect|masks|token_bytes|with_defaults)|Architecture\.|Name\.|DeviceInfo\.restricted|Command\.|GpuDevice\."
    r"|Kernel\.(append|arguments|emit|folded|look_up)|Step\.(external_input|graph|page_table)|Tensor\.transformed|Pages\.of"
    r"|StepTable\.(adjustment|extent|move|page|top_k)|Rope\.(axes|gather|gguf|to_gguf)|Block\.of|Format\.(encodes|run)"
    r"|CodebookFormat\.(bits|entries|level|digits)"
)
"""Methods that the framework calls. So are all those of the built-in ops."""


def arguments(function):
    """Names, kinds, and whether each is optional."""
    optional = type("Optional", (), {"__repr__": lambda self: "…"})()
    plain = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else optional)
        for each in inspect.signature(function).parameters.values()
        if each.name not in ("self", "cls")
    ]
    return str(inspect.Signature(plain))


def members(name, kind):
    if issubclass(kind, pydantic.BaseModel):
        yield from (f"{name}.{field}" for field in kind.model_fields if field in inspect.get_annotations(kind))
    elif issubclass(kind, enum.Enum):
        yield from (f"{name}.{member}" for member in kind.__members__)
    elif dataclasses.is_dataclass(kind) or ("__init__" in vars(kind) and not getattr(kind, "_is_protocol", False)):
        yield name if MADE_BY_US.fullmatch(kind.__name__) or kind is Weights else name + arguments(kind)
    if issubclass(kind, Op) and kind is not Op:
        return
    for attribute, value in vars(kind).items():
        if attribute.startswith("_") or INTERNAL.match(f"{kind.__name__}.{attribute}"):
            continue
        if isinstance(value, property | functools.cached_property):
            yield f"{name}.{attribute}"
        elif inspect.isfunction(value) or isinstance(value, staticmethod | classmethod):
            yield f"{name}.{attribute}{arguments(getattr(kind, attribute))}"


def surface():
    for module in map(importlib.import_module, STABLE_MODULES):
        for name in module.__all__:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            yield full + (arguments(value) if inspect.isfunction(value) else "")
            if inspect.isclass(value) and value.__module__.startswith("infer"):
                yield from members(full, value)
    yield from (f"hook {name}{arguments(hook)}" for name, hook in vars(hookspecs).items() if name.startswith("infer_"))
    shared = {flag for option in ask.params for flag in option.opts if getattr(option, "section", "") == "Settings"}
    for command in (ask, *infer_commands(), *server_commands()):
        parameters = command.get_params(click.Context(command, obj=Plugins()))  # Clusters bring some of them.
        flags = {flag for each in parameters if isinstance(each, click.Option) for flag in each.opts} - {"--help", "-h"}
        flags -= set() if command is ask else shared
        yield f"command {command.name} {' '.join(sorted(flags))}".rstrip()


def promised():
    shown = [*ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*/**/*.py"), *ROOT.glob("core/**/*.py.template")]
    code = " ".join(code_in(file) for file in shown if file.name != "tour.md")
    words = set(re.findall(r"\w+", code))
    lines = (line for line in surface() if not PROVISIONAL.match(line))
    return sorted(
        {line for line in lines if " " in name_of(line) or words >= set(name_of(line).split(".")[-2:]) - MODULE_WORDS}
    )


def code_in(file):
    text = file.read_text("utf-8")
    return " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL)) if file.suffix == ".md" else text


def name_of(line):
    return line.partition("(")[0]


def test_the_promised_names_are_those_of_the_snapshot():
    assert promised() == SNAPSHOT.read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize(
    "files", ["plugins/*/*/**/*.py", "architectures/**/*.py", "examples/*/*/**/*.py", "core/**/*.py.template"]
)
def test_plugins_import_only_published_names(files):
    checked = 0
    for file in ROOT.glob(files):
        others = {"infer"} if "infer_server" in file.parts else {"infer", "infer_server"}
        for node in ast.walk(ast.parse(file.read_text("utf-8").replace("$", ""))):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] in others:
                assert node.module in PUBLISHED_MODULES, (file, node.module)
                names = {alias.name for alias in node.names if f"{node.module}.{alias.name}" not in PUBLISHED_MODULES}
                assert names <= set(importlib.import_module(node.module).__all__), (file, node.module)
                checked += 1
    assert checked


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(promised()) + "\n", encoding="utf-8")
