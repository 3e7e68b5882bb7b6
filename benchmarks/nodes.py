"""A Ray cluster on loopback, with each node in a process of its own."""

from __future__ import annotations

import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from infer.errors import InferError
from infer_ray.environment import ON_OWN_NODES, prepare


class Nodes:
    """The nodes of a local cluster, which end when `stack` is closed."""

    def __init__(self, stack: ExitStack) -> None:
        self.address = ""
        self._stack = stack

    def add(self, cpus: int = 1, gpus: int = 0, core: int | None = None) -> subprocess.Popen[str]:
        """Start a node, pinned to `core`. The first one is the head. Killing the process kills the node."""
        words = [sys.executable, "-m", __name__, str(cpus), str(gpus), "" if core is None else str(core), self.address]
        pipe = subprocess.PIPE
        root = Path(__file__).parents[1]
        node = self._stack.enter_context(subprocess.Popen(words, stdin=pipe, stdout=pipe, text=True, cwd=root))
        address = node.stdout.readline().strip() if node.stdout else ""
        if not address:
            raise InferError("a Ray node did not start. Its own message is above.")
        self.address = address
        return node


@contextmanager
def cluster() -> Iterator[Nodes]:
    """A cluster that has no node yet. Commands that are started inside get its token."""
    with (
        TemporaryDirectory(prefix="", dir="/tmp") as folder,  # Short, for sockets. A killed node leaves its files.
        patch.dict(os.environ, ON_OWN_NODES, RAY_AUTH_TOKEN=secrets.token_hex(32), RAY_TMPDIR=folder),
        ExitStack() as stack,
    ):
        yield Nodes(stack)


def _hold(cpus: str, gpus: str, core: str, head: str) -> None:
    """Run a node until stdin is closed."""
    if core:
        os.sched_setaffinity(0, {int(core)})
    prepare(is_own=True)
    from infer_ray.node import local_node

    with local_node(int(cpus), int(gpus), head or None) as address:
        print(address, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    _hold(*sys.argv[1:])
