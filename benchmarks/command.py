"""What the benchmarks' command lines share."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from infer.errors import InferError
from infer.host import core_count


class Command(click.Command):
    """Shows its defaults, and fails with a message in place of a traceback."""

    def __init__(self, name: str, **kwargs: Any) -> None:
        super().__init__(name, context_settings={"show_default": True, "max_content_width": 120}, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (InferError, OSError) as error:
            raise click.ClickException(str(error)) from None


COUNT = click.IntRange(min=1)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)

models = click.argument("models", type=FILE, nargs=-1, required=True)
peer = click.option("--peer", type=FOLDER, required=True, help="The folder of llama.cpp's programs: build/bin.")
peer_args = click.option("--peer-args", default="", help="More arguments for llama.cpp's program, as one string.")
peer_source = click.option("--peer-source", type=FOLDER, required=True, help="llama.cpp's source, for its headers.")
text = click.option("--text", type=FILE, help="Text to read, in place of a part of Python's language reference.")
text_tokens = click.option("-n", "--tokens", type=COUNT, default=1024, help="Most tokens of it to read.")
threads = click.option("-t", "--threads", type=COUNT, default=core_count(), help="Threads on each side.")
prompt = click.option("-p", "--prompt", type=COUNT, default=256, help="Tokens of prefill.")
tokens = click.option("-n", "--tokens", type=COUNT, default=64, help="Tokens of decode.")
rounds = click.option("-r", "--rounds", type=COUNT, default=5, help="Runs of each side. Quote no fewer than 5.")
json_path = click.option(
    "--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Write every measurement here too."
)
