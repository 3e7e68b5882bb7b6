"""The application: the routes, behind the guard."""

from __future__ import annotations

from typing import NoReturn

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException

from infer_server.config import Config
from infer_server.guard import Guard
from infer_server.metrics import Metrics
from infer_server.problems import Problem
from infer_server.routes import admin, chat, completions, embeddings, messages, page, responses, status, tokens
from infer_server.service import Models


def create_app(models: Models, config: Config) -> FastAPI:
    app, metrics = FastAPI(openapi_url=None, redirect_slashes=False), Metrics(models)
    app.state.models, app.state.config, app.state.metrics = models, config, metrics
    app.state.reported = set()
    for module in (chat, completions, responses, messages, embeddings, tokens, status, page):
        app.include_router(module.router)
    if config.model_dirs:
        app.include_router(admin.router)
    app.add_exception_handler(HTTPException, _no_route)
    app.add_middleware(Guard, config, metrics)
    return app


async def _no_route(request: Request, error: Exception) -> NoReturn:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    advice = "Admin routes need --admin." if path.startswith("/admin/") else "Check the method and the path."
    raise Problem(error.status_code, f"there is no route for {request.method} {path:.200}. {advice}")
