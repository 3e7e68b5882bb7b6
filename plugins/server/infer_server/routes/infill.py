"""llama.cpp's routes that editors complete code with: `/infill`, and `/completion` for those that lay out a prompt."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from fastapi import Response
from pydantic import AfterValidator, BeforeValidator, Field

from infer.serving import Delta, Infill
from infer_server.bodies import GenerationBody, Ignored, Items, JsonObject, Stops, Text
from infer_server.errors import ApiError, Json
from infer_server.protocols import GenerationGroup, Reply, Runner
from infer_server.request import ApiRequest, CurrentRequest, sse_event
from infer_server.routing import Router

_SAMPLERS = {
    "k": "top_k",
    "p": "top_p",
    "m": "min_p",
    "t": "temperature",
    "e": "penalties",
    "i": "infill",
    # These four do nothing without their own options, which are refused.
    "d": "dry",
    "y": "typ_p",
    "x": "xtc",
    "s": "top_n_sigma",
}
"""The samplers, by the letters that stand for them."""
_SWITCHED_OFF: dict[str, Json] = {
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1.0},
    "min_p": {"min_p": 0.0},
    "temperature": {"temperature": 1.0},
    "penalties": {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
}
"""The options under which each sampler changes nothing."""
_RANDOM_SEEDS = (-1, 2**32 - 1)


def _error_body(error: ApiError) -> Json:
    return {"error": error.openai_body()["error"] | {"code": error.status}}


router = Router(error_format=_error_body)


def _letters_as_names(value: object) -> object:
    return [_SAMPLERS.get(letter, letter) for letter in value[:64]] if isinstance(value, str) else value


def _known_sampler(name: str) -> str:
    if name not in _SAMPLERS.values():
        raise ValueError(f"it should be one of {', '.join(_SAMPLERS.values())}")
    return name


Samplers = Annotated[Items[Annotated[str, AfterValidator(_known_sampler)]], BeforeValidator(_letters_as_names)]


class LlamaCppBody(GenerationBody):
    """The fields that the two routes share. `n_predict` has been renamed to `max_tokens`."""

    unsupported = {  # noqa: RUF012
        **GenerationBody.unsupported,
        **dict.fromkeys(("n", "n_cmpl"), (1,)),
        **dict.fromkeys(("n_indent", "t_max_predict_ms"), (0, -1)),
    }

    max_tokens: int | None = Field(None, ge=0)
    stop: Stops | None = None
    samplers: Samplers | None = None
    response_fields: Annotated[Items[str], Field(max_length=256)] = Field([])
    return_tokens: bool = False
    # Every prompt is cached, and there are no slots. llama.cpp does not heed a time limit for the prompt either.
    cache_prompt: Ignored = None
    id_slot: Ignored = None
    n_cache_reuse: Ignored = None
    n_keep: Ignored = None
    t_max_prompt_ms: Ignored = None

    def generation_options(self) -> Json:
        """Editors ask for no tokens to have a prompt cached, which takes the step that also gives the first token."""
        options = self.options(max_tokens=1 if self.max_tokens == 0 else self.max_tokens, stop=self.stop)
        if self.seed in _RANDOM_SEEDS:
            del options["seed"]
        if self.samplers is None:
            return options
        for name, switched_off in _SWITCHED_OFF.items():
            if name not in self.samplers:
                options |= switched_off
        # llama.cpp's `infill` sampler keeps only the few likeliest tokens. Greedy decoding is the nearest to that.
        return options | {"temperature": 0.0} if "infill" in self.samplers else options


class CompletionBody(LlamaCppBody):
    """The body of `/completion`."""

    prompt: Text


class ExtraFile(JsonObject):
    """A piece of another file, which the model reads before the one that is edited."""

    text: str
    filename: str = "tmp"
    time: Ignored = None


class InfillBody(LlamaCppBody):
    """The body of `/infill`."""

    input_prefix: str
    input_suffix: str
    input_extra: Items[ExtraFile] = Field([])
    prompt: str = ""
    """The end of the prefix. Editors send the cursor's own line here."""
    n_indent: int = Field(0, ge=0)
    t_max_predict_ms: float = 0


@router.post("/completion")
async def complete(request: CurrentRequest) -> Response:
    body = await request.read(CompletionBody)
    runner = await request.lease(body.model)
    preparing = request.prepare(runner, [body.prompt], [body.generation_options()])
    return await request.respond(runner, preparing, LlamaCppWriter(body, runner), stream=body.stream)


@router.post("/infill")
async def infill(request: CurrentRequest) -> Response:
    body = await request.read(InfillBody)
    runner = await request.lease(body.model)
    writer = LlamaCppWriter(body, runner)
    return await request.respond(runner, _prepare_fill(request, body, runner, writer), writer, stream=body.stream)


async def _prepare_fill(
    request: ApiRequest, body: InfillBody, runner: Runner, writer: LlamaCppWriter
) -> GenerationGroup:
    """An editor does not know the context, so the prompt is cut to leave room for the fill, up to a quarter of it."""
    options = body.generation_options()
    most_tokens = runner.context - min(options.get("max_tokens", runner.context), runner.context // 4)
    prefix = body.input_prefix + body.prompt
    files = [(file.filename, file.text) for file in body.input_extra]
    prompt = await asyncio.to_thread(
        lambda: runner.tokenizer.infill_format().fitted_prompt(prefix, body.input_suffix, files, most_tokens)
    )
    writer.is_truncated = prompt.is_truncated
    time_limit_s = body.t_max_predict_ms / 1000 if body.t_max_predict_ms > 0 else None
    options["infill"] = Infill(body.n_indent, time_limit_s, prompt.shared_tokens)
    return await request.prepare(runner, [prompt.ids], [options])


class LlamaCppWriter:
    """Writes a reply, or the events of a streamed one, as llama.cpp's server does."""

    def __init__(self, body: LlamaCppBody, runner: Runner) -> None:
        self.is_truncated = False
        """Whether some of the prompt has been left out."""
        self._body = body
        self._model = runner.name
        self._context = runner.context
        self._prompt_tokens = 0

    def full_response(self, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        return self._last(reply, is_streamed=False)

    def start(self, group: GenerationGroup) -> Iterator[bytes]:
        (self._prompt_tokens,) = group.prompt_tokens
        return iter(())

    def keep_alive(self) -> Iterator[bytes]:
        yield b": keep-alive\n\n"

    def add(self, index: int, delta: Delta) -> Iterator[bytes]:
        if delta.text and self._body.max_tokens != 0:
            yield sse_event(self._piece(delta.text) | {"tokens_evaluated": self._prompt_tokens})

    def finish(self, index: int, reply: Reply) -> Iterator[bytes]:
        yield sse_event(self._last(reply, is_streamed=True))

    def fail(self, error: ApiError) -> Iterator[bytes]:
        yield sse_event(_error_body(error))

    def _piece(self, text: str) -> Json:
        return {"index": 0, "content": text, "tokens": [], "id_slot": 0, "stop": False}

    def _last(self, reply: Reply, *, is_streamed: bool) -> Json:
        is_wanted = self._body.max_tokens != 0
        text = reply.text if is_wanted else ""
        tokens = reply.token_ids if is_wanted else []
        usage = reply.usage
        length = usage.prompt_tokens + len(tokens)
        stop_type = "limit" if reply.finish_reason == "length" or not is_wanted else "word" if reply.stop else "eos"
        settings = {"n_ctx": self._context, "temperature": reply.temperature, "top_p": reply.top_p}
        response = self._piece("" if is_streamed else text) | {
            "tokens": tokens if self._body.return_tokens else [],
            "stop": True,
            "model": self._model,
            "tokens_predicted": len(tokens),
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": length,
            "generation_settings": settings,
            "has_new_line": "\n" in text,
            "truncated": self.is_truncated or length >= self._context,
            "stop_type": stop_type,
            "stopping_word": reply.stop if stop_type == "word" else "",
            "timings": {
                "cache_n": usage.cached_tokens,
                **_speed("prompt", usage.prompt_tokens - usage.cached_tokens, reply.timings.prefill_s),
                **_speed("predicted", len(tokens), reply.timings.decode_s),
            },
        }
        return _selected(response, self._body.response_fields) if self._body.response_fields else response


def _speed(phase: str, tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{phase}_per_second": tokens / seconds if seconds else 0.0,
    }


def _selected(response: Json, paths: Sequence[str]) -> Json:
    """The value at each path, such as `timings/prompt_n`, under that whole path. One that has none is left out."""
    selected = {}
    for path in paths:
        value: Any = response
        for key in path.split("/", 2):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected
