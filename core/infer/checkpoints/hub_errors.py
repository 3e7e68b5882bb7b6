"""Turns the errors of the hub's client into messages that say what to do."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from infer.errors import InferError

if TYPE_CHECKING:
    from huggingface_hub.errors import HfHubHTTPError

_NO_SUCH_MODEL = "it is neither on the hub nor a local path. Check the name; if it is private, run `hf auth login`."
_NO_ROOM = re.compile(r"No space left on device|Dis[ck] quota exceeded|not enough space on the disk")
"""Xet, which carries large files, gives the system's error only as text."""


@contextmanager
def explained(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client passes on its HTTP library's errors, and that library varies by version.
        raise InferError(f"cannot download {subject}: {_explain(error)}") from error


def _explain(error: BaseException) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.HfHubHTTPError) and error.response is not None:
        return _explain_refusal(error)
    if isinstance(error, errors.HFValidationError):
        return _NO_SUCH_MODEL
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set, or TRANSFORMERS_OFFLINE, and the cache has no complete copy. Unset it."
    no_room = _NO_ROOM.search(str(error))
    if no_room:
        return f"the hub's cache cannot be written ({no_room[0]}). Make room, or set HF_HUB_CACHE."
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return f"the hub's cache cannot be written ({error.strerror}). Check it, or set HF_HUB_CACHE."
    detail = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"no usable answer from the hub ({detail}). Check the connection and try again, or give a local model."


def _explain_refusal(error: HfHubHTTPError) -> str:
    """The hub's own headers give the cause, since older clients lack an error class for some of them."""
    status = error.response.status_code
    code = error.response.headers.get("X-Error-Code")
    message = error.response.headers.get("X-Error-Message", "")
    if message == "Invalid credentials in Authorization header":
        return "the hub does not accept your token. Run `hf auth login` again, or correct HF_TOKEN."
    if message == "Access to this resource is disabled.":
        return "the hub has disabled that repository. Choose another."
    if code == "EgressLimitReached" or status == 429:
        return "you have reached a limit of the hub's on downloads. Try again later, or run `hf auth login`."
    if code == "RevisionNotFound":
        return "the repository has no such branch, tag or commit. Check the revision on its page."
    if code == "EntryNotFound":
        return "the repository does not have it, or no longer. Choose another model, or a newer copy."
    if code == "GatedRepo" or status == 403:
        return "the hub denies access. If the model is gated, accept its terms on its page, then run `hf auth login`."
    if status in (401, 404):  # To anyone not logged in, the hub answers 401 for a repository that does not exist.
        return _NO_SUCH_MODEL
    return f"the hub answered with HTTP status {status}. Try again later."
