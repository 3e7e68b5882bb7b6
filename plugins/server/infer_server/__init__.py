"""`infer serve`: models behind OpenAI's and Anthropic's HTTP APIs.

guard ─▶ routes ─▶ exchange ─▶ service (the contract) ◀─ residents ◀─ local (models in this process)
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from infer.hookspecs import hookimpl

if TYPE_CHECKING:
    import click


@hookimpl
def infer_commands() -> list[click.Command]:
    from infer_server.command import serve

    return [serve]
