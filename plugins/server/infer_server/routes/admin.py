"""Loading, unloading and scaling models. A client that hangs up interrupts none of it."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from pathlib import Path

from fastapi import Response
from pydantic import ConfigDict, Field

from infer.serving import is_file
from infer_server.bodies import Body, JsonObject
from infer_server.errors import ApiError, Json
from infer_server.protocols import MAX_REPLICAS, LoadOverrides, LoadRequest, default_name
from infer_server.request import CurrentRequest, json_response
from infer_server.routes.status import card_of
from infer_server.routing import Router

router = Router(prefix="/admin/models", admin=True)


class AdminBody(Body):
    """The body of an admin route. No other server has these, so an unknown field is a mistake and is refused."""

    model_config = ConfigDict(extra="forbid")


class UnloadBody(AdminBody):
    """Names the model to unload."""

    model: str


class OverridesBody(JsonObject):
    """How to load a model or a replica, where that differs from the command line."""

    model_config = ConfigDict(extra="forbid")

    backend: str | None = None
    preset: str | None = None
    settings: Json = Field({})


class LoadBody(AdminBody, OverridesBody):
    """Asks to load a model. `model` is a path in one of the server's model folders."""

    model: str
    name: str | None = Field(None, min_length=1, max_length=200)
    replicas: int | None = Field(None, ge=1, le=MAX_REPLICAS)
    base: str | None = None
    """For an adapter, the name of the loaded model whose weights it shares."""


class ScaleBody(AdminBody):
    """Asks for one change to a model's replicas: a new count, one more, or the removal of one by its id."""

    model: str
    replicas: int | None = Field(None, ge=1, le=MAX_REPLICAS)
    add: OverridesBody | None = None
    remove: int | None = None


@router.post("/load")
async def load(request: CurrentRequest) -> Response:
    body = await request.read(LoadBody)
    folders = request.config.model_dirs
    path = _resolve_inside(folders, body.model)
    name = body.name or default_name(path)
    load_request = LoadRequest(name, path, _overrides(folders, body), body.replicas, body.base)
    await asyncio.shield(request.models.load(load_request))
    return json_response(await card_of(request.models, load_request.name))


@router.post("/unload")
async def unload(request: CurrentRequest) -> Response:
    body = await request.read(UnloadBody)
    await asyncio.shield(request.models.unload(body.model))
    return json_response({"id": body.model, "object": "model", "deleted": True})


@router.post("/scale")
async def scale(request: CurrentRequest) -> Response:
    body = await request.read(ScaleBody)
    replicas = request.models.replicas(body.model)
    match body.replicas, body.add, body.remove:
        case int(count), None, None:
            change = replicas.resize(count)
        case None, OverridesBody() as given, None:
            change = replicas.add(_overrides(request.config.model_dirs, given))
        case None, None, int(id):
            change = replicas.remove(id)
        case _:
            raise ApiError(400, "give one of replicas, add and remove.")
    await asyncio.shield(change)
    return json_response(await card_of(request.models, body.model))


def _overrides(folders: Sequence[Path], body: OverridesBody) -> LoadOverrides:
    settings = dict(body.settings)
    if "chat_template" in settings:  # It could name any file.
        message = "chat_template cannot be set over HTTP. Use --chat-template, or a short name."
        raise ApiError(400, message, param="settings")
    for name, keywords in (
        ("mmproj", ()),
        ("lora", ()),
        ("speculate", ("auto", "mtp", "off", "ngram")),
    ):  # The settings that name files.
        given = settings.get(name)
        if isinstance(given, str) and given not in keywords:
            settings[name] = str(_resolve_inside(folders, given))
    if body.preset and is_file(body.preset):  # A file could name others, outside the folders.
        raise ApiError(400, "preset takes a name here, not a file. Put the file among the server's own presets.")
    return LoadOverrides(body.backend, body.preset, settings)


def _resolve_inside(folders: Sequence[Path], given: str) -> Path:
    """Follow a path, links and all, within the folders. An error says nothing of what exists outside them."""
    try:
        paths = [(folder / given).resolve() for folder in folders]
        allowed = [path for path in paths if any(map(path.is_relative_to, folders))]
        found = [path for path in allowed if path.exists()]
    except (OSError, RuntimeError, ValueError):
        raise ApiError(400, f"{given!r:.200} is not a usable path. Check it.") from None
    if not allowed:
        raise ApiError(403, f"{given!r:.200} is outside the server's model folders. Move it into one.")
    if not found:
        raise ApiError(404, f"the server's model folders have no {given!r:.200}. Check the path.", "model_not_found")
    return found[0]
