"""An adapter that is named in the place of a model finds its base."""

from __future__ import annotations

from dataclasses import replace

from infer.checkpoints.adapters import IsAdapter
from infer.checkpoints.lora import Adapter
from infer.checkpoints.lora_sources import open_adapter
from infer.errors import InferError, UsageError
from infer.plugins import Plugins
from infer.tracing import Source, TracedModel, trace


def adapter_at(plugins: Plugins, source: Source, arch: str | None) -> Adapter | None:
    """The adapter that a source is, or None if it is a model."""
    try:
        trace(plugins, source, arch)
    except IsAdapter:
        return open_adapter(source, plugins.formats.all)
    return None


def trace_base(plugins: Plugins, source: Source, arch: str | None) -> tuple[TracedModel, Adapter]:
    """Open an adapter, and trace the model that it names."""
    adapter = open_adapter(source, plugins.formats.all)
    advice = f"Name the base model with -m, and the adapter with --lora {source}"
    if adapter.base is None:
        raise InferError(f"{source} is an adapter, and does not say which model it is for. {advice}.")
    try:
        return replace(trace(plugins, adapter.base, arch), found_at=adapter.base), adapter
    except UsageError:
        raise
    except InferError as error:
        raise InferError(
            f"the adapter {source} is for {adapter.base!r:.200}, which cannot be loaded: {error} "
            f"Another copy will do. {advice}."
        ) from error
