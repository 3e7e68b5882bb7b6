"""The `infer` command. Whatever runs a model is imported by the function that needs it, so that help comes at once."""

from __future__ import annotations

import sys
from collections.abc import Sequence

_INTERRUPTED = 130  # As a shell reports SIGINT.


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    try:
        from infer.cli.dispatch import dispatch

        return dispatch(sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return _INTERRUPTED
