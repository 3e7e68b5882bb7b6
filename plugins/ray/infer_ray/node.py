"""A Ray node that talks to nothing beyond this machine. `environment.prepare` must come before this is imported."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ray._common.utils import get_default_system_temp_dir
from ray._private import ray_constants
from ray._private.accelerators import get_all_accelerator_resource_names
from ray._private.node import Node
from ray._private.parameter import RayParams

from infer.errors import InferError

LOOPBACK = "127.0.0.1"
_OBJECT_STORE_BYTES = 2**30
"""For prompts, images and activations on their way. Only what is used is resident."""


class _OfflineNode(Node):  # type: ignore[misc]
    """A node without Ray's dashboard process."""

    def start_api_server(self, **_: object) -> None:
        """Even with the dashboard and usage statistics off, it would call clouds' metadata services, and Ray's own."""


@contextmanager
def local_node(cpus: int, gpus: int = 0, head: str | None = None) -> Iterator[str]:
    """Start a node, and give its cluster's address. With no `head` it is the head. It ends with the calling thread."""
    if ray_constants.ENABLE_RAY_CLUSTER:
        raise InferError("Ray was imported with its defaults, so it would not stay on loopback. Use a new process.")
    parent = get_default_system_temp_dir()  # Python's may be too long a path for a socket.
    with (
        tempfile.TemporaryDirectory(prefix="ray-", dir=parent, ignore_cleanup_errors=True) as folder,
        _killing_children(),
    ):
        parameters = RayParams(
            node_ip_address=LOOPBACK,
            gcs_address=head,
            num_cpus=cpus,
            num_gpus=gpus,
            # What is counted here is not detected. On finding a TPU, Ray would ask Google's metadata service about it.
            resources=dict.fromkeys(get_all_accelerator_resource_names() - {"GPU"}, 0),
            object_store_memory=_OBJECT_STORE_BYTES,
            temp_dir=folder,
            include_dashboard=False,
            include_log_monitor=False,
            no_monitor=True,
        )
        try:
            node = _OfflineNode(parameters, head=head is None, shutdown_at_exit=False, spawn_reaper=True)
        except Exception as error:
            reason = str(error).partition("\n")[0].rstrip(". ")
            raise InferError(f"Ray did not start: {reason}. Add --debug to see more.") from error
        yield node.gcs_address


@contextmanager
def _killing_children() -> Iterator[None]:
    """Kills the processes that were started inside. If Ray did, agents that were still starting would stay a minute."""
    import psutil  # It comes with Ray, which has put it on the path.

    before = set(psutil.Process().children())
    try:
        yield
    finally:
        started = [child for child in psutil.Process().children() if child not in before]
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.suspend()  # So that it starts no more.
                started += process.children()
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()
