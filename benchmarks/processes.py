"""Runs other programs, for their output or for what they cost."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass

from infer.errors import InferError

INFER = shutil.which("infer", path=sysconfig.get_path("scripts")) or "infer"
"""The command that was installed with this Python."""


@dataclass(frozen=True)
class Finished:
    """What a process printed, when it first printed, and its peak of resident memory."""

    output: str
    first_output_s: float
    peak_bytes: int


def run(*command: object, env: Mapping[str, str] | None = None) -> Finished:
    """`env` adds to the environment."""
    words = list(map(str, command))
    environment = {**os.environ, **(env or {})}
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        with subprocess.Popen(
            words, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
        ) as process:
            assert process.stdout
            output = process.stdout.read(1)
            first_output_s = time.perf_counter() - start
            output += process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            last_words = log.read()[-2000:].decode(errors="replace").rstrip()
            raise InferError(f"{shlex.join(words)} failed with status {process.returncode}:\n{last_words}")
    unit = 1 if sys.platform == "darwin" else 1024
    return Finished(output.decode(errors="replace"), first_output_s, usage.ru_maxrss * unit)
