"""The process that makes one job's checks on one backend: `python -m benchmarks.devices.worker JOB EVENTS`."""

from __future__ import annotations

import faulthandler
import json
import logging
import os
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.devices.plan import Outcome
from infer.buffers import OutOfMemory
from infer.errors import InferError


def serve(open_session: Callable[[Mapping[str, Any]], object]) -> None:
    """Each check calls the method of the session that has its kind as its name."""
    job_path, events_path = map(Path, sys.argv[1:])
    job = json.loads(job_path.read_text(encoding="utf-8"))
    faulthandler.enable()
    # This ends a hang even if the parent is gone.
    faulthandler.dump_traceback_later(max(job["until"] - time.time(), 0.01), exit=True)

    def send(**event: object) -> None:
        with events_path.open("a", encoding="utf-8") as events:
            events.write(json.dumps(event) + "\n")

    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: send(warning=record.getMessage())  # type: ignore[method-assign]
    logging.getLogger("infer").addHandler(handler)

    session = open_session(job)
    for number, check in enumerate(job["checks"]):
        send(begin=number)
        try:
            outcome = Outcome("done", getattr(session, check["kind"])(*check["arguments"]))
        except Exception as error:
            outcome = _outcome_of(error)
        send(**asdict(outcome))
        if outcome.status == "failed":
            break  # The device may be lost, so the next check gets a new process.
    os._exit(0)  # Closing a driver takes time, and can hang.


def _outcome_of(error: Exception) -> Outcome:
    detail = str(error) if isinstance(error, InferError) else f"{type(error).__name__}: {error}"
    return Outcome("too large" if isinstance(error, OutOfMemory) else "failed", detail=detail)


def _open_session(job: Mapping[str, Any]) -> object:
    from benchmarks.devices.session import Session  # After the deadline is set, since this takes a second or more.

    return Session(job["backend"], job["sizes"], Path(job["models"]))


if __name__ == "__main__":
    serve(_open_session)
