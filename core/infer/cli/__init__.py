"""The `infer` command. Each command imports the engine only when it runs, so that `--help` is quick."""

from __future__ import annotations

import gc
import signal
import sys
from collections.abc import Sequence

_OBJECTS_OF_A_START = 500_000


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default that of this process, and return its exit status."""
    if arguments is not None:
        return _run(arguments)

    # Before and after the command there is nothing to clean up, and Python would answer Ctrl-C with a traceback.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    _put_off_first_collection()
    status = _run(sys.argv[1:])
    gc.freeze()  # The collections at exit would take a tenth of a second to free what the system is about to.
    return status


def _run(arguments: Sequence[str]) -> int:
    from infer.cli.signals import Terminated, unwinding_on_signals

    try:
        with unwinding_on_signals():
            from infer.cli.dispatch import dispatch

            return dispatch(arguments)
    except KeyboardInterrupt as error:
        return 128 + (error.number if isinstance(error, Terminated) else signal.SIGINT.value)


def _put_off_first_collection() -> None:
    """Starting makes many objects and little garbage, and collecting as usual would take a tenth of its time."""
    usual = gc.get_threshold()

    def restore(*_: object) -> None:
        gc.set_threshold(*usual)
        gc.callbacks.remove(restore)

    gc.set_threshold(_OBJECTS_OF_A_START)
    gc.callbacks.append(restore)
