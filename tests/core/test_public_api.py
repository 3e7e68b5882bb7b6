"""What programs and plugins may rely on. Nothing in the snapshot may go, or change but by an optional argument.

After adding to it on purpose, raise `API_VERSION` if plugins can use the addition, and run this file to write it again.
"""

import dataclasses
import enum
import functools
import importlib
import inspect
import re
from pathlib import Path

import click
import pydantic

from infer import hookspecs
from infer.architecture import Weights
from infer.cli.ask import ask
from infer.cli.commands import infer_commands
from infer.ops import Op
from infer_server import infer_commands as server_commands

SNAPSHOT = Path(__file__).with_name("public_api.txt")
MODULES = (
    ". architecture backend buffers cache checkpoints cli.choice cli.help config conformance errors forking formats "
    "gpu host kernels lang lang.ir lang.printer layers ops presets step tensor"
)
MADE_BY_US = re.compile("Array|Buffer|Model|Probe|Step|StepTable|Tensor|Tokenizer|Value|Variable")
"""Users never call their constructors."""
INTERNAL = re.compile(
    r"Tokenizer\.(decoder|dialect|masks|token_bytes)|Architecture\.|Name\.|DeviceInfo\.restricted|Command\.|GpuDevice\."
    r"|Kernel\.(append|arguments|emit|folded|look_up)|Step\.(given|graph|page_table)|Tensor\.transformed|Pages\.of"
    r"|StepTable\.(adjustment|extent|move|picks)|Rope\.(axes|gather|gguf|to_gguf)|Block\.of|Format\.(encodes|run)"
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
    for module in (importlib.import_module(f"infer.{name}".rstrip(".")) for name in MODULES.split()):
        for name in module.__all__:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            yield full + (arguments(value) if inspect.isfunction(value) else "")
            if inspect.isclass(value) and value.__module__.startswith("infer"):
                yield from members(full, value)
    yield from (f"hook {name}{arguments(hook)}" for name, hook in vars(hookspecs).items() if name.startswith("infer_"))
    shared = {flag for option in ask.params for flag in option.opts if getattr(option, "section", "") == "Settings"}
    for command in (ask, *infer_commands(), *server_commands()):
        options = (each for each in command.params if isinstance(each, click.Option))
        flags = {flag for option in options for flag in option.opts} - (set() if command is ask else shared)
        yield f"command {command.name} {' '.join(sorted(flags))}".rstrip()


def test_the_public_names_are_those_of_the_snapshot():
    assert sorted(set(surface())) == SNAPSHOT.read_text(encoding="utf-8").splitlines()


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(sorted(set(surface()))) + "\n", encoding="utf-8")
