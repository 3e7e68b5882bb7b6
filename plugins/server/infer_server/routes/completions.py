"""OpenAI's plain completions, which evaluation harnesses also use to score their prompts."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from fastapi import APIRouter, Response

from infer import Completion, Logprob
from infer.model import Text
from infer.text.reply import Delta
from infer_server.bodies import Texts
from infer_server.exchange import Current
from infer_server.problems import Json, Problem
from infer_server.routes.choices import ChoicesBody, ChoicesWriter, finite
from infer_server.routes.tokens import encode
from infer_server.service import Runner, Task

router = APIRouter()


class CompletionsBody(ChoicesBody):
    prompt: Texts
    max_tokens: int = 16
    echo: bool = False
    logprobs: int | None = None
    best_of: int | None = None
    suffix: Literal[""] = ""
    add_special_tokens: bool = True


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: list[int]
    logprobs: Sequence[Logprob] = ()
    """Of its tokens from the second on, if they are to be echoed."""


@router.post("/v1/completions")
async def complete(exchange: Current) -> Response:
    body = exchange.read(CompletionsBody)
    if body.best_of not in (None, body.n):
        raise Problem(400, "best_of is not supported. Ask for n choices, and pick among them.", param="best_of")
    options = body.options_of_choices(max_tokens=body.max_tokens, logprobs=body.logprobs)
    runner = await exchange.lease(body.model, len(body.prompt) * body.n)
    encoded = await encode(runner, body.prompt, add_special_tokens=body.add_special_tokens)
    run = await exchange.prepare(runner, [Task(ids, each) for ids in encoded for each in options])
    prompts = [await _prompt(body, runner, given, ids) for given, ids in zip(body.prompt, encoded, strict=True)]
    return await exchange.answer(runner, run, CompletionsWriter(body, runner, prompts), stream=body.stream)


async def _prompt(body: CompletionsBody, runner: Runner, given: Text, ids: list[int]) -> Prompt:
    text = given if isinstance(given, str) else await asyncio.to_thread(runner.tokenizer.decode, ids, True)
    if not body.echo or body.logprobs is None:
        return Prompt(text, ids)
    (logprobs,) = await runner.logprobs(ids[:1], [ids[1:]], body.logprobs)
    return Prompt(text, ids, logprobs)


class CompletionsWriter(ChoicesWriter):
    prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: CompletionsBody, runner: Runner, prompts: Sequence[Prompt]) -> None:
        self._prompts = [prompt for prompt in prompts for _ in range(body.n)]
        super().__init__(body, runner, len(self._prompts))
        self._echo, self._with_logprobs = body.echo, body.logprobs is not None
        # Offsets count characters from the start of the prompt, whether or not it is echoed.
        self._offsets = [0 if body.echo else len(prompt.text) for prompt in self._prompts]
        self._decoders = [runner.tokenizer.decoder(() if body.echo else prompt.ids) for prompt in self._prompts]

    def choice(self, index: int, completion: Completion) -> Json:
        opening = self.opening(index)
        rest = self.piece(index, Delta(completion.text, logprobs=completion.logprobs) + _end_of(completion))
        if not opening:
            return rest
        columns = opening["logprobs"] and {
            name: opening["logprobs"][name] + new for name, new in rest["logprobs"].items()
        }
        return {"text": opening["text"] + rest["text"], "logprobs": columns}

    def opening(self, index: int) -> Json | None:
        if not self._echo:
            return None
        prompt = self._prompts[index]
        piece = self.piece(index, Delta(prompt.text, logprobs=(Logprob(prompt.ids[0], 0.0), *prompt.logprobs)))
        if columns := piece["logprobs"]:  # Nothing predicts the first token.
            columns["token_logprobs"][0] = columns["top_logprobs"][0] = None
        return piece

    def piece(self, index: int, delta: Delta) -> Json:
        if not self._with_logprobs:
            return {"text": delta.text, "logprobs": None}
        columns = {
            "tokens": [self.name_of(each.token) for each in delta.logprobs],
            "token_logprobs": [finite(each.logprob) for each in delta.logprobs],
            "top_logprobs": [self._top(each) for each in delta.logprobs],
            "text_offset": [self._advance(index, each.token) for each in delta.logprobs],
        }
        return {"text": delta.text, "logprobs": columns}

    def closing(self, index: int, completion: Completion) -> Json:
        return self.piece(index, _end_of(completion))

    def _top(self, found: Logprob) -> dict[str, float]:
        """The likeliest, and always the token itself. Of two with one name, the likelier stays."""
        top: dict[str, float] = {}
        for token, logprob in (*found.top, (found.token, found.logprob)):
            top.setdefault(self.name_of(token), finite(logprob))
        return top

    def _advance(self, index: int, token: int) -> int:
        """Where a token starts."""
        offset = self._offsets[index]
        self._offsets[index] += len(self._decoders[index].push(token))
        return offset


def _end_of(completion: Completion) -> Delta:
    """Harnesses ask for one new token and drop the last entry. If the end token had none, the prompt's would go."""
    return Delta(logprobs=(completion.end,) if completion.end else ())
