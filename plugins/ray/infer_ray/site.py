"""The cluster that a command is connected to: what it has free, and what each replica should ask of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray._private.state import available_resources_per_node

from infer.cli.choice import ModelChoice
from infer.errors import InferError
from infer.settings import read_split
from infer_ray.deployment import RayDeployment
from infer_ray.devices import uses_gpu
from infer_ray.recipe import Recipe, anchored, settings_of
from infer_ray.sizing import even_share


class NoRoom(InferError):
    """The cluster has too few CPUs or GPUs free."""


class Site:
    def __init__(self, deployment: RayDeployment) -> None:
        self.deployment, self._is_local = deployment, deployment.address == "local"
        self.patience = 3 if self._is_local else 30
        """Seconds that a new replica waits for room. No node joins a local cluster."""

    def recipes(self, choices: Sequence[ModelChoice], *, leaves_room: bool, share: int | None = None) -> list[Recipe]:
        """Those that name no threads get one CPU beside a GPU, and otherwise `share`, or divide what is free."""
        stages, has_gpus = self.deployment.stages, ray.cluster_resources().get("GPU", 0) > 0
        settings = [settings_of(choice) for choice in choices]
        backends = [_backends(choice, own) for choice, own in zip(choices, settings, strict=True)]
        wanting = {name for name in set().union(*backends) if uses_gpu(choices[0].plugins, name) and has_gpus}
        gpus = [sum(name in wanting for name in names) for names in backends]
        if share is None:
            nodes = available_resources_per_node().values()
            free = [int(node.get("CPU", 0) - min(node.get("GPU", 0), sum(gpus) * stages)) for node in nodes]
            share = even_share(free, gpus.count(0) * stages * (2 if leaves_room else 1))
        return [
            Recipe(anchored(each.source()), each.backend, each.arch, own, stages, _cpus(own, gpu, share), gpu)
            for each, own, gpu in zip(choices, settings, gpus, strict=True)
        ]

    def no_room(self, name: str, recipe: Recipe) -> NoRoom:
        whole, free = ray.cluster_resources(), ray.available_resources()
        kinds = ("CPU", "GPU") if recipe.gpus else ("CPU",)
        has = " and ".join(f"{free.get(kind, 0):.0f} of its {whole.get(kind, 0):.0f} {kind}s" for kind in kinds)
        facts = f"it needs {recipe.needs}, and the cluster has {has} free"
        advice = f"Use fewer replicas, stages or threads{'' if self._is_local else ', or add a node'}."
        return NoRoom(f"there is no room for a replica of {name}: {facts}. {advice}")


def _backends(choice: ModelChoice, settings: Mapping[str, Any]) -> list[str]:
    """That of each device."""
    split = settings.get("layer_split")
    return [share.backend for share in read_split(split)] if split else [choice.backend]


def _cpus(settings: Mapping[str, int], gpus: int, share: int) -> int:
    return settings.get("threads") or (1 if gpus else share)
