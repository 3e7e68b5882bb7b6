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

from infer.cli.choice import ModelChoice
from infer.errors import InferError
from infer.host import core_count
from infer_ray.address import WAYS_OUT
from infer_ray.deployment import RayDeployment
from infer_ray.devices import gpu_count
from infer_ray.node import local_node
from infer_ray.site import Site

log = logging.getLogger("infer")


@contextmanager
def connected(deployment: RayDeployment, choice: ModelChoice) -> Iterator[Site]:
    """Leaving ends all the actors and placement groups that were made inside, and so does SIGTERM."""
    backends, address = {backend or choice.backend for backend in deployment.replica_backends}, deployment.address
    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _leave))
        if address == "local":
            gpus = max(gpu_count(choice.plugins, backend) for backend in backends)
            address = stack.enter_context(local_node(core_count(), gpus))
        stack.callback(ray.shutdown)
        _join(address)
        signal.signal(signal.SIGTERM, _leave)  # Ray has put in its own.
        yield Site(deployment)


def _join(address: str) -> None:
    worker.print_to_stdstream = _log_notice  # Ray's goes to stdout, which is for results.
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except AuthenticationError as error:  # Ray says what to do.
        raise InferError(
            f"the Ray cluster at {address} refuses this command: {' '.join(str(error).split())}"
        ) from error
    except (OSError, RuntimeError, ValueError) as error:
        reason = " ".join(str(error.__cause__ or error).partition("Last connection error")[0].split()).rstrip(".")
        raise InferError(f"cannot join the Ray cluster at {address}: {reason}. {WAYS_OUT}") from error


def _log_notice(data: Mapping[str, Any], ignore_prefix: bool) -> None:
    log.info("Ray says: %s", " ".join(data["lines"]))


def _leave(number: int, _: object) -> NoReturn:
    sys.exit(128 + number)
