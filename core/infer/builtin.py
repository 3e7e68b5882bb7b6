"""What the core itself registers, through the same hooks as any plugin."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from infer.hookspecs import hookimpl

if TYPE_CHECKING:
    from infer.checkpoints import CheckpointReader
    from infer.compiler.passes import GraphPass
    from infer.engine.logits_processor import LogitsProcessor
    from infer.formats import Format
    from infer.model_stores import ModelStore
    from infer.ops.cases import Case


@hookimpl
def infer_checkpoint_readers() -> list[CheckpointReader]:
    from infer.checkpoints.gguf import GGUFReader
    from infer.checkpoints.huggingface import HuggingFaceReader

    return [GGUFReader(), HuggingFaceReader()]


@hookimpl
def infer_model_stores() -> list[ModelStore]:
    from infer.library.hub_store import HubStore
    from infer.library.short_names import ShortNames

    return [HubStore(), ShortNames()]


@hookimpl
def infer_ops(formats: Sequence[Format]) -> list[Case]:
    from infer.conformance.cases import format_cases, mixed_cases, plain_cases
    from infer.conformance.latent_cases import latent_cases

    of_formats = (case for format in formats for case in format_cases(format))
    return [*plain_cases(), *mixed_cases(formats), *latent_cases(formats), *of_formats]


@hookimpl
def infer_graph_passes() -> list[GraphPass]:
    from infer.compiler.fusion import FUSIONS

    return list(FUSIONS)


@hookimpl
def infer_logits_processors() -> list[LogitsProcessor]:
    from infer.engine.published_settings import PROCESSORS

    return list(PROCESSORS)
