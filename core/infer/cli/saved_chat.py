"""The files of `/save` and `/load`: a JSON object with a version, and OpenAI's messages with images as data URLs."""

from __future__ import annotations

import base64
import io
import json
import os
from pathlib import Path
from typing import Any

from infer.cli.conversation import Conversation, Exchange
from infer.errors import InferError, format_bytes
from infer.user_files import reading, replacing

_VERSION_KEY = "infer_chat"
_VERSION = 1
MAX_BYTES = 1 << 30


def save_chat(conversation: Conversation, name: str) -> None:
    """Only an earlier saved chat is written over."""
    if os.path.isfile(os.path.expanduser(name)):
        try:
            _read(name)
        except InferError:
            raise InferError(f"{name} is not a saved chat, so it is not written over. Name another file.") from None
    saved = {_VERSION_KEY: _VERSION, "messages": conversation.messages(conversation.history)}
    with replacing(name) as file:
        file.write(json.dumps(saved, indent=1, ensure_ascii=False, default=_data_url).encode() + b"\n")


def load_chat(name: str) -> tuple[str | None, list[Exchange]]:
    """The system message, if there is one, and the exchanges."""
    messages = _read(name)
    system: str | None = None
    match messages:
        case [{"role": "system", "content": str(content)}, *_]:
            system = content
            messages = messages[1:]
    pairs = (messages[start : start + 2] for start in range(0, len(messages), 2))
    return system, [_exchange(pair, f"exchange {number} of {name}") for number, pair in enumerate(pairs, 1)]


def _read(name: str) -> list[Any]:
    path = Path(os.path.expanduser(name))
    with reading(path):
        if not path.is_file() and path.exists():
            raise InferError(f"{name} is not a plain file. Name one that /save has written.")
        if path.stat().st_size > MAX_BYTES:
            raise InferError(f"{name} is larger than a saved chat may be, which is {format_bytes(MAX_BYTES)}.")
        data = path.read_bytes()
    try:
        saved = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InferError(f"{name} is not valid JSON ({error}). Name a file that /save has written.") from None
    version = saved.get(_VERSION_KEY) if isinstance(saved, dict) else None
    if type(version) is int and version > _VERSION:
        raise InferError(f"{name} was saved by a later release. Upgrade infer.")
    if version != _VERSION or not isinstance(saved.get("messages"), list):
        raise InferError(f"{name} is not a saved chat. Name a file that /save has written.")
    return list(saved["messages"])


def _exchange(pair: list[Any], name: str) -> Exchange:
    match pair:
        case [{"role": "user", "content": str(text)}, {"role": "assistant", "content": str(reply)}]:
            return Exchange(text, reply)
        case [
            {"role": "user", "content": [*parts, {"type": "text", "text": str(text)}]},
            {"role": "assistant", "content": str(reply)},
        ]:
            return Exchange(text, reply, tuple(_image(part, name) for part in parts))
    raise InferError(f"{name} is not a user's message and its reply. Mend the file.")


def _image(part: object, name: str) -> str:
    """A chat may come from someone else, so it cannot name a file."""
    match part:
        case {"type": "image", "image": str(url)} if url.startswith("data:"):
            return url
    raise InferError(f"{name} has a part that is not an image in a data URL. Mend the file.")


def _data_url(image: Any) -> str:
    encoded = io.BytesIO()
    image.save(encoded, "PNG")
    return "data:image/png;base64," + base64.b64encode(encoded.getvalue()).decode()
