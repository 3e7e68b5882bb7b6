"""What the routes ask of whatever holds and runs models: this process, or a cluster.

Apart from the tokenizer, only plain data crosses these protocols, so that it can be sent to another process.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, get_args

import numpy as np
from numpy.typing import NDArray

from infer import Completion, Logprob, Tokenizer
from infer.serving import Delta, Load, PoolingInput, PoolingRequest, Timings

if TYPE_CHECKING:
    from infer.serving import Defaults, ModelChoice, PullProgress

MAX_REPLICAS = 1024
MAX_PROMPT_TOKENS = 1 << 22
"""The limit for all the texts or choices of one request together."""

Text = str | Sequence[int]
"""A text, or its token ids."""
Messages = Sequence[Mapping[str, Any]]
ModelKind = Literal["text", "embedding", "reranker"]


@dataclass(frozen=True)
class GenerationRequest:
    """One reply to generate: the arguments of `Model.stream`."""

    prompt: Text | Messages
    options: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Reply(Completion):
    """A finished completion, with the further facts that the APIs report about one."""

    reasoning_tokens: int
    """The tokens of the reasoning's text, without its markers."""
    image_tokens: int
    temperature: float
    top_p: float
    timings: Timings


Output = tuple[int, Delta | Reply]
"""The index of a generation in its group, and either the next piece of its reply or, last, the finished reply."""

ReplicaState = Literal["waiting", "loading", "ready", "draining", "failed"]
REPLICA_STATES: tuple[ReplicaState, ...] = get_args(ReplicaState)


@dataclass(frozen=True)
class Process:
    """A process on a node of a cluster."""

    host: str
    pid: int


@dataclass(frozen=True)
class ReplicaStatus:
    """What `/v1/models` shows of one replica of a model."""

    id: int
    state: ReplicaState
    backend: str
    threads: int
    processes: tuple[Process, ...]
    """The process of each stage, once the replica is loaded."""
    requests: int
    """How many requests have been sent to it."""
    restarts: int
    error: str | None
    """Why it was last lost, or could not load."""


@dataclass(frozen=True)
class Offer:
    """A model that requests may name, whether it is loaded or not. What is not known of it is left at its default."""

    name: str
    created: int
    kind: ModelKind = "text"
    base: str | None = None
    """For an adapter, the model whose weights it shares."""
    arch: str = ""
    nbytes: int = 0
    """The size of its files."""
    digest: str = ""
    parameters: int = 0
    quantization: str = ""
    format: str = ""
    source: str | None = None
    """The path of its files, which no client may see."""


@dataclass(frozen=True)
class ModelStatus:
    """A loaded model's name, context length, health and load at one moment."""

    name: str
    created: int
    context: int
    healthy: bool
    load: Load
    replicas: tuple[ReplicaStatus, ...] = ()
    """It is empty for a model that runs in the server's own process."""
    base: str | None = None
    """For an adapter, the model whose weights it shares."""
    nbytes: int = 0
    """The memory that it may take. An adapter's counts as its base's."""
    gpu_bytes: int = 0
    """The part of that which is on a GPU."""
    pinned: bool = True
    """Whether it stays until an admin unloads it. Any other model may have to make room."""
    expires: float | None = None
    """When it will be unloaded if no request comes, in seconds since the epoch. None is never."""


@dataclass(frozen=True)
class LoadOverrides:
    """How to load a model, where that differs from the command line."""

    backend: str | None = None
    preset: str | None = None
    settings: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class LoadRequest:
    """A model to load under a name. Whatever is left out is as on the command line."""

    name: str
    path: Path | None = None
    overrides: LoadOverrides = LoadOverrides()
    replicas: int | None = None
    base: str | None = None
    """For an adapter, the loaded model whose weights it is to share. It may be left out if there is only one."""


class GenerationGroup(Protocol):
    """The generations of one HTTP request, such as its `n` choices. They have been checked, and have not started."""

    @property
    def prompt_tokens(self) -> Sequence[int]:
        """The length of each generation's prompt."""

    def outputs(self, *, with_deltas: bool) -> AsyncIterator[Sequence[Output]]:
        """Start the generations. Each item has all their outputs since the item before."""


class Runner(Protocol):
    """A loaded model, as a request uses it from the event loop.

    Cancelling a call stops its work. A failure that is not the client's fault is raised as an `ApiError`.
    """

    @property
    def name(self) -> str: ...

    @property
    def context(self) -> int: ...

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def defaults(self) -> Defaults:
        """What the model's name and the command line choose for the requests that do not."""

    def prepare(self, requests: Sequence[GenerationRequest]) -> AbstractAsyncContextManager[GenerationGroup]:
        """Entering raises whatever is wrong with a request. Leaving stops all the generations."""

    async def logprobs(
        self, prompt: Text, continuations: Sequence[Text], top: int, cache_scope: str
    ) -> list[list[Logprob]]: ...

    async def embed(self, texts: Sequence[Text]) -> NDArray[np.float32]: ...

    async def pooling_inputs(self, request: PoolingRequest, field: str) -> list[PoolingInput]:
        """Tokenize the texts of a request to embed or to rerank. `field` is where the body has them."""

    async def run_pooling(self, inputs: Sequence[PoolingInput], cache_scope: str) -> NDArray[np.float32]:
        """A row for each input: its embedding, or its one raw score."""


class Replicas(Protocol):
    """Scales one model. A call returns when new replicas are ready and old ones have drained, or changes nothing."""

    async def resize(self, count: int) -> None: ...

    async def add(self, overrides: LoadOverrides) -> None: ...

    async def remove(self, id: int) -> None: ...


class ModelManager(Protocol):
    """All the models of a server. It loads and unloads them, and leases them to requests."""

    async def offers(self) -> list[Offer]:
        """The models that requests may name."""

    async def find(self, name: str | None) -> Offer:
        """The offer that a request's name stands for. The name is never taken for a path, and nothing is loaded."""

    async def choice_for(self, name: str | None) -> ModelChoice:
        """How a model is loaded, or would be, with the `context` that it gets if that is known. Nothing is loaded."""

    def statuses(self) -> list[ModelStatus]:
        """The status of each model that is loaded and takes requests."""

    def lease(
        self, name: str | None, replies: int, *, keep_alive: float | None = None, task: ModelKind | None = None
    ) -> AbstractAsyncContextManager[Runner]:
        """Inside, the model is loaded, and its queue has space reserved for so many replies.

        `keep_alive` is the seconds that it may be idle from now on. No model is loaded for a `task` that it cannot do.
        """

    async def expire(self, name: str | None) -> None:
        """Unload a model as soon as it has no work, unless it is pinned."""

    def pull(self, source: str) -> AsyncGenerator[PullProgress, None]:
        """Download a model into the library, if the owner allows that. Closing the generator stops the download."""

    async def remove(self, name: str) -> None:
        """Delete a model of the library, if the owner allows that."""

    async def load(self, request: LoadRequest) -> None:
        """Load a model, and pin it."""

    async def unload(self, name: str) -> None:
        """It returns when the model's requests have ended and its memory is free."""

    def replicas(self, name: str) -> Replicas: ...

    def close(self) -> None:
        """End every request with an error. It may block, and is called from any thread."""


def default_name(source: str | Path) -> str:
    """What clients call a model: its hub id, or the name of its file or folder without the path."""
    path = Path(source).expanduser()
    return path.absolute().name.removesuffix(".gguf") if path.exists() else str(source)
