"""What a plugin needs to add routes to `infer serve`. It is provisional, and docs/plugin-routes.md explains it.

This imports FastAPI, so import it from the module that defines the routes, and not from the plugin's entry point.
"""

from infer.serving import Delta
from infer_server.bodies import Body, GenerationBody, Ignored, Items, JsonObject, Stops
from infer_server.errors import ApiError, Json
from infer_server.protocols import GenerationGroup, LoadOverrides, LoadRequest, ModelStatus, Offer, Reply, Runner
from infer_server.request import ApiRequest, CurrentRequest, Writer, json_line, json_response, new_id, sse_event
from infer_server.routes.choices import Effort, finite_logprob
from infer_server.routes.conversation import ANY_OBJECT, effort_variables, image_part, text_part, tool, tool_call
from infer_server.routes.embeddings import embed_texts
from infer_server.routes.tokens import encode
from infer_server.routing import Router

__all__ = [
    "ANY_OBJECT",
    "ApiError",
    "ApiRequest",
    "Body",
    "CurrentRequest",
    "Delta",
    "Effort",
    "GenerationBody",
    "GenerationGroup",
    "Ignored",
    "Items",
    "Json",
    "JsonObject",
    "LoadOverrides",
    "LoadRequest",
    "ModelStatus",
    "Offer",
    "Reply",
    "Router",
    "Runner",
    "Stops",
    "Writer",
    "effort_variables",
    "embed_texts",
    "encode",
    "finite_logprob",
    "image_part",
    "json_line",
    "json_response",
    "new_id",
    "sse_event",
    "text_part",
    "tool",
    "tool_call",
]
