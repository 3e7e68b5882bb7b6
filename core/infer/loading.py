"""From a source and some names to a model: checkpoint, architecture, graph, device, program."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from infer.architecture import Architecture
from infer.backend import Backend, DeviceInfo, Unavailable
from infer.checkpoints import Checkpoint, open_checkpoint
from infer.config import Config
from infer.conformance.vetting import faulty
from infer.engine.budget import choose_context
from infer.engine.engine import Engine
from infer.engine.options import published_defaults
from infer.errors import InferError, NoTokenizer, unknown
from infer.graph.ir import Graph
from infer.graph.lowering import Lowered
from infer.graph.program import Program
from infer.model import Model
from infer.plugins import Plugins
from infer.settings import Settings
from infer.text import Tokenizer, read_tokenizer

log = logging.getLogger("infer")

Source = str | os.PathLike[str]


def load(
    source: Source, backend: str = "auto", arch: str | None = None, preset: str = "default", **settings: Any
) -> Model:
    """Load a GGUF file, a Hugging Face folder, or a hub id (`org/repo`, `org/repo:Q4_K_M`).

    `settings` are the fields of `infer.Settings`, and take precedence over the preset's.
    """
    return load_with(Plugins(), source, backend, arch, preset, settings)


def load_tokenizer(source: Source) -> Tokenizer:
    """A model's tokenizer alone. No weights are read, and a file need have none."""
    plugins = Plugins()
    return read_tokenizer(open_checkpoint(source, plugins.readers.all, plugins.formats.all, weights=False))


def load_with(
    plugins: Plugins, source: Source, backend: str, arch: str | None, preset: str, given: Mapping[str, object]
) -> Model:
    settings = resolve_settings(plugins, preset, given)
    info = choose_device(plugins, backend, settings.device).restricted(settings)
    traced = trace(plugins, source, arch)
    chunk = min(settings.prefill_chunk, settings.context or traced.config.context)
    settings = settings.model_copy(update={"prefill_chunk": chunk})
    # A large vocabulary takes as long as the weights do, and its library lets other threads run meanwhile.
    with ThreadPoolExecutor(1) as background:
        reading = background.submit(_tokenizer_of, traced.checkpoint)
        engine = start_engine(plugins, traced, info, settings)
        try:
            tokenizer = reading.result()
        except BaseException:
            engine.close()
            raise
    defaults = published_defaults(traced.checkpoint.generation)
    return Model(engine, tokenizer, traced.architecture.name, settings, defaults)


def _tokenizer_of(checkpoint: Checkpoint) -> Tokenizer | NoTokenizer:
    try:
        return read_tokenizer(checkpoint)
    except NoTokenizer as error:  # Logits need none, so this is raised by whatever does.
        return error.with_traceback(None)


def start_engine(plugins: Plugins, traced: Traced, info: DeviceInfo, settings: Settings) -> Engine:
    device = plugins.backends[info.backend].open(info, settings)
    try:
        candidates = plugins.kernels(info)
        while True:
            lowered = Lowered(traced.graph, device, candidates, settings)
            context = choose_context(lowered, traced.config.context, settings, info)
            if not (dropped := faulty(lowered.choices, device, candidates)):
                break
            candidates = [candidate for candidate in candidates if candidate not in dropped]
    except BaseException:
        device.close()
        raise
    return Engine(Program(lowered, device), context)


def resolve_settings(plugins: Plugins, preset: str, given: Mapping[str, object]) -> Settings:
    chosen = Settings.check("setting", given).model_dump(exclude_unset=True)
    return Settings.check("setting", {**plugins.presets[preset].settings, **chosen})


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


@dataclass(frozen=True)
class Traced:
    checkpoint: Checkpoint
    architecture: Architecture
    config: Config
    graph: Graph


def trace(plugins: Plugins, source: Source, arch: str | None) -> Traced:
    """Open a checkpoint and check it against its architecture, reading no weights."""
    named = None if arch is None else plugins.architectures[arch]
    checkpoint = open_checkpoint(source, plugins.readers.all, plugins.formats.all)
    _refuse_disputed_formats(plugins, checkpoint)
    if named and not named.fits(checkpoint):
        raise InferError(f"{source} is a {checkpoint.architecture} model, not {named.name}. Leave out --arch.")
    architecture = named or _architecture_of(plugins, checkpoint)
    config = architecture.config.read(checkpoint)
    return Traced(checkpoint, architecture, config, architecture.trace(checkpoint, config))


def _refuse_disputed_formats(plugins: Plugins, checkpoint: Checkpoint) -> None:
    """If two formats answer to one type in a file, the weights would be read by whichever came last."""
    label = attrgetter("ggml_id" if checkpoint.convention == "gguf" else "safetensors_dtype")
    for used in {label(tensor.format) for tensor in checkpoint.tensors.values()} - {None}:
        if len(rivals := [format.name for format in plugins.formats.all if label(format) == used]) > 1:
            raise InferError(
                f"the formats {' and '.join(rivals)} each claim the type {used} in {checkpoint.path}. "
                "Uninstall the plugin that you do not want."
            )


def _architecture_of(plugins: Plugins, checkpoint: Checkpoint) -> Architecture:
    names = sorted({candidate.name for candidate in plugins.architectures.all if candidate.fits(checkpoint)})
    if not names:
        raise InferError(
            f"{checkpoint.path} has the architecture {checkpoint.architecture!r}, which no installed plugin runs. "
            f"There are: {', '.join(plugins.architectures.names)}. See `infer doctor`."
        )
    if len(names) > 1 and checkpoint.architecture not in names:
        raise InferError(f"{' and '.join(names)} can each run {checkpoint.path}. Choose one with --arch.")
    return plugins.architectures[names[0] if len(names) == 1 else checkpoint.architecture]
