"""Why a request fails, in the shape that its API gives errors."""

from __future__ import annotations

import logging
import os
import re
from typing import Any

from infer.backend import DeviceLost
from infer.buffers import OutOfMemory
from infer.errors import InferError
from infer.serving import ImageError, ImageTooLarge, PromptTooLong

log = logging.getLogger("infer")

Json = dict[str, Any]

_FOLDERS = re.compile(r"""(?<![^\s'"`(=])(?:[A-Za-z]:|~|\\)?[/\\](?:[^\s'"`/\\]+[/\\]+)+""")
"""An absolute path up to its last separator."""
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {404: "not_found_error", 413: "request_too_large"}


class ApiError(Exception):
    """A failed request: its HTTP status, a message, and OpenAI's `code` and `param` (the field at fault)."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(status, message, code, param)
        self.status = status
        self.message = message
        self.code = code
        self.param = param

    @classmethod
    def of(cls, error: Exception, param: str | None = None) -> ApiError:
        """Give any exception its status. `param` is the field at fault, if the error is the client's."""
        match error:
            case ApiError():
                return error
            case DeviceLost() | OutOfMemory():
                return cls(503, str(error))
            case PromptTooLong():
                return ContextOverflow(error, param)
            case ImageError():  # On these words, Claude Code takes the image out of its history.
                status = 413 if isinstance(error, ImageTooLarge) else 400
                return cls(status, f"Could not process image: {error}", "invalid_image", param)
            case InferError():
                return cls(400, str(error), None, param)
        log.error("a request failed with an unexpected %s: %s", type(error).__name__, error, exc_info=error)
        return cls(500, f"the server failed with an unexpected {type(error).__name__}. Its log says more.")

    @property
    def headers(self) -> dict[str, str]:
        return {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status, {})

    def openai_body(self) -> Json:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> Json:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        # On this code, the client's tool runner goes on without a thread, and sends the whole conversation.
        more = {"details": {"error_code": "thread_unsupported_request"}} if self.param == "thread" else {}
        return {"type": "error", "error": {"type": kind, "message": self.message, **more}}


class ContextOverflow(ApiError):
    """A prompt that is too long, in each API's own words. By those, agents know to shorten their history."""

    def __init__(self, error: PromptTooLong, param: str | None) -> None:
        message = (
            f"This model's maximum context length is {error.context} tokens. However, your messages resulted in "
            f"{error.tokens} tokens. The input exceeds the context window: {error}"
        )
        super().__init__(400, message, "context_length_exceeded", param)
        self._anthropic_message = f"prompt is too long: {error.tokens} tokens > {error.context} maximum; {error}"

    def anthropic_body(self) -> Json:
        return ApiError(self.status, self._anthropic_message).anthropic_body()


def without_paths(message: str, source: str | None = None, name: str = "") -> str:
    """A message for a client, with a model's `name` for its `source`, and no folder in front of any other file."""
    if source and os.path.isabs(source):
        message = message.replace(source, name)
    for folder in (os.path.dirname(source or ""), os.path.expanduser("~")):  # These may have spaces in them.
        if os.path.isabs(folder) and os.path.dirname(folder) != folder:
            message = message.replace(folder, f"{os.sep}folder")
    return _FOLDERS.sub("", message)


def no_such_model(name: str, known: list[str]) -> ApiError:
    advice = f"Choose from: {', '.join(known)}." if known else "It has none yet: download or load one first."
    return ApiError(404, f"this server has no model named {name!r:.200}. {advice}", "model_not_found", "model")
