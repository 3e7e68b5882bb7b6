"""Adapters over one copy of a loaded model. Each is one more program, which borrows the weights and the KV cache.

One scheduler runs the requests of all of them, and each of its steps is one adapter's.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Hashable
from contextlib import ExitStack, closing
from dataclasses import replace

from infer.buffers import OutOfMemory
from infer.checkpoints import StoredTensor
from infer.checkpoints.lora import Adapter
from infer.checkpoints.mapped import unchanged
from infer.compiler.lowering import LoweredGraph
from infer.compiler.weight_splitting import multiplied_weights
from infer.engine.batcher import Batcher
from infer.errors import InferError, format_bytes
from infer.graph.draft_log import with_draft_logs
from infer.graph.ir import Graph, Input, KvCache, Node, State, Weight, inputs_of
from infer.graph.multi_token import target_graph
from infer.model.lora.applying import adapted, matcher_for
from infer.placement.budget import MemoryBudget, MemoryEstimate, context_in_memory
from infer.placement.one_device import compile_on
from infer.plugins import Plugins
from infer.runtime.device_state import DeviceState
from infer.runtime.program import Program
from infer.tracing import TracedModel

log = logging.getLogger("infer")


def adapted_for_sharing(plugins: Plugins, model: TracedModel, adapter: Adapter) -> TracedModel:
    """The model with this adapter in the place of any that it has. One that changes more than a program is refused."""
    base = model.base or model
    traced = adapted(plugins, base, adapter)
    if traced.config.vocab != model.config.vocab:
        raise _cannot_share(adapter, "its vocabulary has another size")
    adapters = [each for each in (adapter, model.adapter) if each]
    if base.architecture.vision and any(matcher_for(plugins, base, each).has_other_parts() for each in adapters):
        raise _cannot_share(adapter, "the two would need different vision towers")
    return traced


def start_adapter(
    plugins: Plugins, batcher: Batcher, traced: TracedModel, head: TracedModel | None, *, may_cut_context: bool
) -> int:
    """Loads an adapter's program beside the batcher's own, and returns its number. The engine's context may shrink.

    `head` is the multi-token head that the model may have been loaded with.
    """
    engine = batcher.engine
    adapter = traced.adapter
    assert adapter
    primary = engine.program
    if not isinstance(primary, Program) or len(primary.device_states) > 1 or primary.partitioned.uploads_weights:
        raise _cannot_share(adapter, "the model is not all on one device")
    (lender,) = primary.device_states.values()
    graph = target_graph(traced.graph, head.graph) if head and primary.graph.hidden else traced.graph
    graph = with_draft_logs(graph) if primary.graph.logged_tokens else graph
    with batcher.paused(), ExitStack() as undo:
        borrowing = borrowing_from(graph, primary.partitioned.traced_graph)
        lowered = compile_on(plugins, lender.device, borrowing, lender.lowered.settings, vetted=True)
        if lowered.body.max_rows < engine.chunk or lowered.page_orders != lender.lowered.page_orders:
            raise _cannot_share(adapter, f"{lender.device.info.name} would run it with other kernels than the model")
        context = _context_beside(lender, lowered, engine.context, adapter, may_cut_context)
        if not MemoryBudget.on(lender.device).holds(lender.device.pool.in_use + MemoryEstimate.of(lowered, 1).total):
            batcher.scheduler.clear()
            engine.growth.shrink()
        with unchanged(traced.tensors):
            program = undo.enter_context(closing(Program([lowered], primary, lender=lender, is_adapter=True)))
        undo.pop_all()
        if context < engine.context:
            message = "the context is now %d tokens, not %d, because the adapter %s needs memory too."
            log.warning(message, context, engine.context, adapter.path)
            engine.context = context
        return engine.add_adapter(program)


def borrowing_from(graph: Graph, lender: Graph) -> Graph:
    """The graph with the lender's caches, and with the lender's matrices wherever they are the same."""
    same: dict[Input, Input] = {}
    same.update(zip(inputs_of(graph.nodes, KvCache), inputs_of(lender.nodes, KvCache), strict=True))
    same.update(zip(inputs_of(graph.nodes, State), inputs_of(lender.nodes, State), strict=True))
    multiplied = multiplied_weights(lender.nodes)
    lent = defaultdict[Hashable, list[Weight]](list)
    for weight in inputs_of(lender.nodes, Weight):
        lent[_place_in_files(weight.stored)].append(weight)
    for weight in inputs_of(graph.nodes, Weight):
        alike = lent[_place_in_files(weight.stored)]
        if alike:  # The parts of one matrix come in the same order in both. A table may also serve as an untied head.
            own = alike.pop(0) if len(alike) > 1 else alike[0]
            same[weight] = replace(weight, stored=own.stored, borrowed="multiplied" if own in multiplied else "table")
    nodes = (Node(node.op, (same.get(each, each) for each in node.inputs), node.outputs) for node in graph.nodes)
    return replace(graph, nodes=tuple(nodes))


def _place_in_files(tensor: StoredTensor) -> Hashable:
    return tensor.shape, tensor.offset, tensor.format, *((id(each.source), each.offset) for each in tensor.origins)


def _context_beside(lender: DeviceState, lowered: LoweredGraph, wanted: int, adapter: Adapter, may_cut: bool) -> int:
    """The longest sequence that the KV cache can hold once the adapter has its memory."""
    budget = MemoryBudget.on(lender.device)
    taken = lender.device.pool.in_use - lender.cache_bytes
    context = context_in_memory(lowered, wanted, budget, taken)
    if context == wanted or (context and may_cut):
        return context
    own = MemoryEstimate.of(lowered, 1)
    advice = f"Use a context of {context} or less" if context else "Use fewer adapters, or a smaller prefill_chunk"
    raise OutOfMemory(
        f"out of memory: the adapter {adapter.path} needs {format_bytes(own.weights + own.scratch)}, the model has "
        f"{format_bytes(taken)} besides its KV cache, and {budget.reason}. {advice}."
    )


def _cannot_share(adapter: Adapter, reason: str) -> InferError:
    return InferError(
        f"the adapter {adapter.path} cannot share a loaded model, since {reason}. "
        "Load it as a model of its own, with the setting lora."
    )
