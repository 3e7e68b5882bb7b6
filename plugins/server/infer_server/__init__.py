"""`infer serve`: models behind OpenAI's and Anthropic's HTTP APIs.

A request passes the `guard` (host, key, size) and reaches one of the `routes`. The route uses an `ApiRequest` to lease
a model from the `registry`, and a `runner` does the model's work on threads. Routes know models only by `protocols`.
A server with several offers has the registry of `on_demand`, which loads and unloads them as `residency` decides.

Two modules are published: `api` for plugins that add routes, and `cluster_api` for those that run models elsewhere.
"""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from infer import hookimpl

if TYPE_CHECKING:
    import click

_ROUTE_MODULES = (
    *("admin", "chat", "completions", "embeddings", "infill", "messages"),
    *("page", "rerank", "responses", "status", "tokens"),
)


@dataclass(frozen=True)
class _ModuleRoutes:
    """The routes of one module of `infer_server.routes`, which is imported only when a server starts."""

    module: str

    @property
    def name(self) -> str:
        return f"server.{self.module}"

    def router(self) -> Any:
        return importlib.import_module(f"infer_server.routes.{self.module}").router


@hookimpl
def infer_commands() -> list[click.Command]:
    from infer_server.command import serve

    return [serve]


@hookimpl
def infer_routes() -> list[_ModuleRoutes]:
    return [_ModuleRoutes(module) for module in _ROUTE_MODULES]
