"""Runs a model's vision tower."""

from __future__ import annotations

import functools
import hashlib
import logging
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from infer.architecture import PreparedImage, TiledImage, Vision
from infer.buffers import OutOfMemory
from infer.engine.engine import BatchEntry, Engine
from infer.engine.media import Media
from infer.errors import InferError, PromptTooLong, UsageError
from infer.forking import ForkSafeLock
from infer.graph.ir import ExternalInput, inputs_of
from infer.model.vision.images import name_of, open_image, read_file
from infer.model.vision.placeholders import place
from infer.model.weight_check import check_weights
from infer.ops import Floats
from infer.tracing import TracedModel, has_bidirectional_images

log = logging.getLogger("infer")

_LEAST_PATCHES = 256
_TOKEN_PIXELS = 32 * 32
_LEAST_KEPT_PIXELS = 1 << 22
"""Some families' tokens cover more pixels, so a huge image is never shrunk below this before it is prepared."""


class VisionEncoder:
    """Turns images into rows for the prompt. The tower shares the model's device, and loads at the first image."""

    def __init__(
        self,
        vision: Vision,
        host: Engine,
        find: Callable[[], TracedModel],
        start: Callable[[TracedModel, int], Engine],
        most_tokens: int,
    ) -> None:
        """`find` opens the tower, and `start` loads it for images of up to so many patches."""
        self.vision = vision
        self._host = host
        self._find = functools.cache(find)
        self._start = start
        self._most_tokens = most_tokens
        self._engine: Engine | None = None
        self._pictures = weakref.WeakValueDictionary[bytes, TiledImage]()
        self._decoding = ForkSafeLock()
        """One file is decoded at a time, so that requests do not add up their memory."""
        host.reclaimers.append(weakref.WeakMethod(self._unload))

    def prepare(self, images: Sequence[Any]) -> list[TiledImage]:
        if isinstance(images, str | bytes | os.PathLike) or not isinstance(images, Sequence):
            raise UsageError("images must be a list, even of one.")
        pictures = []
        tokens = 0
        for number, source in enumerate(images, 1):
            name = name_of(source, number, len(images))
            pictures.append(self._picture(source, name))
            tokens += sum(len(tile.tokens) for tile in pictures[-1].tiles)
            if tokens > self._host.context and number < len(images):
                raise PromptTooLong(
                    f"the images up to {name} have {tokens} tokens, and the context holds {self._host.context}. "
                    "Give fewer, lower image_tokens, or load the model with a larger context.",
                    tokens,
                    self._host.context,
                )
        return pictures

    def _picture(self, source: object, name: str) -> TiledImage:
        """Requests that run together with the same file, as the choices of one prompt do, share its picture."""
        if not isinstance(source, str | bytes | os.PathLike):
            return self._decoded(source, name)
        data = read_file(source, name)
        key = hashlib.sha256(data).digest()
        with self._decoding:
            picture = self._pictures.get(key) or self._decoded(data, name)
            self._pictures[key] = picture
        return picture

    def _decoded(self, source: object, name: str) -> TiledImage:
        image = open_image(source, name, max(self._most_tokens * _TOKEN_PIXELS, _LEAST_KEPT_PIXELS))
        prepared = self.vision.prepare(image, self._find().config, self._most_tokens)
        return prepared if isinstance(prepared, TiledImage) else TiledImage(self.vision.markup, [prepared])

    def media(self, ids: Sequence[int], placeholder: int, pictures: Sequence[TiledImage]) -> Media:
        """Each tile of each picture has a run of placeholders in the ids."""
        tiles = [tile for picture in pictures for tile in picture.tiles]
        runs, coordinates = place(ids, placeholder, tiles)
        is_bidirectional = has_bidirectional_images(self._host.program.graph)
        longest = max(map(len, runs))
        if is_bidirectional and longest > self._host.chunk:
            raise InferError(
                f"an image has {longest} tokens, which must run in one step, and a step holds {self._host.chunk}. "
                f"Load the model with a prefill_chunk of {longest}, and enough memory for it."
            )
        rows = (
            functools.cache(functools.partial(self._external_inputs, picture, number))
            for picture in pictures
            for number in range(len(picture.tiles))
        )
        digests = [tile.digest() for tile in tiles]
        return Media(coordinates, list(zip(runs, rows, strict=True)), digests, is_bidirectional)

    def warm_up(self) -> None:
        """Load the tower and run it. If it, or the library for images, is missing, a request with an image says so."""
        if self.vision.is_optional:
            return
        try:
            from PIL import Image

            self._find()
        except (ImportError, InferError):
            return
        try:
            (picture,) = self.prepare([Image.new("RGB", (32, 32))])
            self._encode(picture.tiles[0])
        except InferError as error:
            self._host.check_health()
            log.warning("the vision tower does not run, so requests with images may fail: %s", error)

    def _external_inputs(self, picture: TiledImage, tile: int) -> dict[str, Floats]:
        widths = {each.name: each.width for each in inputs_of(self._host.program.graph.nodes, ExternalInput)}
        ends = np.cumsum(list(widths.values()))
        return dict(zip(widths, np.split(self._encode(picture.tiles[tile]), ends, axis=1), strict=False))

    def _encode(self, picture: PreparedImage) -> Floats:
        """A row for each of the picture's tokens."""
        count = len(picture.patches)
        tokens = len(picture.tokens)
        with self._host.locked():
            engine = self._engine_for(count)
            media = Media(picture.patches, [(range(count), lambda: picture.external)])
            with engine.sequence() as table:
                entry = BatchEntry(table, [0] * count, tokens, media=media, stride=count // tokens)
                with engine.step([entry]) as rows:
                    return np.array(rows)

    def _unload(self) -> bool:
        engine = self._engine
        self._engine = None
        if engine:
            engine.close()
        return engine is not None

    def _engine_for(self, patches: int) -> Engine:
        """Its buffers hold a whole image, so it is loaded again for one that is larger than they are."""
        if self._engine is None or self._engine.chunk < patches:
            self._unload()
            tower = self._find()
            check_weights(tower.graph, tower.checkpoint.path)
            try:
                self._engine = self._start(tower, max(1 << (patches - 1).bit_length(), _LEAST_PATCHES))
            except OutOfMemory:
                self._engine = self._start(tower, patches)
        if self._engine.chunk < patches:
            raise InferError(
                f"an image has {patches} patches, and {self._engine.local.device.info.name} holds "
                f"{self._engine.chunk} in one step. Lower image_tokens, or use --backend cpu."
            )
        return self._engine
