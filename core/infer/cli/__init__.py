"""The `infer` command. Whatever runs a model is imported by the function that needs it, so that help comes at once."""

from __future__ import annotations

import signal
import sys
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default that of this process, and return its exit status."""
    # Before and after the command there is nothing to clean up, and Python would answer Ctrl-C with a traceback.
    if arguments is None and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    from infer.cli.signals import Signals

    signals = Signals()
    try:
        with signals.heeded():
            from infer.cli.dispatch import dispatch

            return dispatch(sys.argv[1:] if arguments is None else arguments, signals)
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) or signals.just_came:
            return signals.status
        raise
