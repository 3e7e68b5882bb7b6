"""What a plugin that serves models needs from the core, besides what `infer` publishes. It is provisional.

Each name is imported on first use, since `infer --help` imports the plugins' commands and must stay quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from infer.cli.choice import ModelChoice
    from infer.cli.help import DeployableCommand, Flag
    from infer.cli.output import note
    from infer.deployment import Cluster, Deployment
    from infer.engine.batcher import Load
    from infer.engine.job import Timings
    from infer.engine.stream import Stream
    from infer.errors import NoTokenizer, PromptTooLong, format_bytes
    from infer.host import release_free_memory
    from infer.library import Defaults, Library, LibraryModel, PullProgress, UnknownModel, find_among
    from infer.model.allowance import Allowance, SharedMemory
    from infer.model.loading import load_with
    from infer.model.lora.finding import adapter_at
    from infer.model.pipeline import load_stages
    from infer.model.pipeline_stage import PipelineStage
    from infer.model.pooling_inputs import PoolingInput, PoolingRequest
    from infer.model.summary import ModelSummary, summarize
    from infer.model.vision.data_urls import is_inline
    from infer.model.vision.images import ImageError, ImageTooLarge, checked_header, read_file
    from infer.plugins import Plugins
    from infer.preset_search import resolve_settings
    from infer.presets import is_file
    from infer.settings import Bytes, explain, read_split
    from infer.text.chat import checked_variables
    from infer.text.infill_reader import Infill
    from infer.text.reply import Delta, PartialCall
    from infer.text.unicode import well_formed

__all__ = [
    "Allowance",
    "Bytes",
    "Cluster",
    "Defaults",
    "Delta",
    "DeployableCommand",
    "Deployment",
    "Flag",
    "ImageError",
    "ImageTooLarge",
    "Infill",
    "Library",
    "LibraryModel",
    "Load",
    "ModelChoice",
    "ModelSummary",
    "NoTokenizer",
    "PartialCall",
    "PipelineStage",
    "Plugins",
    "PoolingInput",
    "PoolingRequest",
    "PromptTooLong",
    "PullProgress",
    "SharedMemory",
    "Stream",
    "Timings",
    "UnknownModel",
    "adapter_at",
    "checked_header",
    "checked_variables",
    "explain",
    "find_among",
    "format_bytes",
    "is_file",
    "is_inline",
    "load_stages",
    "load_with",
    "note",
    "read_file",
    "read_split",
    "release_free_memory",
    "resolve_settings",
    "summarize",
    "well_formed",
]  # fmt: skip

_NAMES_BY_MODULE = {
    "infer.cli.choice": ["ModelChoice"],
    "infer.cli.help": ["DeployableCommand", "Flag"],
    "infer.cli.output": ["note"],
    "infer.deployment": ["Cluster", "Deployment"],
    "infer.engine.batcher": ["Load"],
    "infer.engine.job": ["Timings"],
    "infer.engine.stream": ["Stream"],
    "infer.errors": ["NoTokenizer", "PromptTooLong", "format_bytes"],
    "infer.host": ["release_free_memory"],
    "infer.library": ["Defaults", "Library", "LibraryModel", "PullProgress", "UnknownModel", "find_among"],
    "infer.model.allowance": ["Allowance", "SharedMemory"],
    "infer.model.loading": ["load_with"],
    "infer.model.lora.finding": ["adapter_at"],
    "infer.model.pipeline": ["load_stages"],
    "infer.model.pipeline_stage": ["PipelineStage"],
    "infer.model.pooling_inputs": ["PoolingInput", "PoolingRequest"],
    "infer.model.summary": ["ModelSummary", "summarize"],
    "infer.model.vision.data_urls": ["is_inline"],
    "infer.model.vision.images": ["ImageError", "ImageTooLarge", "checked_header", "read_file"],
    "infer.plugins": ["Plugins"],
    "infer.preset_search": ["resolve_settings"],
    "infer.presets": ["is_file"],
    "infer.settings": ["Bytes", "explain", "read_split"],
    "infer.text.chat": ["checked_variables"],
    "infer.text.infill_reader": ["Infill"],
    "infer.text.reply": ["Delta", "PartialCall"],
    "infer.text.unicode": ["well_formed"],
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'infer.serving' has no attribute {name!r}")
