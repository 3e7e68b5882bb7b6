"""The CPUs and GPUs of a cluster."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray._private.state import available_resources_per_node

from infer import InferError
from infer.serving import ModelChoice, read_split
from infer_ray.deployment import RayDeployment
from infer_ray.devices import uses_gpu
from infer_ray.sizing import even_share
from infer_ray.spec import ReplicaSpec, portable_settings, portable_source


class ResourceShortage(InferError):
    """The cluster has too few CPUs or GPUs free."""


class ClusterResources:
    """Knows what the connected cluster has free, and decides what each replica reserves of that."""

    def __init__(self, deployment: RayDeployment) -> None:
        self.deployment = deployment
        self._is_local = deployment.address == "local"
        self.placement_timeout = 3 if self._is_local else 30
        """How many seconds a new replica waits for resources. No node ever joins a local cluster."""

    def replica_specs(
        self, choices: Sequence[ModelChoice], *, keep_half_free: bool, cpus: int | None = None
    ) -> list[ReplicaSpec]:
        """A spec for each choice.

        A replica with no setting of threads gets one CPU if it has a GPU. Otherwise it gets `cpus`, or by default an
        even share of those that are free.
        """
        choices = [choice.resolved() for choice in choices]  # A node may not know the names of this machine.
        stages = self.deployment.stages
        all_settings = [portable_settings(choice) for choice in choices]
        backends = [_device_backends(choice, settings) for choice, settings in zip(choices, all_settings, strict=True)]
        has_gpus = ray.cluster_resources().get("GPU", 0) > 0
        gpu_backends = {name for name in set().union(*backends) if uses_gpu(choices[0].plugins, name) and has_gpus}
        gpu_counts = [sum(name in gpu_backends for name in names) for names in backends]
        if cpus is None:
            # On each node, a CPU is set aside for each GPU that these replicas may take there.
            nodes = available_resources_per_node().values()
            free = [int(node.get("CPU", 0) - min(node.get("GPU", 0), sum(gpu_counts) * stages)) for node in nodes]
            cpus = even_share(free, gpu_counts.count(0) * stages * (2 if keep_half_free else 1))
        return [
            ReplicaSpec(
                source=portable_source(choice.source()),
                backend=choice.backend,
                arch=choice.arch,
                settings=settings,
                stages=stages,
                cpus=settings.get("threads") or (1 if gpus else cpus),
                gpus=gpus,
                defaults=choice.defaults,
            )
            for choice, settings, gpus in zip(choices, all_settings, gpu_counts, strict=True)
        ]

    def shortage(self, model_name: str, spec: ReplicaSpec) -> ResourceShortage:
        """The error for a replica that could not be placed."""
        total = ray.cluster_resources()
        free = ray.available_resources()
        kinds = ("CPU", "GPU") if spec.gpus else ("CPU",)
        has = " and ".join(f"{free.get(kind, 0):.0f} of its {total.get(kind, 0):.0f} {kind}s" for kind in kinds)
        reason = f"it needs {spec.describe_needs()}, and the cluster has {has} free"
        advice = f"Use fewer replicas, stages or threads{'' if self._is_local else ', or add a node'}."
        return ResourceShortage(f"there is no room for a replica of {model_name}: {reason}. {advice}")


def _device_backends(choice: ModelChoice, settings: Mapping[str, Any]) -> list[str]:
    """The backend of each device that a replica uses."""
    split = settings.get("layer_split")
    return [share.backend for share in read_split(split)] if split else [choice.backend]
