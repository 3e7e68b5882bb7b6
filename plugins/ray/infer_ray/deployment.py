"""Starts what the flags have asked for. Ray is imported only once its settings are in the environment."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING

from infer import InferError

if TYPE_CHECKING:
    from infer.serving import ModelChoice
    from infer_ray.batch import BlockingPool
    from infer_ray.models import PooledModels
    from infer_ray.resources import ClusterResources
    from infer_server.cluster_api import Config


@dataclass(frozen=True)
class RayDeployment:
    """The values of `--ray`, `--replicas` and `--stages`. It implements `infer.serving.Deployment`."""

    address: str
    """The cluster's address, or `local` for a cluster that lives as long as the command."""
    replica_backends: tuple[str | None, ...]
    """The backend of each replica. None stands for the one that was chosen with the model."""
    stages: int
    """How many processes share the layers of each replica."""

    def backends(self, choice: ModelChoice) -> list[str]:
        return [backend or choice.backend for backend in self.replica_backends]

    @contextmanager
    def for_batch(self, choice: ModelChoice) -> Iterator[tuple[BlockingPool, int]]:
        with self._connect(choice) as resources:
            from infer_ray.batch import blocking_pool

            with blocking_pool(resources, choice) as pool_and_sequences:
                yield pool_and_sequences

    @contextmanager
    def for_server(self, choice: ModelChoice, config: Config) -> Iterator[PooledModels]:
        with self._connect(choice) as resources:
            from infer_ray.models import PooledModels

            yield PooledModels(resources, choice, config)

    def _connect(self, choice: ModelChoice) -> AbstractContextManager[ClusterResources]:
        """Refuse what can be refused before anything starts, and then join the cluster."""
        from infer_ray.address import check_reachable
        from infer_ray.environment import prepare

        reason = why_unavailable()
        if reason:
            raise InferError(reason)
        for backend in set(self.backends(choice)) - {"auto"}:
            choice.plugins.backends[backend]  # The look-up refuses an unknown name.
        if self.address not in ("local", "auto"):
            check_reachable(self.address)
        prepare(is_own=self.address == "local")
        from infer_ray.session import connected

        return connected(self, choice)


def why_unavailable() -> str | None:
    spec = find_spec("ray")
    if spec and spec.origin:  # A mere folder of that name has no origin.
        return None
    return "--ray needs ray. Install it with: pip install 'infer-framework[ray]'"
