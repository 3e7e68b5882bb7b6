"""From a source and some names to a model: checkpoint, architecture, graph, device, program."""

from __future__ import annotations

import logging
import mmap
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from infer.backend import DeviceInfo
from infer.checkpoints import StoredTensor, open_checkpoint
from infer.checkpoints.adapters import PEFT_CONFIG, IsAdapter
from infer.checkpoints.lora import Adapter
from infer.checkpoints.mapped import unchanged
from infer.compiler.lowering import LoweredGraph
from infer.defaults import Defaults
from infer.engine.batcher import Batcher
from infer.engine.draft_model import DraftModel
from infer.engine.engine import Engine
from infer.engine.speculation import NGrams, Speculation, Speculator
from infer.errors import InferError, NoTokenizer
from infer.forking import check_process
from infer.graph.ir import Graph
from infer.library.load_spec import LoadSpec
from infer.model.model import Model
from infer.model.pooler import Pooler
from infer.model.prompts import Prompts
from infer.model.quantize.at_load import converted
from infer.model.requests import ModelDefaults
from infer.model.speculation import draft_of as draft_of
from infer.model.speculation import head_speculator, is_head, start_program
from infer.ops.gather import EmbedPositions
from infer.placement.budget import MemoryEstimate
from infer.placement.devices import first_device, open_device, processor
from infer.placement.one_device import compile_on
from infer.plugins import Plugins
from infer.preset_search import resolve_settings as resolve_settings
from infer.runtime.program import Program
from infer.settings import Settings
from infer.text import Tokenizer, read_tokenizer
from infer.tracing import Source, TracedModel, image_rows, trace, trace_tower, translated

log = logging.getLogger("infer")

_UNCHUNKED_CONTEXT = 8192
"""The default context of a model that takes a text in one step, if its own is longer."""


def load(
    source: Source,
    backend: str = "auto",
    arch: str | None = None,
    preset: str | os.PathLike[str] = "default",
    **settings: Any,
) -> Model:
    """Load a GGUF file, a Hugging Face folder, a hub id (`org/repo:Q4_K_M`), or a name that `infer list` shows.

    `settings` are the fields of `infer.Settings`, and take precedence over those of the preset: a name, or a file.
    """
    check_process()
    return load_with(Plugins(), source, backend, arch, preset, settings)


def load_tokenizer(source: Source, lora: Source | None = None) -> Tokenizer:
    """A model's tokenizer alone. No weights are read, and a file need have none.

    With an adapter, as the source or as `lora`, it is the one that `load` would use. That needs the base's files.
    """
    check_process()
    plugins = Plugins()
    spec = LoadSpec(source, settings={"lora": lora}).resolved(plugins)
    settings = Settings.check("setting", {name: spec.settings.get(name) for name in ("lora", "chat_template")})
    return _read_alone(plugins, spec.source, settings).with_defaults(spec.defaults, settings.chat_template)


def _read_alone(plugins: Plugins, source: Source, settings: Settings) -> Tokenizer:
    if settings.lora is None:
        with suppress(IsAdapter):
            checkpoint = open_checkpoint(source, plugins.readers.all, plugins.formats.all, weights=False)
            if checkpoint.architecture or not os.path.exists(checkpoint.path / PEFT_CONFIG):
                return read_tokenizer(translated(plugins, checkpoint), plugins.dialects.all)
    found = tokenizer_of(plugins, traced_as_set(plugins, source, None, settings))
    if isinstance(found, NoTokenizer):
        raise found
    return found


def load_with(
    plugins: Plugins,
    source: Source,
    backend: str,
    arch: str | None,
    preset: Source,
    given: Mapping[str, object],
    defaults: Defaults | None = None,
) -> Model:
    spec = LoadSpec(source, backend, preset, given, defaults or Defaults()).resolved(plugins)
    traced, info, settings = prepared(plugins, spec.source, spec.backend, arch, preset, spec.settings)
    start = partial(start_engine, plugins, traced, info, settings)
    return assemble(plugins, spec.source, traced, settings, start, spec.defaults)


def assemble(
    plugins: Plugins,
    source: Source,
    traced: TracedModel,
    settings: Settings,
    start: Callable[[TracedModel | None], Engine],
    owners: Defaults,
) -> Model:
    """Builds a model around the engine that `start` gives, which is told of any draft model."""
    source = traced.found_at or source
    with ExitStack() as held:
        held.callback(closing_files(traced.tensors))
        pooler = Pooler.of(traced, settings)
        tower = _tower_of(plugins, source, traced, settings, held.enter_context(ExitStack()))
        draft = draft_of(plugins, traced, settings, source)
        if draft:
            held.callback(closing_files(draft.tensors))
        # A large vocabulary takes as long as the weights do, and its library lets other threads run meanwhile.
        with ThreadPoolExecutor(1) as background:
            reading = background.submit(tokenizer_as_set, plugins, traced, settings, owners)
            engine = held.enter_context(closing(start(draft)))
            tokenizer = reading.result()
        start_beside = partial(start_auxiliary, plugins, engine, settings)
        speculator: Speculation | None = Speculator(NGrams()) if settings.speculate == "ngram" else None
        if draft and is_head(draft):
            speculator = head_speculator(plugins, engine, settings, draft)
        elif draft:
            _check_same_tokens(tokenizer, tokenizer_of(plugins, draft), settings.speculate)
            draft_engine = start_beside(draft, engine.chunk, min(engine.context, draft.config.context))
            speculator = Speculator(DraftModel(engine, draft_engine, min(traced.config.vocab, draft.config.vocab)))
        vision = traced.architecture.vision
        encoder = None
        if vision and tower:
            from infer.model.vision.encoder import VisionEncoder

            encoder = VisionEncoder(vision, engine, tower, start_beside, settings.image_tokens)
        prompts = Prompts(traced.architecture.name, traced.config.vocab, engine.context, tokenizer, encoder)
        batcher = Batcher(engine, settings, speculator)
        if settings.prefix_disk and not engine.has_pooling:
            from infer.engine.disk_prefixes import DiskPrefixes
            from infer.model.state_identity import state_identity

            identity = state_identity(traced, engine, settings)
            batcher.scheduler.cache.store = DiskPrefixes(engine, identity, settings.prefix_disk)
        defaults = ModelDefaults.of(traced.checkpoint.generation, plugins.logits_processors, owners)

        def load_adapter(lora: Source) -> Model:
            from infer.model.lora.adapted_model import LoadedBase

            return LoadedBase(plugins, traced, draft, batcher, prompts, settings, defaults).load_adapter(lora)

        return Model(batcher, prompts, settings, defaults, held.pop_all().close, pooler, load_adapter)


def closing_files(tensors: Iterable[StoredTensor]) -> Callable[[], None]:
    """Windows lets nobody replace a file that is mapped. One that is still being read goes with its last reader."""
    origins = (origin for tensor in tensors for origin in tensor.origins)
    files = {origin.source for origin in origins if isinstance(origin.source, mmap.mmap)}

    def close() -> None:
        for file in files:
            with suppress(BufferError):
                file.close()

    return close


def prepared(
    plugins: Plugins, source: Source, backend: str, arch: str | None, preset: Source, given: Mapping[str, object]
) -> tuple[TracedModel, DeviceInfo, Settings]:
    """The traced model, its first device and its settings. No weight is read."""
    settings = resolve_settings(plugins, preset, given)
    info = first_device(plugins, backend, settings)
    traced = traced_as_set(plugins, source, arch, settings)
    return traced, info, fit_chunk(settings, traced, info)


def traced_as_set(plugins: Plugins, source: Source, arch: str | None, settings: Settings) -> TracedModel:
    """The model with its matrices in the format that the settings ask for, and with any adapter applied."""
    traced, adapter = _base_and_adapter(plugins, source, arch, settings.lora)
    if settings.quantize:
        traced = converted(plugins, traced, settings.quantize, settings.threads)
    if settings.kernel_path == "dequantize":
        traced = converted(plugins, traced, "F32" if settings.activations == "f32" else "F16", settings.threads)
    if adapter:
        from infer.model.lora.applying import adapted

        traced = adapted(plugins, traced, adapter)
    return replace(traced, image_rows=image_rows(source, traced, settings.mmproj))


def _base_and_adapter(
    plugins: Plugins, source: Source, arch: str | None, lora: str | None
) -> tuple[TracedModel, Adapter | None]:
    """An adapter is opened first, since it may be refused, and its base may be a long download."""
    adapter = None
    if lora:
        from infer.checkpoints.lora_sources import open_adapter

        adapter = open_adapter(lora, plugins.formats.all)
    try:
        return trace(plugins, source, arch), adapter
    except IsAdapter:
        if adapter:
            raise
    from infer.model.lora.finding import trace_base

    return trace_base(plugins, source, arch)


def _check_same_tokens(ours: Tokenizer | NoTokenizer, theirs: Tokenizer | NoTokenizer, source: str) -> None:
    if isinstance(ours, Tokenizer) and isinstance(theirs, Tokenizer):
        # Models of one family differ in the special tokens and the padding at the end.
        shared = min(ours.vocab_size, theirs.vocab_size) * 7 // 8
        sample = range(shared // 8, shared, max(shared // 256, 1))
        if ours.decode(sample) != theirs.decode(sample):
            raise InferError(f"the draft model {source} has another vocabulary. Use a small model of the same family.")


def fit_chunk(settings: Settings, traced: TracedModel, device: DeviceInfo | None = None) -> Settings:
    """A step need hold no more than the context, and must hold all of it if tokens see later ones.

    Unless the user has set the chunk, it is what fills the `device`. A context ends with a table of positions.
    """
    positions = _learned_positions(traced.graph)
    if settings.context and positions and settings.context > positions:
        log.warning("the context is %d tokens, not %d: the model has no later positions.", positions, settings.context)
        settings = settings.model_copy(update={"context": positions})
    if traced.graph.needs_whole_sequence:
        chunk = settings.context or min(traced.config.context, _UNCHUNKED_CONTEXT)
    else:
        is_default = "prefill_chunk" not in settings.model_fields_set
        wanted = device.prefill_chunk if device and is_default else settings.prefill_chunk
        chunk = min(wanted, settings.context or traced.config.context)
    # Placement asks which settings the user has set, so this one must not seem so.
    return Settings.model_construct(set(settings.model_fields_set), **dict(settings, prefill_chunk=chunk))


def _learned_positions(graph: Graph) -> int | None:
    """How many positions the model has a learned embedding for, if it has such a table."""
    return min((node.inputs.table.width for node in graph.nodes if type(node.op) is EmbedPositions), default=None)


def _tower_of(
    plugins: Plugins, source: Source, traced: TracedModel, settings: Settings, files: ExitStack
) -> Callable[[], TracedModel] | None:
    """A tower that is named, or is the model's own and not optional, is checked now. Any other is when it is used."""
    vision = traced.architecture.vision
    if vision is None:
        if settings.mmproj is not None:
            raise InferError(f"a {traced.architecture.name} model takes no images here. Leave out mmproj.")
        return None

    def find() -> TracedModel:
        found = trace_tower(plugins, source, traced, vision, settings.mmproj)
        files.callback(closing_files(found.tensors))
        if traced.adapter:
            from infer.model.lora.applying import adapted_tower

            return adapted_tower(plugins, found, traced.adapter)
        return found

    if settings.mmproj is None and (vision.is_optional or not vision.has_tower(traced.checkpoint)):
        return find
    tower = find()
    return lambda: tower


def tokenizer_of(plugins: Plugins, model: TracedModel) -> Tokenizer | NoTokenizer:
    checkpoint = model.checkpoint
    if model.adapter:
        from infer.model.lora.applying import tokenizer_source

        checkpoint = tokenizer_source(model)
    try:
        return read_tokenizer(checkpoint, plugins.dialects.all)
    except NoTokenizer as error:  # Logits need none, so this is raised by whatever does.
        return error.with_traceback(None)


def tokenizer_as_set(
    plugins: Plugins, model: TracedModel, settings: Settings, owners: Defaults
) -> Tokenizer | NoTokenizer:
    """The model's tokenizer, with the chat template of the settings and with its owner's defaults."""
    tokenizer = tokenizer_of(plugins, model)
    if isinstance(tokenizer, NoTokenizer) or (owners == Defaults() and not settings.chat_template):
        return tokenizer
    return tokenizer.with_defaults(owners, settings.chat_template)


def start_engine(
    plugins: Plugins, traced: TracedModel, info: DeviceInfo, settings: Settings, auxiliary: TracedModel | None = None
) -> Engine:
    """Places the model on its devices, and leaves memory for the weights of a draft model."""
    program, fit = start_program(plugins, traced, info, settings, auxiliary)
    return Engine(program, fit.context, portions=fit.portions, prefill_chunk=settings.prefill_chunk)


def start_auxiliary(
    plugins: Plugins, host: Engine, settings: Settings, traced: TracedModel, rows: int, context: int | None = None
) -> Engine:
    """A second program on one of an engine's devices, for steps of up to so many rows.

    No memory was set aside for a vision tower, so it runs on the processor if a GPU cannot hold it.
    """
    graph = traced.graph
    settings = settings.model_copy(update={"prefill_chunk": rows})
    device = host.program.auxiliary_device(is_large=graph.has_pooling)
    info = None
    if graph.has_pooling and settings.offload != "off" and device.info.is_remote:
        # Vetting takes the device's memory, so it waits until the tower is known to fit.
        unvetted = compile_on(plugins, device, graph, settings, vetted=False)
        info = processor(plugins) if _is_too_large(unvetted, host) else None
    with ExitStack() as undo:
        with unchanged(traced.checkpoint.tensors.values()):
            if info:
                lowered = _on_own_device(plugins, info, graph, settings)
            else:
                lowered = compile_on(plugins, device, graph, settings, vetted=True)
            program = undo.enter_context(closing(Program([lowered], host.program, has_own_device=bool(info))))
        undo.pop_all()
    return Engine(program, context or rows, host)


def _on_own_device(plugins: Plugins, info: DeviceInfo, graph: Graph, settings: Settings) -> LoweredGraph:
    unlimited = settings.model_copy(update={"memory_limit": None})
    with ExitStack() as undo:
        device = undo.enter_context(closing(open_device(plugins, info, unlimited)))
        lowered = compile_on(plugins, device, graph, settings, vetted=True)
        undo.pop_all()
    return lowered


def _is_too_large(auxiliary: LoweredGraph, host: Engine) -> bool:
    """Whether a program does not fit on its GPU, even once the model there has given up its KV cache."""
    info = auxiliary.device.info
    available = auxiliary.device.pool.limit or (info.memory or 2**62) * 7 // 8
    taken = host.portions[0].weight_bytes + host.portions[0].scratch_bytes
    return taken + MemoryEstimate.of(auxiliary, auxiliary.body.max_rows).total > available
