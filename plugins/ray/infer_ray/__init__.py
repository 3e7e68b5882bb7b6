"""`--ray`: replicas and pipeline stages on a Ray cluster.

in the command:  models or answerer ─▶ pool (routing) ─▶ member ─▶ link
on the nodes:                                                      ╰─▶ replica ─▶ stages
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from infer.hookspecs import hookimpl

if TYPE_CHECKING:
    from infer.deployment import Cluster


@hookimpl
def infer_clusters() -> list[Cluster]:
    from infer_ray.cluster import RayCluster

    return [RayCluster()]
