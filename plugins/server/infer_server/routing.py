"""Gathers the routes of all plugins into one table, whose order does not depend on that of the plugins."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter
from fastapi.routing import APIRoute

from infer import InferError
from infer.serving import Plugins
from infer_server.config import Config
from infer_server.errors import ApiError, Json

log = logging.getLogger("infer")

ErrorFormat = Callable[[ApiError], Json]

_PARAMETER = re.compile(r"\{[^}]*\}")


class Router(APIRouter):
    """An `APIRouter` whose routes can have their own form of errors, exist only under `--admin`, or need no key."""

    def __init__(
        self,
        *,
        error_format: ErrorFormat | None = None,
        admin: bool = False,
        open_paths: Collection[str] = (),
        **options: Any,
    ) -> None:
        """`error_format` gives the body of any failure at these paths, also of a refusal by the guard.

        This router's routes at `open_paths`, which are spelled as in those routes, answer without the API key.
        """
        super().__init__(**options)
        self.error_format = error_format
        self.admin = admin
        self.open_paths = open_paths


@dataclass(frozen=True)
class _Entry:
    """A route, with the name and the package of its set, the form of its errors, and whether it needs no key."""

    route: APIRoute
    owner: str
    error_format: ErrorFormat | None
    is_open: bool


class RouteTable:
    """The routes that `infer_routes` gives. Making one raises InferError if two plugins claim a method and path."""

    def __init__(self, plugins: Plugins, config: Config) -> None:
        entries: list[_Entry] = []
        for name in plugins.routes.names:
            route_set = plugins.routes[name]
            owner = f"{name!r} of {type(route_set).__module__.partition('.')[0]}"
            try:
                entries += _entries_of(route_set.router(), owner, config)
            except Exception as error:  # A broken plugin breaks nothing else.
                log.warning("the routes %s are left out: %s: %s", owner, type(error).__name__, error)
        _refuse_conflicts(entries)
        self._entries = sorted(entries, key=lambda entry: _precedence(entry.route.path))

    @property
    def routes(self) -> list[APIRoute]:
        """The routes in the order in which a request's path is tried against them."""
        return [entry.route for entry in self._entries]

    def error_format(self, method: str, path: str) -> ErrorFormat | None:
        """The format that the route for a request has asked for. With a wrong method, the path alone decides."""
        entry = self._nearest(method, path)
        return entry.error_format if entry else None

    def declared_path(self, method: str, path: str) -> str | None:
        """A request's path as its route spells it, with the names of parameters in place of their values."""
        entry = self._nearest(method, path)
        return entry.route.path if entry else None

    def is_open(self, method: str, path: str) -> bool:
        """Whether the route that would answer a request needs no key. Other plugins may have routes at its path."""
        for entry in self._entries:
            if method in (entry.route.methods or ()) and entry.route.path_regex.match(path):
                return entry.is_open
        return False

    def _nearest(self, method: str, path: str) -> _Entry | None:
        at_path = [entry for entry in self._entries if entry.route.path_regex.match(path)]
        candidates = [entry for entry in at_path if method in (entry.route.methods or ())] or at_path
        return candidates[0] if candidates else None


def _entries_of(router: APIRouter, owner: str, config: Config) -> list[_Entry]:
    error_format = None
    open_paths: set[str] = set()
    if isinstance(router, Router):
        if router.admin and not config.model_dirs:
            return []
        error_format = router.error_format
        open_paths = set(router.open_paths)
    entries = []
    for route in router.routes:
        if not isinstance(route, APIRoute):  # Its paths could not be checked for conflicts.
            raise TypeError("a router may have only HTTP routes, and no mount, WebSocket or further router.")
        entries.append(_Entry(route, owner, error_format, route.path in open_paths))
    return entries


def _refuse_conflicts(entries: list[_Entry]) -> None:
    owners: dict[tuple[str, str], str] = {}
    for entry in entries:
        pattern = _PARAMETER.sub("{}", entry.route.path)
        for method in sorted(entry.route.methods or ()):
            first = owners.setdefault((method, pattern), entry.owner)
            if first != entry.owner:
                raise InferError(
                    f"{method} {entry.route.path} is claimed by the routes {first} and {entry.owner}. "
                    "Uninstall one of these plugins."
                )


def _precedence(path: str) -> list[int]:
    """Sorts paths from the left: a fixed segment, a parameter, a parameter that spans segments, and the path's end."""
    ranks = [2 if ":path}" in segment else 1 if "{" in segment else 0 for segment in path.split("/")]
    return [*ranks, 3]
