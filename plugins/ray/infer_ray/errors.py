"""Carries errors from an actor to its caller."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray.exceptions import RayError, RayTaskError

from infer import InferError
from infer.backend import DeviceLost
from infer_server.cluster_api import ApiError


class ReplicaLost(DeviceLost):
    """A replica or one of its stages has gone, through no fault of the request's."""


class PackedError(Exception):
    """An error's class, arguments and attributes, in a form that survives the trip between processes.

    Sent as it is, Ray would change its class and message, and pickle would call its constructor.
    """

    @classmethod
    def of(cls, error: Exception) -> PackedError:
        if isinstance(error, DeviceLost):
            error = ReplicaLost(str(error))
        elif isinstance(error, ApiError) and error.status == 503:
            error = ReplicaLost(error.message)
        elif not isinstance(error, InferError | ApiError | MemoryError):  # It is a bug, so its traceback matters.
            trace = "".join(traceback.format_exception(error))
            error = RuntimeError(f"{type(error).__name__}: {error}")
            error.add_note(trace)
        return cls(type(error), error.args, vars(error))

    def unpack(self) -> Exception:
        kind, arguments, attributes = self.args
        error: Any = kind.__new__(kind)
        error.args = arguments
        vars(error).update(attributes)
        return error  # type: ignore[no-any-return]


@contextmanager
def packing_errors() -> Iterator[None]:
    """Put this around the work of an actor's method."""
    try:
        yield
    except Exception as error:
        raise PackedError.of(error) from None


@contextmanager
def unpacking_errors() -> Iterator[None]:
    """Put this around the wait for an actor's result. That also fails if a call that gave an argument did."""
    try:
        yield
    except RayError as error:
        cause: BaseException = error
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        if isinstance(cause, PackedError):
            raise cause.unpack() from None
        if isinstance(cause, RayError):
            raise ReplicaLost(f"its process or its node has gone ({type(cause).__name__})") from error
        raise
