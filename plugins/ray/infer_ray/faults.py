"""Errors on their way from an actor to its caller."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray.exceptions import RayError, RayTaskError

from infer.backend import DeviceLost
from infer.errors import InferError
from infer_server.problems import Problem


class Lost(DeviceLost):
    """A replica or one of its stages has gone, through no fault of the request's."""


class Carried(Exception):
    """An error, in parts. Ray would change its class and message, and pickle would call its constructor."""

    @classmethod
    def of(cls, error: Exception) -> Carried:
        if isinstance(error, DeviceLost) or (isinstance(error, Problem) and error.status == 503):
            error = Lost(error.message if isinstance(error, Problem) else str(error))
        elif not isinstance(error, InferError | Problem | MemoryError):  # A bug: all that matters is where.
            summary, where = f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error))
            (error := RuntimeError(summary)).add_note(where)
        return cls(type(error), error.args, vars(error))

    def unpacked(self) -> Exception:
        kind, arguments, attributes = self.args
        error: Any = kind.__new__(kind)
        error.args = arguments
        vars(error).update(attributes)
        return error  # type: ignore[no-any-return]


@contextmanager
def sending() -> Iterator[None]:
    """Around the work of an actor's method."""
    try:
        yield
    except Exception as error:
        raise Carried.of(error) from None


@contextmanager
def receiving() -> Iterator[None]:
    """Around the wait for its result, which fails too if one of its arguments did."""
    try:
        yield
    except RayError as error:
        cause: BaseException = error
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        if isinstance(cause, Carried):
            raise cause.unpacked() from None
        if isinstance(cause, RayError):
            raise Lost(f"its process or its node has gone ({type(cause).__name__})") from error
        raise
