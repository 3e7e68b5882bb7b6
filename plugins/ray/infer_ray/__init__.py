"""`--ray`: replicas and pipeline stages on a Ray cluster.

In the command's process, `models` (for the server) or `batch` holds a `pool` for each model. The pool chooses a replica
by its `routing`, keeps each alive with a `supervisor`, and calls it through a `client`. On the nodes run the actors of
`replica` and `stages`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from infer import hookimpl

if TYPE_CHECKING:
    from infer.serving import Cluster


@hookimpl
def infer_clusters() -> list[Cluster]:
    from infer_ray.cluster import RayCluster

    return [RayCluster()]
