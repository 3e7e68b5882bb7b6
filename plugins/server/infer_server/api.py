"""What a plugin needs to add routes to `infer serve`. It is provisional, and docs/plugin-routes.md explains it.

This imports FastAPI, so import it from the module that defines the routes, and not from the plugin's entry point.
"""

from infer.serving import Delta
from infer_server.bodies import Body, GenerationBody, JsonObject
from infer_server.errors import ApiError, Json
from infer_server.protocols import GenerationGroup, LoadOverrides, LoadRequest, ModelStatus, Offer, Reply, Runner
from infer_server.request import ApiRequest, CurrentRequest, Writer, json_line, json_response, sse_event
from infer_server.routes.tokens import encode
from infer_server.routing import Router

__all__ = [
    "ApiError",
    "ApiRequest",
    "Body",
    "CurrentRequest",
    "Delta",
    "GenerationBody",
    "GenerationGroup",
    "Json",
    "JsonObject",
    "LoadOverrides",
    "LoadRequest",
    "ModelStatus",
    "Offer",
    "Reply",
    "Router",
    "Runner",
    "Writer",
    "encode",
    "json_line",
    "json_response",
    "sse_event",
]
