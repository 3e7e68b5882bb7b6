from __future__ import annotations

from typing import TYPE_CHECKING

import click

from infer.cli.flags import json_flag
from infer.cli.help import Command
from infer.cli.output import show, show_json
from infer.errors import InferError

if TYPE_CHECKING:
    from infer.plugins import Plugins

_FAULTS = {"changed": "does not match its hash", "missing": "is missing", "unlisted": "has no hash"}


@click.command(cls=Command)
@click.argument("source", metavar="MODEL")
@click.option("--hub", "repo", metavar="ORG/REPO", help="Check local files against this repository's newest hashes.")
@json_flag
@click.pass_obj
def verify(plugins: Plugins, /, *, source: str, repo: str | None, as_json: bool) -> None:
    """Check a model's files against their hashes.

    A file or a folder is checked against a SHA-256 manifest beside it. For a hub id, the downloaded copy is checked
    against the hub.
    """
    from infer.checkpoints.verification import expected_of
    from infer.library.load_spec import source_of

    origin, files = expected_of(source_of(plugins, source), repo)
    statuses = {}
    for file in files:
        statuses[file.path] = file.status()
        if not as_json:
            show(f"{file.path}: {statuses[file.path]}")
    faults = {path: status for path, status in statuses.items() if status != "ok"}
    if as_json:
        results = [{"path": str(path), "status": status} for path, status in statuses.items()]
        show_json({"ok": not faults, "against": origin, "files": results})
    if faults:
        path, status = next(iter(faults.items()))
        more = f", and {len(faults) - 1} more of the {len(statuses)} files fail" if len(faults) > 1 else ""
        advice = "Add its hash there." if status == "unlisted" else "Download, copy or write it again."
        if status == "changed" and path.is_symlink():  # The hub's client would link to the same bytes again.
            advice = f"Delete {path.resolve()}, to which it links, and download it again."
        raise InferError(f"by {origin}, {path} {_FAULTS[status]}{more}. {advice}")
