"""The soak's case of a library: the official clients of three APIs at once, on models that do not all fit."""

from __future__ import annotations

import json
import random
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anthropic
import ollama
import openai
import tomlkit

from benchmarks.server import Server, serving
from infer.errors import InferError

_WORDS = ("red", "fox", "jumps", "over", "seven", "lazy", "dogs")
_KEEP_ALIVES = (None, None, None, None, None, 0, "100ms", -1)
_HANG_UPS = 0.1

Call = Callable[[str, str, Any], str | None]
"""It takes a model's name, a text and a `keep_alive`, and returns the name of the model that has answered."""


@contextmanager
def serving_library(models: Sequence[Path], *flags: object) -> Iterator[Server]:
    """`infer serve` with no model named, whose library has these models and none of this machine's."""
    with tempfile.TemporaryDirectory() as folder:
        names = {f"model-{number}": {"model": str(path.absolute())} for number, path in enumerate(models, 1)}
        Path(folder, "models.toml").write_text(tomlkit.dumps(names), encoding="utf-8")
        stores = dict.fromkeys(("INFER_CONFIG_DIR", "HF_HUB_CACHE", "OLLAMA_MODELS"), folder)
        with serving(*flags, environment=stores) as server:
            yield server


class Clients:
    """OpenAI's, Anthropic's and Ollama's clients for one server. None of them tries a request again."""

    def __init__(self, server: Server) -> None:
        url = f"http://127.0.0.1:{server.port}"
        self._server = server
        self._openai = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        self._anthropic = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)
        self._ollama = ollama.Client(url)
        self._kinds = {card["id"]: card["kind"] for card in self._cards()}
        self._calls: dict[str, list[Call]] = {
            "text": [self.openai_chat, self.openai_stream, self.anthropic_message, self.ollama_chat],
            "embedding": [self.openai_embed, self.ollama_embed],
            "reranker": [self.rerank],
        }

    def visit(self, seed: int) -> str:
        """Make one request, and say how it went. What should never happen is in capitals."""
        rng = random.Random(seed)
        name = rng.choice(list(self._kinds))
        text = " ".join(rng.choices(_WORDS, k=rng.randint(1, 8)))
        if rng.random() < _HANG_UPS:
            with self._server.connect() as connection:
                connection.request("POST", "/tokenize", json.dumps({"model": name, "prompt": text}))
                time.sleep(rng.uniform(0, 0.1))
            return "hangs up"
        call = rng.choice(self._calls[self._kinds[name]])
        try:
            answered = call(name, text, rng.choice(_KEEP_ALIVES))
        except (openai.APIError, anthropic.APIError, ollama.ResponseError, ConnectionError) as error:
            return f"WRONG: {call.__name__} on {name} gave {error}"
        return f"{call.__name__}: 200" if answered == name else f"WRONG: {answered} answered for {name}"

    def loaded(self) -> list[str]:
        return [card["id"] for card in self._cards() if card["loaded"]]

    def unload_all(self) -> None:
        """Memory can be compared between stages only with the same models in it."""
        for _ in range(600):
            names = self.loaded()
            if not names:
                return
            for name in names:
                self._touch(name, keep_alive=0)
            time.sleep(0.05)
        raise InferError("the server keeps models that it was told to unload.")

    def all_are_loaded(self) -> bool:
        """Ask for each model in turn, and see whether they have all stayed."""
        for name in self._kinds:
            self._touch(name)
        return len(self.loaded()) == len(self._kinds)

    def close(self) -> None:
        for client in (self._openai, self._anthropic, self._ollama):
            client.close()

    def openai_chat(self, name: str, text: str, keep_alive: Any) -> str:
        messages: Any = [{"role": "user", "content": text}]
        more = {"keep_alive": keep_alive}
        return self._openai.chat.completions.create(model=name, messages=messages, max_tokens=8, extra_body=more).model

    def openai_stream(self, name: str, text: str, _: Any) -> str:
        with self._openai.completions.create(model=name, prompt=text, max_tokens=8, stream=True) as stream:
            return list(stream)[-1].model

    def anthropic_message(self, name: str, text: str, _: Any) -> str:
        messages: Any = [{"role": "user", "content": text}]
        with self._anthropic.messages.stream(model=name, messages=messages, max_tokens=8) as stream:
            return stream.get_final_message().model

    def ollama_chat(self, name: str, text: str, keep_alive: Any) -> str | None:
        messages = [{"role": "user", "content": text}]
        parts = self._ollama.chat(name, messages, stream=True, options={"num_predict": 8}, keep_alive=keep_alive)
        return list(parts)[-1].model

    def openai_embed(self, name: str, text: str, _: Any) -> str:
        return self._openai.embeddings.create(model=name, input=text.split()).model

    def ollama_embed(self, name: str, text: str, keep_alive: Any) -> str | None:
        return self._ollama.embed(name, text, keep_alive=keep_alive).model

    def rerank(self, name: str, text: str, keep_alive: Any) -> str:
        body = {"model": name, "query": "fox", "documents": text.split(), "keep_alive": keep_alive}
        reply: Any = self._openai.post("/rerank", cast_to=object, body=body)
        return str(reply["model"])

    def _cards(self) -> list[dict[str, Any]]:
        return [model.to_dict() for model in self._openai.models.list()]

    def _touch(self, name: str, **fields: object) -> None:
        """A request that any kind of model takes."""
        url = f"http://127.0.0.1:{self._server.port}/tokenize"
        self._openai.post(url, cast_to=object, body={"model": name, "prompt": "a", **fields})
