from __future__ import annotations

from pathlib import Path

import click

from infer.cli.help import Command
from infer.cli.output import note, show
from infer.errors import UsageError
from infer.plugins import Plugins


@click.command("new-plugin", cls=Command)
@click.argument("kind", type=click.Choice(["backend", "architecture", "format", "dialect"]))
@click.argument("name")
@click.option(
    "--ggml-id", type=click.IntRange(0, 2**31 - 1), metavar="N", help="A format's type in GGUF. Default: a free one."
)
@click.pass_obj
def new_plugin(plugins: Plugins, *, kind: str, name: str, ggml_id: int | None) -> None:
    """Write a working plugin package into ./NAME.

    It installs with pip and passes its own tests as it is. NAME is also what its backend, architecture, format or
    dialect is called.
    """
    from infer.cli.scaffold import Names, free_ggml_id, render, write

    if ggml_id is not None and kind != "format":
        raise UsageError("only a format has a --ggml-id. Leave it out.")
    names = Names(name)
    folder = Path(name)
    names.check_free(kind, plugins)
    files = render(kind, names, ggml_id=free_ggml_id(name, ggml_id, plugins))
    write(folder, files)
    for path in files:
        show(str(folder / path))
    note(f'\nTo install and test it:\n  cd {name}\n  pip install --editable ".[test]"\n  pytest')
