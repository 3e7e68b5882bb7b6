"""The `options` of a request. Each one is honoured, cannot change the answer, or is refused by name."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Self

from pydantic import AfterValidator, Field

from infer_ollama.repeat_window import REPEAT_WINDOW
from infer_server.api import ApiError, GenerationBody, Ignored, Json, Stops

NO_LIMIT = 1 << 24
"""More tokens than any context has. Unlike a limit that is left out, it overrides the model's default."""
_FOR_LOADING = {
    *("num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "num_gqa", "numa", "low_vram", "f16_kv"),
    *("use_mmap", "use_mlock", "vocab_only", "logits_all", "embedding_only", "draft_num_predict"),
}
"""Ollama would load the model again for these. Here the owner has chosen, and one client cannot slow the others."""
_WINDOW = "repeat_window"
"""The field for `repeat_last_n`, which the server refuses under that name."""


class Options(GenerationBody):
    """Ollama's options. The base class knows those that other engines share, and refuses samplers such as Mirostat."""

    temperature: Annotated[float, AfterValidator(lambda value: max(value, 0.0))] | None = None
    top_k: Annotated[int, AfterValidator(lambda value: max(value, 0))] | None = None
    stop: Stops | None = None
    num_predict: int | None = None
    max_tokens: int | None = None
    repeat_window: int = Field(default=-1, ge=-1)
    # These matter only to Mirostat, or to a context that shifts.
    mirostat_eta: Ignored = None
    mirostat_tau: Ignored = None
    num_keep: Ignored = None

    @classmethod
    def parse(cls, given: object) -> Self:
        if not isinstance(given, dict):
            raise ApiError(400, f"options cannot be {given!r:.80}: it should be an object.")
        renamed = {_WINDOW if name == "repeat_last_n" else name: value for name, value in given.items()}
        try:
            return super().parse(renamed)
        except ApiError as error:
            raise ApiError(error.status, f"in options, {error.message.replace(_WINDOW, 'repeat_last_n')}") from None

    def ignored_parts(self) -> Iterator[str]:
        for name in self.model_extra or ():
            is_for_loading = name in _FOR_LOADING
            yield f"the option {name} for loading a model" if is_for_loading else f"the unknown option {name!r:.80}"

    def for_model(self, **extra: object) -> Json:
        """The options for `Model.stream`."""
        options = self.options(stop=self.stop, **extra)
        limit = self.num_predict or self.max_tokens  # To Ollama, 0 is a limit that was not set.
        if limit:
            options["max_tokens"] = limit if limit > 0 else NO_LIMIT
        if self.seed == -1:
            del options["seed"]
        if self.repeat_window == 0:
            options |= {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
        elif self.repeat_window > 0 and self.repetition_penalty not in (None, 1):
            window = {REPEAT_WINDOW.name: {"penalty": self.repetition_penalty, "tokens": self.repeat_window}}
            options |= {"repetition_penalty": 1.0, "processor_options": (self.processor_options or {}) | window}
        return options
