"""A loaded model, as users call it."""

from __future__ import annotations

import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from infer.defaults import Defaults
from infer.engine.batcher import Batcher, Load
from infer.engine.generation import Completion, Generation
from infer.engine.job import Job
from infer.engine.prefill_jobs import Logits, Score
from infer.engine.stream import Stream
from infer.engine.warmup import warm_up
from infer.errors import InferError, NoTokenizer, UsageError
from infer.model.pooler import Pooler
from infer.model.pooling_inputs import PoolingInput, PoolingRequest
from infer.model.probe import Probe, probe
from infer.model.prompts import Images, Messages, Prompt, Prompts, any_images, is_chat
from infer.model.requests import ModelDefaults, generation_for
from infer.model.selection import Selection
from infer.settings import Settings
from infer.text import Tokenizer
from infer.text.reply import Chat, Logprob

if TYPE_CHECKING:
    from infer.engine.async_stream import AsyncStream, Workers

Text = str | Sequence[int]
"""Or its token ids."""

J = TypeVar("J", bound=Job)

_QUEUED_AT_ONCE = 128
"""Texts of one call. More would hold memory, and keep other requests waiting."""
_IMAGES_IN_A_CHAT = 'in a chat, images go in a message, as parts such as {"type": "image", "image": "a.png"}.'


class Model:
    """Made by `infer.load`. It is a context manager. Calls from several threads run together, in the same steps."""

    def __init__(
        self,
        batcher: Batcher,
        prompts: Prompts,
        settings: Settings,
        defaults: ModelDefaults,
        release: Callable[[], None] = lambda: None,
        pooler: Pooler | None = None,
        load_adapter: Callable[[str | os.PathLike[str]], Model] | None = None,
    ) -> None:
        """`release` lets go of what it holds besides its engine."""
        self._batcher = batcher
        self._engine = batcher.engine
        self._prompts = prompts
        self._defaults = defaults
        self._release = release
        self._load_adapter = load_adapter
        self._adapter = 0
        """The number of the engine's program that runs its requests."""
        self.arch = prompts.arch
        self.vocab_size = prompts.vocab
        self.settings = settings
        self.placement = list(self._engine.portions)
        """What each device has of it. `backend` and `device` are the first's."""
        self.backend = self.placement[0].backend
        self.device = self.placement[0].device
        self._pooler = pooler
        self.generates = not self._engine.has_pooling
        """Whether it writes text and gives logits."""
        self.reranks = pooler is not None and pooler.reranks
        """Whether it is a reranker. One that is a language model also generates."""
        self.embeds = not (self.generates or self.reranks)
        """Whether it is an embedding model, which does nothing else."""

    @property
    def context(self) -> int:
        """The most tokens in a sequence."""
        return self._engine.context

    @property
    def tokenizer(self) -> Tokenizer:
        return self._prompts.tokenizer

    @property
    def defaults(self) -> Defaults:
        """What the model's name and the command line choose for the requests that do not."""
        return self._defaults.owners

    @property
    def healthy(self) -> bool:
        """False once the model is closed or its device is lost. Every call then fails, until it is loaded again."""
        return not (self._engine.program.closed or self._engine.lost)

    @property
    def load(self) -> Load:
        return self._batcher.load

    def generate(self, prompt: Text, *, images: Images = None, **options: Any) -> Completion:
        """Continue token ids, or raw text, which gets BOS if the model wants one and no template.

        Each image goes where the prompt has a placeholder token. Text that has none gets them at its start.
        """
        return Stream(self._batcher, self._generation(prompt, images, options, as_chat=False)).finish()

    def generate_batch(
        self, prompts: Iterable[Text | Messages], options: Iterable[Mapping[str, Any]] | None = None, **shared: Any
    ) -> list[Completion]:
        """As `generate` or `chat` for each, run together. Each prompt may have `options` over those that they share."""
        prompts = _listed("prompts", prompts)
        own = [{}] * len(prompts) if options is None else _listed("options", options)
        if len(own) != len(prompts) or not all(isinstance(each, Mapping) for each in own):
            raise UsageError(f"options should be a list of {len(prompts)} dicts: one for each prompt.")
        jobs = []
        for prompt, each in zip(prompts, own, strict=True):
            given = {**shared, **each}
            jobs.append(self._generation(prompt, given.pop("images", None), given, as_chat=is_chat(prompt)))
        self._batcher.finish(jobs)
        return [completion for job in jobs if (completion := job.completion())]

    def chat(self, messages: Messages, **options: Any) -> Completion:
        """Answer OpenAI-style messages, through the model's chat template."""
        generation = self._generation(messages, options.pop("images", None), options, as_chat=True)
        return Stream(self._batcher, generation).finish()

    def stream(self, prompt_or_messages: Text | Messages, *, images: Images = None, **options: Any) -> Stream:
        """As `generate` or `chat`, in pieces of text. Whatever is wrong with the request is raised here."""
        generation = self._generation(prompt_or_messages, images, options, as_chat=is_chat(prompt_or_messages))
        return Stream(self._batcher, generation)

    async def agenerate(self, prompt: Text, *, images: Images = None, **options: Any) -> Completion:
        """As `generate`, without holding up the event loop. Cancelling the task stops the reply."""
        return await self._async_stream(prompt, images, options, as_chat=False).finish()

    async def achat(self, messages: Messages, **options: Any) -> Completion:
        """As `chat`, without holding up the event loop. Cancelling the task stops the reply."""
        return await self._async_stream(messages, options.pop("images", None), options, as_chat=True).finish()

    def astream(self, prompt_or_messages: Text | Messages, *, images: Images = None, **options: Any) -> AsyncStream:
        """As `stream`, for `async for`. Whatever is wrong with the request is raised when it is first read."""
        return self._async_stream(prompt_or_messages, images, options, as_chat=is_chat(prompt_or_messages))

    def logits(self, token_ids: Sequence[int], images: Images = None) -> NDArray[np.float32]:
        """float32 [len(token_ids), vocab]: at each position, the scores of the next token."""
        self._check_writer()
        prompt = self._prompts.with_images(self._prompts.checked(token_ids), images, expands=False)
        job = Logits(prompt.ids, self.vocab_size, prompt.media)
        job.adapter = self._adapter
        self._batcher.finish([job])
        return job.result

    def score(
        self,
        prompt: Text,
        continuations: Iterable[Text],
        *,
        cache_scope: str = "",
        cancel: threading.Event | None = None,
    ) -> list[NDArray[np.float32]]:
        """For each continuation, the log-probability of each of its tokens. Text is encoded by itself.

        Another thread may set `cancel`. The call then stops after the present step, and raises `InferError`.
        """
        scored = self.logprobs(prompt, continuations, cache_scope=cache_scope, cancel=cancel)
        return [np.array([each.logprob for each in found], np.float32) for found in scored]

    def logprobs(
        self,
        prompt: Text,
        continuations: Iterable[Text],
        top: int = 0,
        *,
        cache_scope: str = "",
        cancel: threading.Event | None = None,
    ) -> list[list[Logprob]]:
        """As `score`, with each token's id and the `top` likeliest in its place."""
        self._check_writer()
        ids = self._prompts.raw(prompt).ids
        if not ids:
            raise UsageError("the prompt is empty, and the model has no token to start from. Give some text.")
        if type(top) is not int or top < 0:
            raise UsageError(f"top cannot be {top!r}: it should be a count.")
        scope = _checked_scope(cache_scope)
        given = enumerate(_listed("continuations", continuations), 1)
        encoded = [self._prompts.continuation(each, f"continuation {number}", len(ids)) for number, each in given]
        return [job.result for job in self._finished((Score(ids, each, top, scope) for each in encoded), cancel)]

    def embed(
        self,
        texts_or_id_lists: Iterable[Text],
        truncate: bool = False,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        cancel: threading.Event | None = None,
    ) -> NDArray[np.float32]:
        """float32 [texts, dimensions], each of unit length. A text that is too long is refused, or with `truncate` cut.

        A text gets the special tokens that the model wants, and a prompt: the one given or named, or else its default.
        """
        texts = _listed("texts", texts_or_id_lists)
        names = [f"text {number}" for number in range(1, len(texts) + 1)]
        request = PoolingRequest(texts, names, truncate=truncate, prompt_name=prompt_name, prompt=prompt)
        return self.run_pooling(list(self.pooling_inputs(request)), cancel=cancel)

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        truncate: bool = False,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        cache_scope: str = "",
        cancel: threading.Event | None = None,
    ) -> NDArray[np.float32]:
        """float32 [documents]: the model's raw score of each, in their order. A higher one is more relevant.

        The prompt is the instruction of a reranker that has a template. Any other gets it before the query.
        """
        if not isinstance(query, str):
            raise UsageError(f"the query is {query!r:.80}, which is not text. Give a string.")
        texts = _listed("documents", documents)
        names = [f"document {number}" for number in range(1, len(texts) + 1)]
        request = PoolingRequest(texts, names, query, truncate=truncate, prompt_name=prompt_name, prompt=prompt)
        return self.run_pooling(list(self.pooling_inputs(request)), cache_scope=cache_scope, cancel=cancel)[:, 0]

    def pooling_inputs(self, request: PoolingRequest) -> Iterator[PoolingInput]:
        """Provisional: the first half of `embed` and `rerank`, which checks and tokenizes the texts."""
        pooler = self._pooler_for(reranks=request.query is not None)
        return pooler.inputs(request, self._prompts)

    def run_pooling(
        self, inputs: Iterable[PoolingInput], *, cache_scope: str = "", cancel: threading.Event | None = None
    ) -> NDArray[np.float32]:
        """Provisional: their second half, which gives a row for each input: its embedding, or its one score."""
        pooler = self._pooler_for(reranks=self.reranks)
        jobs = pooler.jobs(inputs, self._prompts, _checked_scope(cache_scope))
        return np.array([job.result for job in self._finished(jobs, cancel)], np.float32).reshape(-1, pooler.width)

    @property
    def stages(self) -> list[str]:
        """The names that `probe` takes, in the order of the forward."""
        return [stage.name for stage in self._engine.local.partitioned.stages.values()]

    def probe(
        self,
        prompt: Text | Messages,
        stages: str | Iterable[str] | None = None,
        *,
        layers: Selection = None,
        tokens: Selection = None,
        dims: Selection = None,
        images: Images = None,
    ) -> Probe:
        """Values inside the forward: by default the embedding, each layer's output and the logits.

        `stages` are names or patterns, such as `q` or `layers.3.*`. The selections are indices or slices.
        """
        return probe(self._engine, self._prompt(prompt, images), stages, layers, tokens, dims)

    def with_adapter(self, lora: str | os.PathLike[str]) -> Model:
        """The same base model with another LoRA adapter. It shares this one's weights, KV cache and settings.

        Closing it frees only the adapter. Closing the model that `infer.load` gave closes all its adapters.
        """
        self._check_health()
        assert self._load_adapter
        return self._load_adapter(lora)

    def warm_up(self) -> None:
        """Compile and build now all that would otherwise wait for the first request to need it."""
        self._check_health()
        warm_up(self._engine, self._adapter)
        for engine in list(self._engine.auxiliaries):
            if not engine.takes_whole_sequences:
                warm_up(engine)
        if self._prompts.vision_encoder:
            self._prompts.vision_encoder.warm_up()
        if self.generates:
            with suppress(NoTokenizer):
                self.tokenizer.masks()

    def close(self) -> None:
        """Free the device and the files. A step that is running on another thread ends first."""
        self._close_program()
        # These two read the files, which could then not be closed.
        self._prompts = replace(self._prompts, vision_encoder=None)
        self._load_adapter = None
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<infer.Model {self.arch} on {self.backend}: {self.device}>"

    def _close_program(self) -> None:
        try:
            self._batcher.store_prefixes()
        finally:
            self._engine.close()

    def _async_stream(self, given: Any, images: Images, options: Mapping[str, Any], *, as_chat: bool) -> AsyncStream:
        from infer.engine.async_stream import AsyncStream

        def start() -> Stream:
            return Stream(self._batcher, self._generation(given, images, options, as_chat=as_chat))

        return AsyncStream(start, self._workers)

    @functools.cached_property
    def _workers(self) -> Workers:
        from infer.engine.async_stream import Workers

        return Workers(self.settings.sequences)

    def _check_health(self) -> None:
        """Every call starts here, and takes up the shorter context that loading an adapter may have left."""
        self._engine.check_health()
        if self._prompts.context != self.context:
            self._prompts = replace(self._prompts, context=self.context)

    def _finished(self, jobs: Iterator[J], cancel: threading.Event | None) -> Iterator[J]:
        while group := list(itertools.islice(jobs, _QUEUED_AT_ONCE)):
            for job in group:
                job.adapter = self._adapter
            self._batcher.finish(group, cancel)
            yield from group

    def _generation(self, given: Any, images: Images, options: Mapping[str, Any], *, as_chat: bool) -> Generation:
        self._check_writer()
        for_chat = {name: options[name] for name in Chat.__dataclass_fields__ if options.get(name) is not None}
        if as_chat and any_images(images):
            raise UsageError(_IMAGES_IN_A_CHAT)
        if for_chat and not as_chat:
            raise UsageError(f"{min(for_chat)} is for a chat. Give messages, or leave it out.")
        rest = {name: value for name, value in options.items() if name not in Chat.__dataclass_fields__}
        infill = rest.pop("infill", None)
        if infill is not None:
            prompt = self._prompts.laid_out(given, infill)
        elif rest.get("suffix") is not None:
            if any_images(images):
                raise UsageError("suffix cannot be combined with images. Leave out one of them.")
            prompt = self._prompts.around_gap(given, rest["suffix"])
        else:
            prompt = self._prompts.chat(given, Chat(**for_chat)) if as_chat else self._prompts.raw(given, images)
        scope = _checked_scope(rest.pop("cache_scope", None))
        generation = generation_for(self._prompts, prompt, rest, self._defaults)
        generation.cache_scope = scope
        generation.adapter = self._adapter
        return generation

    def _prompt(self, given: Any, images: Images) -> Prompt:
        self._check_health()
        if not is_chat(given):
            return self._prompts.raw(given, images)
        if any_images(images):
            raise UsageError(_IMAGES_IN_A_CHAT)
        return self._prompts.chat(given, Chat())

    def _check_writer(self) -> None:
        self._check_health()
        if not self.generates:
            raise self._wrong_use("text")

    def _pooler_for(self, *, reranks: bool) -> Pooler:
        self._check_health()
        if self._pooler is None:
            lack, wanted = ("classifier", "a reranker") if reranks else ("pooling", "an embedding model")
            raise InferError(f"this {self.arch} model writes text, and names no {lack}. Use {wanted}.")
        if self._pooler.reranks != reranks:
            raise self._wrong_use("scores" if reranks else "embeddings")
        return self._pooler

    def _wrong_use(self, wanted: str) -> InferError:
        gives, command = ("scores", "rerank") if self.reranks else ("embeddings", "embed")
        return InferError(
            f"this {self.arch} model gives {gives}, not {wanted}. Use `infer {command}`, or model.{command}."
        )


def _checked_scope(scope: object) -> str:
    if not isinstance(scope, str | None):
        raise UsageError(f"cache_scope cannot be {scope!r:.80}: it should be a string, such as the name of a user.")
    return scope or ""


def _listed(name: str, items: Iterable[Any]) -> list[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise UsageError(f"the {name} must be a list, even of one.")
    return list(items)
