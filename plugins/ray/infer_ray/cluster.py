"""What the commands see. Ray is not imported until one of them needs it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from infer.errors import InferError
from infer_ray.address import knock
from infer_ray.environment import prepare

if TYPE_CHECKING:
    from infer.cli.choice import ModelChoice
    from infer.deployment import Answerer, Deployment
    from infer_ray.site import Site
    from infer_server.config import Config
    from infer_server.service import Models


class RayCluster:
    name = "ray"

    def lack(self) -> str | None:
        is_installed = (spec := find_spec("ray")) and spec.origin  # A mere folder of that name has none.
        return None if is_installed else "--ray needs ray. Install it with: pip install 'infer-framework[ray]'"

    @contextmanager
    def answerer(self, deployment: Deployment, choice: ModelChoice) -> Iterator[tuple[Answerer, int]]:
        with self._connected(deployment, choice) as site:
            from infer_ray.answerer import answering

            with answering(site, choice) as answerer:
                yield answerer

    @contextmanager
    def models(self, deployment: Deployment, choice: ModelChoice, config: Config) -> Iterator[Models]:
        with self._connected(deployment, choice) as site:
            from infer_ray.models import PooledModels

            yield PooledModels(site, choice, config)

    def _connected(self, deployment: Deployment, choice: ModelChoice) -> AbstractContextManager[Site]:
        if lack := self.lack():
            raise InferError(lack)
        _check(deployment, choice)
        prepare(is_own=deployment.address == "local")
        from infer_ray.session import connected

        return connected(deployment, choice)


def _check(deployment: Deployment, choice: ModelChoice) -> None:
    """What can be refused before anything starts."""
    for backend in {each or choice.backend for each in deployment.replicas} - {"auto"}:
        choice.plugins.backends[backend]
    if deployment.address not in ("local", "auto"):
        knock(deployment.address)
