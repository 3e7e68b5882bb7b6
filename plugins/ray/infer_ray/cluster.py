"""The flags that choose Ray. `infer serve` and `infer batch` always import this, so it imports nothing heavy."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import click

from infer.errors import UsageError
from infer.serving import Flag
from infer_ray.deployment import RayDeployment, why_unavailable

_COUNT = re.compile(r"\s*(?:(?P<backend>[^\s=]+)=)?(?P<count>[1-9][0-9]{0,8})\s*")


class RayCluster:
    """What the plugin registers. It implements `infer.serving.Cluster`."""

    name = "ray"

    def lack(self) -> str | None:
        return why_unavailable()

    def options(self) -> list[click.Option]:
        flag = partial(Flag, section="Many machines")
        return [
            flag(
                ["--ray"], metavar="ADDRESS", help="Run on a Ray cluster: HOST:PORT, auto, or local to start one here."
            ),
            flag(
                ["--replicas"],
                metavar="N",
                help="Copies of the model, or so many for each backend, as in cuda=2,cpu=1. Default: 1.",
            ),
            flag(
                ["--stages"],
                metavar="N",
                type=click.IntRange(1, 1024),
                help="Processes that share the layers of each copy. Default: 1.",
            ),
        ]

    def deployment(self, values: Mapping[str, Any]) -> RayDeployment | None:
        if values["ray"] is None:
            for name in ("replicas", "stages"):
                if values[name] is not None:
                    raise UsageError(f"--{name} needs a cluster. Add --ray local, or --ray and the address of one.")
            return None
        backends = (None,) if values["replicas"] is None else _parse_replicas(values["replicas"])
        return RayDeployment(values["ray"], backends, values["stages"] or 1)


def _parse_replicas(text: str) -> tuple[str | None, ...]:
    """The backend of each replica, from text such as `2` or `cuda=2,cpu=1`."""
    from infer_server.cluster_api import MAX_REPLICAS

    matches = [_COUNT.fullmatch(part) for part in text.split(",")]
    counts = [(match["backend"], int(match["count"])) for match in matches if match]
    if len(counts) < len(matches) or sum(count for _, count in counts) > MAX_REPLICAS:
        advice = f"it should be a count from 1 to {MAX_REPLICAS}, or counts such as cuda=2,cpu=1"
        raise UsageError(f"--replicas cannot be {text!r:.200}: {advice}.")
    return tuple(backend for backend, count in counts for _ in range(count))
