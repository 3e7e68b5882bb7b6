"""What `infer batch` and `infer serve` ask of a plugin that runs models in other processes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import click

    from infer.engine.generation import Completion


class TextGenerator(Protocol):
    """A `Model`, or replicas of one that stand in for it. It is called from several threads."""

    def generate(self, prompt: str | Sequence[int], **options: Any) -> Completion: ...

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Completion: ...


class Deployment(Protocol):
    """Runs the model of a `ModelChoice` on a cluster. Its contexts are entered on the main thread."""

    def for_batch(self, choice: Any) -> AbstractContextManager[tuple[TextGenerator, int]]:
        """Load the replicas. Gives them, and how many requests they run at once."""

    def for_server(self, choice: Any, config: Any) -> AbstractContextManager[Any]:
        """Gives the server's `ModelRegistry` for its `Config`, with no model loaded yet."""


class Cluster(Protocol):
    """A way to run models in other processes, with the flags that choose it."""

    @property
    def name(self) -> str: ...

    def lack(self) -> str | None:
        """Why it cannot be used here and what to do, or None if it can."""

    def options(self) -> Sequence[click.Option]:
        """The flags that it adds to `infer batch` and `infer serve`."""

    def deployment(self, values: Mapping[str, Any]) -> Deployment | None:
        """What the values of those flags ask for, or None if they do not choose this cluster."""
