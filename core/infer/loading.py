"""From a source and some names to a model: checkpoint, architecture, graph, device, program."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from infer.backend import Backend, Device, DeviceInfo, Unavailable
from infer.checkpoints import Checkpoint, open_checkpoint
from infer.conformance.vetting import faulty
from infer.engine.batcher import Batcher
from infer.engine.budget import choose_context, needed_bytes
from infer.engine.draft_model import DraftModel
from infer.engine.engine import Engine
from infer.engine.options import published_defaults
from infer.engine.speculation import Drafter, NGrams, Speculator
from infer.errors import InferError, NoTokenizer, unknown
from infer.graph.lowering import Lowered
from infer.graph.program import Program
from infer.graph.winners import Winners
from infer.model import Model
from infer.plugins import Plugins
from infer.preset_search import resolve_settings as resolve_settings
from infer.prompts import Prompts
from infer.quantize.at_load import converted
from infer.settings import Settings
from infer.text import Tokenizer, read_tokenizer
from infer.tracing import Source, Traced, trace, trace_tower
from infer.vision.sight import Sight

log = logging.getLogger("infer")

_LONGEST_WHOLE = 8192
"""The default context of a model that takes a text in one step, if its own is longer."""


def load(
    source: Source,
    backend: str = "auto",
    arch: str | None = None,
    preset: str | os.PathLike[str] = "default",
    **settings: Any,
) -> Model:
    """Load a GGUF file, a Hugging Face folder, or a hub id (`org/repo`, `org/repo:Q4_K_M`).

    `settings` are the fields of `infer.Settings`, and take precedence over those of the preset: a name, or a file.
    """
    return load_with(Plugins(), source, backend, arch, preset, settings)


def load_tokenizer(source: Source) -> Tokenizer:
    """A model's tokenizer alone. No weights are read, and a file need have none."""
    plugins = Plugins()
    return read_tokenizer(open_checkpoint(source, plugins.readers.all, plugins.formats.all, weights=False))


def load_with(
    plugins: Plugins, source: Source, backend: str, arch: str | None, preset: Source, given: Mapping[str, object]
) -> Model:
    traced, info, settings = prepared(plugins, source, backend, arch, preset, given)
    tower = _tower_of(plugins, source, traced, settings)
    draft = None if settings.speculate in ("off", "ngram") else _trace_draft(plugins, settings.speculate, traced)
    # A large vocabulary takes as long as the weights do, and its library lets other threads run meanwhile.
    with ThreadPoolExecutor(1) as background:
        reading = background.submit(_tokenizer_of, traced.checkpoint)
        engine = start_engine(plugins, traced, info, settings, draft)
        try:
            tokenizer, guest = reading.result(), partial(start_guest, plugins, engine, settings)
            drafter: Drafter | None = NGrams() if settings.speculate == "ngram" else None
            if draft:
                _check_same_tokens(tokenizer, _tokenizer_of(draft.checkpoint), settings.speculate)
                helper = guest(draft, engine.chunk, min(engine.context, draft.config.context))
                drafter = DraftModel(engine, helper, min(traced.config.vocab, draft.config.vocab))
        except BaseException:
            engine.close()
            raise
    vision = traced.architecture.vision
    sight = Sight(vision, engine, tower, guest, settings.image_tokens) if vision and tower else None
    prompts = Prompts(traced.architecture.name, traced.config.vocab, engine.context, tokenizer, sight)
    batcher = Batcher(engine, settings, Speculator(drafter) if drafter else None)
    return Model(batcher, prompts, settings, published_defaults(traced.checkpoint.generation))


def prepared(
    plugins: Plugins, source: Source, backend: str, arch: str | None, preset: Source, given: Mapping[str, object]
) -> tuple[Traced, DeviceInfo, Settings]:
    """What to run, where and how. No weight is read."""
    settings = resolve_settings(plugins, preset, given)
    info = choose_device(plugins, backend, settings.device).restricted(settings)
    traced = _as_set(plugins, trace(plugins, source, arch), settings)
    return traced, info, fit_chunk(settings, traced)


def _as_set(plugins: Plugins, traced: Traced, settings: Settings) -> Traced:
    """The model with its matrices in the format that the settings ask for."""
    if settings.quantize:
        traced = converted(plugins, traced, settings.quantize, settings.threads)
    if settings.kernel_path == "dequantize":
        traced = converted(plugins, traced, "F32" if settings.activations == "f32" else "F16", settings.threads)
    return traced


def _trace_draft(plugins: Plugins, source: str, model: Traced) -> Traced:
    try:
        draft = trace(plugins, source, None)
    except InferError as error:
        raise InferError(f"speculate is off, ngram or a draft model: {error}") from error
    if draft.graph.pools or model.graph.pools:
        raise InferError(
            f"{source} cannot draft for {model.checkpoint.path}: both must write text. Turn speculate off."
        )
    return draft


def _check_same_tokens(ours: Tokenizer | NoTokenizer, theirs: Tokenizer | NoTokenizer, source: str) -> None:
    if isinstance(ours, Tokenizer) and isinstance(theirs, Tokenizer):
        # Models of one family differ in the special tokens and the padding at the end.
        shared = min(ours.vocab_size, theirs.vocab_size) * 7 // 8
        sample = range(shared // 8, shared, max(shared // 256, 1))
        if ours.decode(sample) != theirs.decode(sample):
            raise InferError(f"the draft model {source} has another vocabulary. Use a small model of the same family.")


def fit_chunk(settings: Settings, traced: Traced) -> Settings:
    """A step need hold no more than the context, and must hold all of it if tokens see later ones."""
    if traced.graph.needs_whole_sequence:
        chunk = settings.context or min(traced.config.context, _LONGEST_WHOLE)
    else:
        chunk = min(settings.prefill_chunk, settings.context or traced.config.context)
    return settings.model_copy(update={"prefill_chunk": chunk})


def _tower_of(plugins: Plugins, source: Source, traced: Traced, settings: Settings) -> Callable[[], Traced] | None:
    """A tower that is named, or is the model's own, is checked now. One beside it is looked for when it is used."""
    if (vision := traced.architecture.vision) is None:
        if settings.mmproj is not None:
            raise InferError(f"a {traced.architecture.name} model takes no images here. Leave out mmproj.")
        return None
    find = partial(trace_tower, plugins, source, traced, vision, settings.mmproj)
    if settings.mmproj is None and not vision.has_tower(traced.checkpoint):
        return find
    tower = find()
    return lambda: tower


def _tokenizer_of(checkpoint: Checkpoint) -> Tokenizer | NoTokenizer:
    try:
        return read_tokenizer(checkpoint)
    except NoTokenizer as error:  # Logits need none, so this is raised by whatever does.
        return error.with_traceback(None)


def start_engine(
    plugins: Plugins, traced: Traced, info: DeviceInfo, settings: Settings, guest: Traced | None = None
) -> Engine:
    """It leaves room for the weights of a guest."""
    device = plugins.backends[info.backend].open(info, settings)
    try:
        reserved = needed_bytes(Lowered(guest.graph, device, plugins.kernels(info), settings), 1) if guest else 0
        for lowered in lowerings(plugins, traced, device, settings):
            context = choose_context(lowered, traced.config.context, settings, info, reserved)
    except BaseException:
        device.close()
        raise
    return Engine(Program(lowered, device), context)


def start_guest(
    plugins: Plugins, host: Engine, settings: Settings, traced: Traced, rows: int, context: int | None = None
) -> Engine:
    """A second program on an engine's device, for steps of up to so many rows."""
    device = host.program.device
    *_, lowered = lowerings(plugins, traced, device, settings.model_copy(update={"prefill_chunk": rows}))
    return Engine(Program(lowered, device, host.program), context or rows, host)


def lowerings(plugins: Plugins, traced: Traced, device: Device, settings: Settings) -> Iterator[Lowered]:
    """One, and another each time that some of its native kernels prove faulty."""
    candidates, winners = plugins.kernels(device.info), Winners(device)
    while True:
        yield (lowered := Lowered(traced.graph, device, candidates, settings, partial(winners.prefer, candidates)))
        if not (dropped := faulty(lowered.choices, device, candidates)):
            return
        candidates = [candidate for candidate in candidates if candidate not in dropped]
        winners.disregard([candidate.name for candidate in dropped])


def choose_device(plugins: Plugins, backend: str, wanted: str | None) -> DeviceInfo:
    """The best device of a backend, or the one that is wanted. `auto` takes a real GPU, else the CPU."""
    if not isinstance(backend, str) or backend != "auto":
        devices = _devices_of(plugins.backends[backend])
    else:
        devices, reasons = [], []
        for candidate in plugins.backends.all:
            try:
                devices += [device for device in _devices_of(candidate) if device.kind in ("gpu", "cpu")]
            except InferError as error:
                reasons.append(f" {candidate.name}: {error}")
        if not devices:
            raise Unavailable(f"no backend has a device.{''.join(reasons)} See `infer doctor`.")
    if wanted is not None:
        ids = {device.id for device in devices}
        if not (devices := [device for device in devices if device.id == wanted]):
            raise unknown("device", wanted, ids)
    best = min(devices, key=lambda d: (d.kind != "gpu", d.kind != "cpu", -d.priority, d.backend, d.id))
    if best.kind == "software":
        log.warning("%s is a software driver, so it is slow. --backend cpu is faster here.", best.name)
    return best


def _devices_of(backend: Backend) -> list[DeviceInfo]:
    """At least one. A driver can fail in any way that it likes."""
    try:
        if devices := list(backend.devices()):
            return devices
        reason = "it finds no device"
    except InferError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
    raise Unavailable(f"the {backend.name} backend cannot be used: {reason}. See `infer doctor`.")
