"""The setting `speculate` at load: what drafts for a model, and what that changes in the model's own program."""

from __future__ import annotations

import logging
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from infer.backend import DeviceInfo, DeviceLost
from infer.buffers import OutOfMemory
from infer.checkpoints.mapped import unchanged
from infer.compiler.lowering import LoweredGraph
from infer.engine.engine import Engine
from infer.errors import InferError
from infer.graph.draft_log import with_draft_logs
from infer.graph.ir import Graph, KvCache, inputs_of
from infer.model.quantize.at_load import converted
from infer.placement.fitting import FitResult, ModelFitter
from infer.placement.one_device import compile_on
from infer.plugins import Plugins
from infer.runtime.program import Program
from infer.settings import Settings
from infer.tracing import Source, TracedModel, find_head, named_head, trace

if TYPE_CHECKING:
    from infer.engine.draft_head import DraftHead, HeadSpeculator

log = logging.getLogger("infer")

_AMPLE_CONTEXT = 32_768
"""A head that nobody asked for may not leave the model with a shorter context than this."""


def draft_of(
    plugins: Plugins, model: TracedModel, settings: Settings, source: Source | None = None
) -> TracedModel | None:
    """The draft model or the multi-token head that the settings ask for. `source` is where the model came from."""
    choice = settings.speculate
    if choice in ("off", "ngram"):
        return None
    if choice == "auto":
        if settings.layer_split or settings.cpu_experts or settings.expert_cache:
            return None
        try:
            head = find_head(plugins, source or model.checkpoint.path, model, other_repos=False)
            return head and _as_set(plugins, head, settings)
        except InferError as error:
            _warn_of_unused_head(error)
            return None
    if choice == "mtp":
        head = find_head(plugins, source or model.checkpoint.path, model, other_repos=True)
        if head is None:
            raise InferError(_no_head(model))
        return _as_set(plugins, head, settings)
    try:
        head = named_head(plugins, choice, model)
        draft = _as_set(plugins, head, settings) if head else trace(plugins, choice, None)
    except InferError as error:
        raise InferError(f"speculate is auto, mtp, off, ngram or a draft model: {error}") from error
    if draft.graph.has_pooling or model.graph.has_pooling:
        raise InferError(
            f"{choice} cannot draft for {model.checkpoint.path}: both must write text. Turn speculate off."
        )
    return draft


def is_head(draft: TracedModel) -> bool:
    return draft.graph.hidden is not None


def start_program(
    plugins: Plugins, model: TracedModel, info: DeviceInfo, settings: Settings, draft: TracedModel | None
) -> tuple[Program, FitResult]:
    """Loads the model as its drafter needs it. What nobody asked for is left out unless there is room for it."""

    def start(graph: Graph, draft: TracedModel | None, *, is_optional: bool = False) -> tuple[Program, FitResult]:
        def announce(fit: FitResult) -> None:
            least = min(settings.context or model.config.context, _AMPLE_CONTEXT)
            if is_optional and (fit.is_offloaded or fit.has_smaller_chunk or fit.context < least):
                raise OutOfMemory("there is no room to spare")
            fit.announce(model.config.context)

        with closing(ModelFitter(plugins, replace(model, graph=graph), info, settings, draft)) as fitting:
            return fitting.start(announce)

    if draft and is_head(draft):
        from infer.graph.multi_token import target_graph

        graph = with_draft_logs(target_graph(model.graph, draft.graph))
        if settings.speculate != "auto":
            return start(graph, draft)
        try:
            return start(graph, draft, is_optional=True)
        except OutOfMemory:
            log.info("memory is short, so the multi-token head is not used. Set speculate to mtp to insist on it.")
        except DeviceLost:
            raise
        except InferError as error:
            started = start(model.graph, None)  # If this fails too, the fault is not the head's.
            _warn_of_unused_head(error)
            return started
        return start(model.graph, None)
    if draft or settings.speculate == "ngram":
        graph = with_draft_logs(model.graph)
        if graph is not model.graph:
            with suppress(OutOfMemory):  # Without logs, each draft takes a snapshot if there is memory for one.
                return start(graph, draft, is_optional=True)
    return start(model.graph, draft)


def head_speculator(plugins: Plugins, engine: Engine, settings: Settings, head: TracedModel) -> HeadSpeculator | None:
    """Loads a head beside the model that `start_program` has loaded, unless that has left it out."""
    from infer.engine.draft_head import HeadSpeculator

    if engine.program.graph.hidden is None:
        if settings.speculate == "auto":
            return None
        raise InferError("a multi-token head cannot draft for a model that runs in stages. Turn speculate off.")
    try:
        drafter = start_head(plugins, engine.local, settings, head)
    except InferError as error:
        if settings.speculate != "auto" or isinstance(error, DeviceLost):
            raise
        _warn_of_unused_head(error)
        return None
    has_gpu = any(device.info.is_remote for device in engine.local.partitioned.devices.values())
    return HeadSpeculator(drafter, is_batch_invariant=settings.deterministic or not has_gpu)


def start_head(plugins: Plugins, target: Program, settings: Settings, head: TracedModel) -> DraftHead:
    """It runs on the device of the output matrix, and borrows all that the target has there."""
    from infer.engine.draft_head import MOST_STREAMS, DraftHead
    from infer.graph.multi_token import drafting_graph

    lender = target.device_states[target.partitioned.placement.layer_devices[-1]]
    settings = settings.model_copy(update={"prefill_chunk": MOST_STREAMS})
    lowered = compile_on(plugins, lender.device, drafting_graph(head.graph), settings, vetted=True)
    if not _page_orders(lowered).items() <= _page_orders(lender.lowered).items():
        raise InferError(
            f"the multi-token head cannot read the model's KV cache on {lender.device.info.name}. "
            "Turn speculate off, or put the model's last layers on one device."
        )
    with ExitStack() as undo:
        with unchanged(head.checkpoint.tensors.values()):
            program = undo.enter_context(closing(Program([lowered], target, lender=lender)))
        undo.pop_all()
    return DraftHead(program)


def _page_orders(lowered: LoweredGraph) -> dict[KvCache, str]:
    body = lowered.body
    orders = ((node, body.planned(node, 1).candidate.page_order) for node in body.nodes)
    return {cache: order for node, order in orders for cache in inputs_of([node], KvCache)}


def _as_set(plugins: Plugins, head: TracedModel, settings: Settings) -> TracedModel:
    """The head with its own matrices in the format that the settings ask for."""
    if settings.quantize:
        head = converted(plugins, head, settings.quantize, settings.threads)
    if settings.kernel_path == "dequantize":
        head = converted(plugins, head, "F32" if settings.activations == "f32" else "F16", settings.threads)
    return head


def _no_head(model: TracedModel) -> str:
    if model.architecture.multi_token_head is None or model.graph.has_pooling:
        name = model.architecture.name
        return f"speculate is mtp, but this {name} model can have no multi-token head. Use ngram or off."
    return (
        f"speculate is mtp, but {model.checkpoint.path} has no multi-token head, and there is none beside it. "
        "Use a file that includes the head, name the head with --speculate, or use ngram or off."
    )


def _warn_of_unused_head(error: InferError) -> None:
    log.warning("the multi-token head is not used (set speculate to off to silence this): %s", error)
