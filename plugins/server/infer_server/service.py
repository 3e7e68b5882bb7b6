"""What the routes ask of whatever holds and runs models. Apart from the tokenizer, only plain data crosses it."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, get_args

import numpy as np
from numpy.typing import NDArray

from infer import Completion, Logprob, Tokenizer
from infer.engine.batcher import Load
from infer.model.model import Text
from infer.model.prompts import Messages
from infer.text.reply import Delta

MAX_REPLICAS = 1024
MAX_PROMPT_TOKENS = 1 << 22
"""Of all the texts or choices of a request together."""


@dataclass(frozen=True)
class Task:
    """One reply to write: the arguments of `Model.stream`."""

    prompt: Text | Messages
    options: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Reply(Completion):
    """A completion, with what else the APIs report of one."""

    reasoning_tokens: int
    """Those of the reasoning's text, without its markers."""
    image_tokens: int
    temperature: float
    top_p: float


News = tuple[int, Delta | Reply]
"""A task's place in its run, and part of its reply or, last, the whole."""


State = Literal["waiting", "loading", "ready", "draining", "failed"]
STATES: tuple[State, ...] = get_args(State)


@dataclass(frozen=True)
class Process:
    host: str
    pid: int


@dataclass(frozen=True)
class ReplicaStatus:
    id: int
    state: State
    backend: str
    threads: int
    processes: tuple[Process, ...]
    """That of each stage, once it is loaded."""
    requests: int
    """So many have been sent to it."""
    restarts: int
    error: str | None
    """Why it was last lost, or could not load."""


@dataclass(frozen=True)
class Status:
    name: str
    created: int
    context: int
    healthy: bool
    load: Load
    replicas: tuple[ReplicaStatus, ...] = ()
    """A model of this process has none."""


@dataclass(frozen=True)
class Variant:
    """How to load a model, where that differs from the default."""

    backend: str | None = None
    preset: str | None = None
    settings: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Loading:
    """A model to load. What is left out is as on the command line."""

    name: str
    path: Path | None = None
    variant: Variant = Variant()
    replicas: int | None = None


class Run(Protocol):
    """Tasks that have been checked, and have not started."""

    @property
    def prompt_tokens(self) -> Sequence[int]: ...

    def news(self, *, with_deltas: bool) -> AsyncIterator[Sequence[News]]:
        """Starts them. Each item is all that has happened since the last."""


class Runner(Protocol):
    """A model, lent to one request. Cancelling a call stops its work. A fault of the server's is a `Problem`."""

    @property
    def name(self) -> str: ...

    @property
    def context(self) -> int: ...

    @property
    def tokenizer(self) -> Tokenizer: ...

    def prepare(self, tasks: Sequence[Task]) -> AbstractAsyncContextManager[Run]:
        """Entering raises whatever is wrong with a task. Leaving stops them all."""

    async def logprobs(
        self, prompt: Text, continuations: Sequence[Text], top: int, cache_scope: str
    ) -> list[list[Logprob]]: ...

    async def embed(self, texts: Sequence[Text]) -> NDArray[np.float32]: ...


class Replicas(Protocol):
    """Those of one model. A call returns when new ones are ready and old ones have drained, or changes nothing."""

    async def resize(self, count: int) -> None: ...

    async def add(self, variant: Variant) -> None: ...

    async def remove(self, id: int) -> None: ...


class Models(Protocol):
    def statuses(self) -> list[Status]:
        """Of the models that take requests."""

    def lease(self, name: str, places: int) -> AbstractAsyncContextManager[Runner]:
        """Inside, the model stays loaded, and so many places in its queue are the caller's."""

    async def load(self, loading: Loading) -> None: ...

    async def unload(self, name: str) -> None:
        """Returns when its requests have ended and its memory is free."""

    def replicas(self, name: str) -> Replicas: ...

    def close(self) -> None:
        """Ends every request with an error. It may block, and is called from any thread."""


def name_of(source: str | Path) -> str:
    """A hub id, or the name of a file or folder without the path to it."""
    path = Path(source).expanduser()
    return path.absolute().name.removesuffix(".gguf") if path.exists() else str(source)
