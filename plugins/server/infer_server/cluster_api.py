"""What a plugin needs to run the server's models in other processes. It is provisional.

Such a plugin subclasses `ModelRegistry`, and uses a `LocalRunner` in each process that holds a model. Nothing here
imports FastAPI or uvicorn, so `infer batch` can use the plugin without the extra `server`.
"""

from infer_server.config import Config
from infer_server.errors import ApiError
from infer_server.local import warm_up
from infer_server.output_queue import OutputQueue
from infer_server.protocols import (
    MAX_REPLICAS,
    GenerationRequest,
    LoadOverrides,
    LoadRequest,
    Messages,
    ModelStatus,
    Output,
    Process,
    ReplicaState,
    ReplicaStatus,
    Text,
    default_name,
)
from infer_server.registry import ModelRegistry, with_overrides
from infer_server.runner import LocalGroup, LocalRunner

__all__ = [
    "MAX_REPLICAS",
    "ApiError",
    "Config",
    "GenerationRequest",
    "LoadOverrides",
    "LoadRequest",
    "LocalGroup",
    "LocalRunner",
    "Messages",
    "ModelRegistry",
    "ModelStatus",
    "Output",
    "OutputQueue",
    "Process",
    "ReplicaState",
    "ReplicaStatus",
    "Text",
    "default_name",
    "warm_up",
    "with_overrides",
]
