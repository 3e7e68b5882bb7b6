"""OpenAI's plain completions, which evaluation harnesses also use to score their prompts."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from fastapi import APIRouter, Response

from infer import Logprob, Tokenizer
from infer.serving import Delta
from infer_server.bodies import Texts
from infer_server.errors import ApiError, Json
from infer_server.protocols import GenerationGroup, Reply, Runner
from infer_server.request import ApiRequest, CurrentRequest
from infer_server.routes.choices import ChoicesBody, ChoicesWriter, finite_logprob
from infer_server.routes.tokens import encode

router = APIRouter()

_DEFAULT_MAX_TOKENS = 16
"""OpenAI's, for when neither the request nor the model's owner has set a limit."""
_SPACE = re.compile(r"\s*")


class CompletionsBody(ChoicesBody):
    """The body of `/v1/completions`."""

    prompt: Texts
    max_tokens: int | None = None
    echo: bool = False
    logprobs: int | None = None
    best_of: int | None = None
    suffix: str = ""
    """Clients send an empty one with any model, so that asks for a plain completion."""
    add_special_tokens: bool = True


@dataclass(frozen=True)
class Prompt:
    """One prompt of a request, with what an echo of it needs."""

    text: str
    ids: list[int]
    logprobs: Sequence[Logprob] = ()
    """The log-probabilities of its tokens from the second on, if they are to be echoed."""


@router.post("/v1/completions")
async def complete(request: CurrentRequest) -> Response:
    body = await request.read(CompletionsBody)
    if body.best_of not in (None, body.n):
        raise ApiError(400, "best_of is not supported. Ask for n choices, and pick among them.", param="best_of")
    if body.suffix and (body.echo or not body.add_special_tokens):
        name = "echo" if body.echo else "add_special_tokens"
        raise ApiError(400, f"suffix cannot be combined with {name}. Leave out one of them.", param="suffix")
    runner = await request.lease(body.model, len(body.prompt) * body.n)
    writer = CompletionsWriter(body, runner)
    return await request.respond(runner, _prepare(request, body, runner, writer), writer, stream=body.stream)


async def _prepare(
    request: ApiRequest, body: CompletionsBody, runner: Runner, writer: CompletionsWriter
) -> GenerationGroup:
    encoded = await encode(runner, body.prompt, "prompt", add_special_tokens=body.add_special_tokens)
    max_tokens = body.max_tokens
    if max_tokens is None:
        max_tokens = runner.defaults.options.get("max_tokens", _DEFAULT_MAX_TOKENS)
    if body.logprobs is not None:
        echoed = [len(ids) * body.echo for ids in encoded]
        max_tokens = body.max_tokens_for_logprobs(
            max_tokens, body.logprobs, echoed, runner.context, request.config.max_logprobs
        )
    options = body.options_per_choice(runner, max_tokens=max_tokens, logprobs=body.logprobs, suffix=body.suffix or None)
    group = await request.prepare(runner, body.prompt if body.suffix else encoded, options)
    for given, ids in zip(body.prompt, encoded, strict=True):
        text = given if isinstance(given, str) else await asyncio.to_thread(runner.tokenizer.decode, ids, True)
        logprobs: Sequence[Logprob] = ()
        if body.echo and body.logprobs is not None:
            (logprobs,) = await runner.logprobs(ids[:1], [ids[1:]], body.logprobs, request.cache_scope)
        await asyncio.to_thread(writer.add_prompt, Prompt(text, ids, logprobs))
    return group


class CompletionsWriter(ChoicesWriter):
    """Writes a plain completion, or the chunks of a streamed one."""

    id_prefix = "cmpl-"
    response_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, body: CompletionsBody, runner: Runner) -> None:
        super().__init__(body, runner, len(body.prompt) * body.n)
        self._echo = body.echo
        self._with_logprobs = body.logprobs is not None
        self._echoes: list[Json | None] = []
        self._offsets: list[int] = []
        """Where each choice's next token starts, in characters from the start of the prompt, echoed or not."""
        self._decoders: list[Callable[[int], str]] = []
        """For each choice, a function that takes its next token and gives the text that this adds."""

    def add_prompt(self, prompt: Prompt) -> None:
        """Register the next prompt, whose `n` choices share one echo."""
        echo = None
        if self._echo:
            echo = {"text": prompt.text, "logprobs": self._echoed_columns(prompt) if self._with_logprobs else None}
        self._echoes += [echo] * self._n
        self._offsets += [len(prompt.text)] * self._n
        self._decoders += [self._tokenizer.decoder(prompt.ids).push for _ in range(self._n)]

    def choice(self, index: int, reply: Reply) -> Json:
        echo = self.first_chunk(index)
        rest = self.delta_chunk(index, Delta(reply.text, logprobs=reply.logprobs) + _end_of(reply))
        if not echo:
            return rest
        columns = echo["logprobs"] and {name: echo["logprobs"][name] + new for name, new in rest["logprobs"].items()}
        return {"text": echo["text"] + rest["text"], "logprobs": columns}

    def first_chunk(self, index: int) -> Json | None:
        return self._echoes[index]

    def delta_chunk(self, index: int, delta: Delta) -> Json:
        if not self._with_logprobs:
            return {"text": delta.text, "logprobs": None}
        offsets = [self._advance(index, each.token) for each in delta.logprobs]
        return {"text": delta.text, "logprobs": self._columns(delta.logprobs, offsets)}

    def last_chunk(self, index: int, reply: Reply) -> Json:
        return self.delta_chunk(index, _end_of(reply))

    def _echoed_columns(self, prompt: Prompt) -> Json:
        offsets = list(_offsets_in(prompt.text, prompt.ids, self._tokenizer))
        columns = self._columns([Logprob(prompt.ids[0], 0.0), *prompt.logprobs], offsets)
        columns["token_logprobs"][0] = columns["top_logprobs"][0] = None  # Nothing predicts the first token.
        return columns

    def _columns(self, logprobs: Sequence[Logprob], offsets: list[int]) -> Json:
        return {
            "tokens": [self.token_name(each.token) for each in logprobs],
            "token_logprobs": [finite_logprob(each.logprob) for each in logprobs],
            "top_logprobs": list(map(self._top, logprobs)),
            "text_offset": offsets,
        }

    def _top(self, found: Logprob) -> dict[str, float]:
        """The likeliest tokens, and always the chosen one. Of two with one name, the likelier stays."""
        top: dict[str, float] = {}
        for token, logprob in (*found.top, (found.token, found.logprob)):
            top.setdefault(self.token_name(token), finite_logprob(logprob))
        return top

    def _advance(self, index: int, token: int) -> int:
        """Move a choice's offset past a token, and return where that token starts."""
        offset = self._offsets[index]
        self._offsets[index] += len(self._decoders[index](token))
        return offset


def _offsets_in(text: str, ids: Sequence[int], tokenizer: Tokenizer) -> Iterator[int]:
    """Where each token starts in the text that it came from.

    A control token has a length only where the text names it, which it does not for a BOS that was added. Tokenizers
    also imply a space after one, or swallow those around it.
    """
    decoder = tokenizer.decoder()
    offset = 0
    for token in ids:
        piece = decoder.push(token)
        name = tokenizer.token_bytes(token).decode(errors="replace")
        spellings = (piece, piece.lstrip(" ")) if piece else (name,)
        past_space = _SPACE.match(text, offset).end()  # type: ignore[union-attr]
        places = ((at, each) for at in (offset, past_space) for each in spellings if each and text.startswith(each, at))
        start, spelling = next(places, (offset, piece))
        yield start
        offset = min(start + len(spelling), len(text))


def _end_of(reply: Reply) -> Delta:
    """Harnesses ask for one new token and drop the last entry. If the end token had none, the prompt's would go."""
    return Delta(logprobs=(reply.end,) if reply.end else ())
