"""The application: the plugins' routes, behind the guard."""

from __future__ import annotations

import logging
from typing import NoReturn

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from infer_server.config import Config
from infer_server.errors import ApiError
from infer_server.guard import Guard
from infer_server.metrics import Metrics
from infer_server.origins import AllowedOrigins
from infer_server.protocols import ModelManager
from infer_server.response_store import ResponseStore
from infer_server.routing import RouteTable

log = logging.getLogger("infer")


def create_app(models: ModelManager, config: Config, table: RouteTable) -> FastAPI:
    if not config.api_key and AllowedOrigins(config.origins).allows_any_site:
        log.warning("any web page that you visit can use the server. Set --api-key, or name each --allow-origin.")
    metrics = Metrics(models)
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.models = models
    app.state.config = config
    app.state.metrics = metrics
    app.state.responses = ResponseStore(config.response_store)
    app.state.logged_as_ignored = set()
    app.router.routes.extend(table.routes)
    # FastAPI's own errors are raised again as ours, so that the guard writes them in the form of their API.
    app.add_exception_handler(HTTPException, _raise_http_error)
    app.add_exception_handler(RequestValidationError, _raise_invalid_parameter)
    app.add_middleware(Guard, config, metrics, table)
    return app


async def _raise_http_error(request: Request, error: Exception) -> NoReturn:
    assert isinstance(error, HTTPException)
    if request.method in getattr(request.scope.get("route"), "methods", ()):  # A route was found, and has raised it.
        raise ApiError(error.status_code, str(error.detail))
    path = request.scope["path"]
    advice = "Admin routes need --admin." if path.startswith("/admin/") else "Check the method and the path."
    raise ApiError(error.status_code, f"there is no route for {request.method} {path:.200}. {advice}")


async def _raise_invalid_parameter(request: Request, error: Exception) -> NoReturn:
    assert isinstance(error, RequestValidationError)
    finding = error.errors()[0]
    name = str(finding["loc"][-1])[:200]
    raise ApiError(400, f"{name} is not valid: {finding['msg']}.", param=name)
