"""All that a batch's result depends on: the model's content, the settings, and the request."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from infer.cache import cached_file, fingerprint
from infer.checkpoints.manifest import sha256_of
from infer.cli.model_files import ModelFiles
from infer.cli.openai_lines import as_own_line
from infer.cli.output import note
from infer.cli.records import Line, Record
from infer.cli.reply import Constraint, constraint_in
from infer.engine.generation import Completion
from infer.engine.options import Options, resolve
from infer.errors import InferError, format_bytes
from infer.model.vision.data_urls import is_inline
from infer.text.messages import take_images
from infer.user_files import reading

NEUTRAL_SETTINGS = frozenset(
    {"device", "memory_limit", "offload", "layer_split", "cpu_experts", "expert_cache", "limits"}
    | {"threads", "prefill_chunk", "sequences", "prefix_cache", "prefix_disk", "speculate"}
    | {"tuned", "matvec_rows", "repack", "expand_codebooks", "fuse", "missing_feature", "hide_features"}
)
"""These choose where and how fast the same arithmetic runs. Any other setting counts as one that changes answers."""
_VERSION_1_SETTINGS = ("context", "kv_dtype", "activations", "mmproj", "image_tokens", "lora")
WORTH_REMEMBERING = 16 << 20
_WORTH_ANNOUNCING = 1 << 30


@dataclass(frozen=True)
class Request:
    """A line of a batch, as its result is recognised."""

    line: Line
    digest: str
    max_tokens: int | None = None
    constraint: Constraint | None = None
    image_files: tuple[str, ...] = ()


class Provenance:
    """Works out the digests of one run. Neither a name nor a path goes into them."""

    def __init__(self, files: ModelFiles, flags: Mapping[str, object]) -> None:
        """`flags` are the generation options of the command line."""
        self._files = files
        self._flags = flags

    @cached_property
    def made_with(self) -> Record:
        """What all results of the run share. The tower counts only for requests with images."""
        settings = self._files.settings.model_dump(
            mode="json", exclude_defaults=True, exclude={*NEUTRAL_SETTINGS, "mmproj", "lora", "chat_template"}
        )
        defaults = self._files.choice.defaults
        prompting = [self._files.settings.chat_template, defaults.system, defaults.think, defaults.template]
        if any(each is not None for each in prompting):
            settings["prompting"] = fingerprint(json.dumps(prompting))
        return {"model": _content_digest(self._files.own), "arch": self._files.traced.architecture.name, **settings}

    def request(self, line: Line) -> Request:
        """The digest does not depend on the line's spacing, the order of its fields, or where an option was set."""
        try:
            fields = as_own_line(line.fields())
            given = {name: fields.pop(name) for name in Options.model_fields if name in fields}
            options = resolve({**self._flags, **given}, self._files.defaults).model_dump(exclude_defaults=True)
            messages, images = take_images(fields.get("messages"), lambda: "\0")
            fields["messages"] = _in_one_order(messages)
            paths = tuple(image for image in images if isinstance(image, str) and not is_inline(image))
            contents = [_image_digest(image) if image in paths else image for image in images]
            # Not all keys are sorted: the order within a schema or a tool reaches the model.
            text = json.dumps([sorted(fields.items()), sorted(options.items()), contents])
        except (InferError, RecursionError):  # The line fails when it is run, and a failure is never reused.
            return Request(line, fingerprint(ascii(line.text)))
        digest = fingerprint(text, self._tower if images else "")
        return Request(line, digest, options.get("max_tokens"), constraint_in(options), paths)

    def version_1_digest(self, line: Line) -> str:
        """The digest in the format's first version, which covers names and flags as they were typed, but `quantize`."""
        choice = self._files.choice
        settings = {name: value for name, value in choice.settings.items() if name in _VERSION_1_SETTINGS}
        common = json.dumps([choice.source(), choice.preset, settings, self._flags], sort_keys=True, default=str)
        return hashlib.sha256((common + line.text).encode(errors="surrogatepass")).hexdigest()[:16]

    def short_context(self, reply: Completion, max_tokens: object) -> int | None:
        """The context that cut a reply, if memory made it smaller than the one that the settings ask for."""
        usage = reply.usage
        if reply.finish_reason != "length" or usage.completion_tokens == max_tokens:
            return None
        tokens = usage.prompt_tokens + usage.completion_tokens
        return tokens if tokens < (self._files.settings.context or self._files.traced.config.context) else None

    def check_unchanged(self, *, has_images: bool) -> None:
        """Raise unless the model that has just been loaded is the one that was identified."""
        files = self._files.again()
        has_same_tower = not has_images or _content_digest(files.tower) == self._tower
        if Provenance(files, self._flags).made_with != self.made_with or not has_same_tower:
            raise InferError(f"{files.choice.source()} or its preset changed as the batch started. Run it again.")

    @cached_property
    def _tower(self) -> str:
        return _content_digest(self._files.tower)


def _content_digest(files: Mapping[str, Path]) -> str:
    digests = {path: _file_digest(path) for path in set(files.values())}
    return fingerprint(json.dumps({role: digests[path] for role, path in files.items()}, sort_keys=True))


def _in_one_order(value: object) -> object:
    """Messages, with the keys of each message and of each part of its content sorted."""
    if isinstance(value, list):
        return list(map(_in_one_order, value))
    if isinstance(value, dict):
        return {key: _in_one_order(value[key]) if key == "content" else value[key] for key in sorted(value)}
    return value


def _image_digest(source: str) -> str | None:
    path = os.path.expanduser(source)
    if os.path.isfile(path):
        return _file_digest(Path(path))
    # A pipe can be read only once, so its result matches no later request.
    return os.urandom(16).hex() if os.path.exists(path) else None


def _file_digest(path: Path) -> str:
    """The SHA-256 of a file. That of a large one is kept in the cache, so that it is read once until it changes."""
    with reading(path):
        size = path.stat().st_size
        if size < WORTH_REMEMBERING:
            return sha256_of(path)
        version = _version(path)

    def write(entry: Path) -> None:
        if size >= _WORTH_ANNOUNCING:
            note(f"reading {path} ({format_bytes(size)}) to identify it. Later runs skip this.")
        with reading(path):
            digest = sha256_of(path)
            if _version(path) != version:
                raise InferError(f"{path} changed while it was read. Run this again once it is complete.")
        entry.write_text(digest, "ascii")

    return cached_file("digests", version, write).read_text("ascii")


def _version(path: Path) -> str:
    """A key that changes with any write. A program can restore a file's mtime, but not its ctime."""
    status = path.stat()
    return fingerprint(f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")
