"""Oclgrind, a simulator of OpenCL that reports races, divergent barriers and stray accesses."""

import os
import shutil
import subprocess
import sys

from devices import missing

OPTIONS = ["--data-races", "--uniform-writes", "--check-api", "--num-threads", "1", "--max-errors", "5"]


def under_oclgrind(script, folder):
    """Run a script, and give what Oclgrind reports about it."""
    oclgrind = shutil.which("oclgrind") or missing("oclgrind is not installed")
    log = folder / "log"
    command = [oclgrind, *OPTIONS, "--local-mem-size", str(96 << 10), "--log", log, sys.executable, "-c", script]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return log.read_text()
