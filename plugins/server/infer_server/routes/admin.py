"""Loading, unloading and scaling models. A client that hangs up interrupts none of it."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from pathlib import Path

from fastapi import APIRouter, Response
from pydantic import ConfigDict, Field

from infer.presets import is_file
from infer_server.bodies import Body, Shape
from infer_server.exchange import Current, json_response
from infer_server.problems import Json, Problem
from infer_server.routes.status import card
from infer_server.service import MAX_REPLICAS, Loading, Variant, name_of

router = APIRouter(prefix="/admin/models")


class AdminBody(Body):
    """Only this server has these routes, so an unknown field is a slip."""

    model_config = ConfigDict(extra="forbid")


class UnloadBody(AdminBody):
    model: str


class VariantBody(Shape):
    model_config = ConfigDict(extra="forbid")

    backend: str | None = None
    preset: str | None = None
    settings: Json = Field({})


class LoadBody(AdminBody, VariantBody):
    model: str
    name: str | None = Field(None, min_length=1, max_length=200)
    replicas: int | None = Field(None, ge=1, le=MAX_REPLICAS)


class ScaleBody(AdminBody):
    model: str
    replicas: int | None = Field(None, ge=1, le=MAX_REPLICAS)
    add: VariantBody | None = None
    remove: int | None = None


@router.post("/load")
async def load(exchange: Current) -> Response:
    body = await exchange.read(LoadBody)
    folders = exchange.config.model_dirs
    path = _inside(folders, body.model)
    loading = Loading(body.name or name_of(path), path, _variant(folders, body), body.replicas)
    await asyncio.shield(exchange.models.load(loading))
    return json_response(card(exchange.find(loading.name)))


@router.post("/unload")
async def unload(exchange: Current) -> Response:
    body = await exchange.read(UnloadBody)
    await asyncio.shield(exchange.models.unload(body.model))
    return json_response({"id": body.model, "object": "model", "deleted": True})


@router.post("/scale")
async def scale(exchange: Current) -> Response:
    body = await exchange.read(ScaleBody)
    replicas = exchange.models.replicas(body.model)
    match body.replicas, body.add, body.remove:
        case int(count), None, None:
            change = replicas.resize(count)
        case None, VariantBody() as given, None:
            change = replicas.add(_variant(exchange.config.model_dirs, given))
        case None, None, int(id):
            change = replicas.remove(id)
        case _:
            raise Problem(400, "give one of replicas, add and remove.")
    await asyncio.shield(change)
    return json_response(card(exchange.find(body.model)))


def _variant(folders: Sequence[Path], body: VariantBody) -> Variant:
    settings = dict(body.settings)
    for name, words in (("mmproj", ()), ("speculate", ("off", "ngram"))):  # The settings that name files.
        if isinstance(given := settings.get(name), str) and given not in words:
            settings[name] = str(_inside(folders, given))
    if body.preset and is_file(body.preset):  # A file could name others, outside the folders.
        raise Problem(400, "preset takes a name here, not a file. Put the file among the server's own presets.")
    return Variant(body.backend, body.preset, settings)


def _inside(folders: Sequence[Path], given: str) -> Path:
    """What a path leads to, links and all. The answer says nothing of what exists outside the folders."""
    try:
        paths = [(folder / given).resolve() for folder in folders]
        allowed = [path for path in paths if any(map(path.is_relative_to, folders))]
        found = [path for path in allowed if path.exists()]
    except (OSError, RuntimeError, ValueError):
        raise Problem(400, f"{given!r:.200} is not a usable path. Check it.") from None
    if not allowed:
        raise Problem(403, f"{given!r:.200} is outside the server's model folders. Move it into one.")
    if not found:
        raise Problem(404, f"the server's model folders have no {given!r:.200}. Check the path.", "model_not_found")
    return found[0]
