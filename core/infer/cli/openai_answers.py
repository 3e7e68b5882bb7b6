"""Answers the requests of OpenAI's batch files, with the bodies that its API would send."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from infer.cli.openai_lines import CHAT, MOST_CHOICES, Json, new_id
from infer.deployment import TextGenerator
from infer.engine.generation import Completion
from infer.errors import UsageError
from infer.model.model import Model
from infer.model.pooling_inputs import PoolingRequest
from infer.text import Tokenizer
from infer.text.reply import Logprob

_COMPLETION_TOKENS = 16
"""OpenAI's limit for a completion that states none."""
_LEAST_LOGPROB = -9999.0
"""JSON has no infinity, and OpenAI writes this in its place."""


def choices_of(url: str, request: Json) -> Iterator[Json]:
    """A request of our own for each of the choices that one of OpenAI's asks for."""
    request = dict(request)
    count = request.pop("n", 1)
    if type(count) is not int or not 1 <= count <= MOST_CHOICES:
        raise UsageError(f"n cannot be {count!r:.80}: it should be from 1 to {MOST_CHOICES}.")
    requests = [request]
    if url != CHAT:
        requests = [
            {"max_tokens": _COMPLETION_TOKENS} | request | {"prompt": each} for each in _texts(request["prompt"])
        ]
    for each, number in itertools.product(requests, range(count)):
        yield each | {"seed": each["seed"] + number} if type(each.get("seed")) is int else dict(each)


@dataclass(frozen=True)
class Bodies:
    """Writes the bodies of responses."""

    model_name: str
    tokenizer: Callable[[], Tokenizer]
    """It is needed only to name the tokens of log-probabilities."""

    def completion(self, url: str, request: Json, replies: Sequence[Completion]) -> Json:
        write = self._chat_choice if url == CHAT else self._text_choice
        choices = [
            {"index": index, **write(reply, "logprobs" in request), "finish_reason": reply.finish_reason}
            for index, reply in enumerate(replies)
        ]
        prompts = [reply.usage for reply in replies[:: request.get("n", 1)]]
        prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
        completion_tokens = sum(reply.usage.completion_tokens for reply in replies)
        return {
            "id": new_id("chatcmpl-" if url == CHAT else "cmpl-"),
            "object": "chat.completion" if url == CHAT else "text_completion",
            "created": int(time.time()),
            "model": self.model_name,
            "choices": choices,
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": prompt_tokens + completion_tokens,
                "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in prompts)},
            },
        }

    def embeddings(self, model: TextGenerator, request: Json) -> Json:
        if not isinstance(model, Model):
            raise UsageError("a batch on a cluster only writes text. Run embeddings without one.")
        others = request.keys() - {"input", "dimensions"}
        if others:
            raise UsageError(f"{min(others)!r:.80} is not supported for embeddings. Leave it out.")
        texts = _texts(request["input"])
        names = [f"input {number}" for number in range(1, len(texts) + 1)]
        inputs = list(model.pooling_inputs(PoolingRequest(texts, names)))
        vectors = model.run_pooling(inputs)
        if "dimensions" in request:
            vectors = _shortened(vectors, request["dimensions"])
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(vectors.tolist())]
        tokens = sum(len(each.ids) for each in inputs)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "model": self.model_name, "usage": usage}

    def _chat_choice(self, reply: Completion, with_logprobs: bool) -> Json:
        message: Json = {"role": "assistant", "content": reply.text, "refusal": None}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message["content"] = reply.text or None
            message["tool_calls"] = [
                {"id": new_id("call_"), "type": "function", "function": vars(call)} for call in reply.tool_calls
            ]
        content = [self._token(each) | {"top_logprobs": self._top(each)} for each in reply.logprobs]
        return {"message": message, "logprobs": {"content": content, "refusal": None} if with_logprobs else None}

    def _text_choice(self, reply: Completion, with_logprobs: bool) -> Json:
        tokens = list(map(self._token, reply.logprobs))
        logprobs = {
            "tokens": [each["token"] for each in tokens],
            "token_logprobs": [each["logprob"] for each in tokens],
            "top_logprobs": [{top["token"]: top["logprob"] for top in self._top(each)} for each in reply.logprobs],
        }
        return {"text": reply.text, "logprobs": logprobs if with_logprobs else None}

    def _top(self, entry: Logprob) -> list[Json]:
        return [self._token(Logprob(*each)) for each in entry.top]

    def _token(self, entry: Logprob) -> Json:
        data = self.tokenizer().token_bytes(entry.token)
        name = data.decode(errors="backslashreplace")
        return {"token": name, "logprob": max(entry.logprob, _LEAST_LOGPROB), "bytes": list(data)}


def _texts(given: Any) -> list[Any]:
    """A text or a list of token ids is one input, and any other list is several."""
    is_several = isinstance(given, list) and given and not isinstance(given[0], int)
    return list(given) if is_several else [given]


def _shortened(vectors: Any, dimensions: object) -> Any:
    if type(dimensions) is not int or not 1 <= dimensions <= vectors.shape[1]:
        raise UsageError(f"dimensions cannot be {dimensions!r:.80}: it should be from 1 to {vectors.shape[1]}.")
    kept = vectors[:, :dimensions]
    return kept / np.maximum(np.linalg.norm(kept, axis=1, keepdims=True), 1e-12)
