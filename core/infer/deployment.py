"""What `infer batch` and `infer serve` ask of a plugin that runs models in other processes."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from infer.cli.choice import ModelChoice
    from infer.engine.generation import Completion
    from infer.model.model import Text
    from infer.model.prompts import Messages


@dataclass(frozen=True)
class Deployment:
    address: str
    """Of the cluster, or `local` for one that lives as long as the command."""
    replicas: tuple[str | None, ...]
    """The backend of each. None is the one that was chosen with the model."""
    stages: int
    """Processes that share the layers of each replica."""


class Answerer(Protocol):
    """A `Model`, or replicas of one. It is called from several threads."""

    def generate(self, prompt: Text, **options: Any) -> Completion: ...

    def chat(self, messages: Messages, **options: Any) -> Completion: ...


class Cluster(Protocol):
    """Its contexts are entered on the main thread, and leaving one frees all that it took."""

    @property
    def name(self) -> str: ...

    def lack(self) -> str | None:
        """Why it cannot be used here, and what to do."""

    def answerer(self, deployment: Deployment, choice: ModelChoice) -> AbstractContextManager[tuple[Answerer, int]]:
        """Loaded replicas, and how many requests they run at once."""

    def models(self, deployment: Deployment, choice: ModelChoice, config: Any) -> AbstractContextManager[Any]:
        """The server's `Models`, as yet empty, for its `Config`."""
