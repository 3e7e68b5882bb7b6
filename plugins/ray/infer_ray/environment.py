"""Ray's settings. It reads them when it is imported, and its processes inherit them."""

from __future__ import annotations

import os
import secrets
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from infer.errors import InferError

ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On Linux too. If not, Ray finds this machine's address by connecting a socket to a public one, and listens there.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run` it would copy the working folder to every node.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # It takes SIGTERM for a crash.
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",  # Nobody reads the result of a call whose client has left.
}
UNLESS_SET = {
    # By default, a cluster that does not answer is tried for many minutes.
    "RAY_NUM_REDIS_GET_RETRIES": "1",
    "RAY_nums_py_gcs_reconnect_retry": "1",
    "RAY_py_gcs_connect_timeout_s": "15",
    "RAY_GCS_SERVER_REQUEST_TIMEOUT_SECONDS": "15",
}
ON_OWN_NODES = {
    "RAY_AUTH_MODE": "token",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_open_telemetry": "0",
    "RAY_task_events_report_interval_ms": "0",
}


def prepare(*, is_own: bool) -> None:
    """Put Ray's settings in the environment. A cluster of our own gets a token, which keeps other users out."""
    os.environ.update(UNLESS_SET | os.environ | ALWAYS)
    if is_own:
        _check_resources(os.environ.get("RAY_OVERRIDE_RESOURCES") or "{}")
        os.environ.update(ON_OWN_NODES)
        os.environ["RAY_AUTH_TOKEN"] = os.environ.get("RAY_AUTH_TOKEN", "").strip() or secrets.token_hex(32)


def _check_resources(text: str) -> None:
    """Refuse a malformed `RAY_OVERRIDE_RESOURCES`, for which Ray would print a traceback."""
    try:
        TypeAdapter(dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]]).validate_json(text, strict=True)
    except ValidationError:
        example = '{"CPU": 8}'
        raise InferError(
            f"RAY_OVERRIDE_RESOURCES cannot be {text!r:.80}. Set it to JSON such as {example}, or unset it."
        ) from None
