"""A command's connection to a cluster."""

from __future__ import annotations

import logging
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import ray
from ray._private import worker
from ray.exceptions import AuthenticationError

from infer.errors import InferError
from infer.host import core_count
from infer.serving import ModelChoice
from infer_ray.address import NO_CLUSTER_ADVICE
from infer_ray.deployment import RayDeployment
from infer_ray.devices import gpu_count
from infer_ray.node import local_node
from infer_ray.resources import ClusterResources

log = logging.getLogger("infer")


@contextmanager
def connected(deployment: RayDeployment, choice: ModelChoice) -> Iterator[ClusterResources]:
    """Join the cluster, or start a local one. Leaving ends every actor that was made inside, and so does SIGTERM."""
    address = deployment.address
    with ExitStack() as stack:
        previous_handler = signal.signal(signal.SIGTERM, _exit_on_signal)
        stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        if address == "local":
            gpus = max(gpu_count(choice.plugins, backend) for backend in set(deployment.backends(choice)))
            address = stack.enter_context(local_node(core_count(), gpus))
        stack.callback(ray.shutdown)
        _join(address)
        signal.signal(signal.SIGTERM, _exit_on_signal)  # Ray has installed a handler of its own.
        yield ClusterResources(deployment)


def _join(address: str) -> None:
    worker.print_to_stdstream = _log_notice  # Ray's own prints to stdout, which is for results.
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except AuthenticationError as error:  # Ray says what to do.
        raise InferError(
            f"the Ray cluster at {address} refuses this command: {' '.join(str(error).split())}"
        ) from error
    except (OSError, RuntimeError, ValueError) as error:
        reason = " ".join(str(error.__cause__ or error).partition("Last connection error")[0].split()).rstrip(".")
        raise InferError(f"cannot join the Ray cluster at {address}: {reason}. {NO_CLUSTER_ADVICE}") from error


def _log_notice(data: Mapping[str, Any], ignore_prefix: bool) -> None:
    log.info("Ray says: %s", " ".join(data["lines"]))


def _exit_on_signal(number: int, _: object) -> NoReturn:
    sys.exit(128 + number)
