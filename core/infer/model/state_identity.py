"""All that the KV cache and the recurrent state of a prompt depend on, besides its tokens."""

from __future__ import annotations

from infer.cache import fingerprint
from infer.code_version import identity_of
from infer.engine.engine import Engine
from infer.errors import InferError, UsageError
from infer.graph.ir import Constant, Weight, inputs_of
from infer.runtime.program import Program
from infer.settings import Settings
from infer.tracing import TracedModel

_OF_NO_EFFECT = {"context", "memory_limit", "sequences", "threads", "prefix_cache", "prefix_disk", "chat_template"}
"""Settings that cannot change a state, and that often differ between two loads. Any other counts."""


def state_identity(traced: TracedModel, engine: Engine, settings: Settings) -> str:
    """A text that is the same in another process only if the model would compute and lay out its state alike."""
    if not settings.prefix_cache:
        raise UsageError("prefix_disk keeps what the prefix cache holds, and prefix_cache is 0. Set both, or neither.")
    program = engine.program
    if not isinstance(program, Program):
        raise UsageError("prefix_disk cannot keep the state of a model that runs in stages. Set it to 0.")
    nodes = program.graph.nodes
    parts = [state.lowered for state in program.device_states.values()]
    files = [origin.identity for tensor in traced.tensors for origin in tensor.origins]
    computation = identity_of(
        [
            [node.op for node in nodes],
            [(weight.stored.name, type(weight.stored.format)) for weight in inputs_of(nodes, Weight)],
            [(name, update.scale) for name, update in traced.adapter.updates.items()] if traced.adapter else None,
            [(type(part.device), part.device.info.id, part.device.info.name) for part in parts],
            [(list(part.page_orders.values()), part.unit_bytes) for part in parts],
        ]
    )
    if computation is None or not all(files):
        raise InferError(
            "prefix_disk needs a model and plugins that can be told again by their files, "
            "and these were made in memory or have changed since this process started. Set it to 0, or start again."
        )
    constants = (constant.read().tobytes() for constant in inputs_of(nodes, Constant))
    settings_text = settings.model_dump_json(exclude=_OF_NO_EFFECT)
    return fingerprint(computation, repr(files), repr(traced.config), settings_text, *constants)
