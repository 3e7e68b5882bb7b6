"""The flags that choose a model and how to run it."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import click

from infer.cli.flags import Callback, default_flags, setting_flags
from infer.defaults import Defaults
from infer.errors import InferError, UsageError

if TYPE_CHECKING:
    from infer.backend import DeviceInfo
    from infer.library import LibraryModel
    from infer.library.load_spec import LoadSpec
    from infer.model.model import Model
    from infer.plugins import Plugins
    from infer.settings import Settings
    from infer.tracing import TracedModel

__all__ = ["model_flags"]

_EXAMPLE = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class ModelChoice:
    """The model, backend, preset and settings that a command line names. Nothing is opened until it is asked for."""

    plugins: Plugins
    model: str | None
    backend: str
    arch: str | None
    preset: str
    settings: Mapping[str, object]
    defaults: Defaults = field(default_factory=Defaults)
    as_typed: ModelChoice | None = field(default=None, compare=False, repr=False)
    """The choice before a name's settings and defaults were put under it."""

    def for_another_model(self, source: str) -> ModelChoice:
        """Another model inherits the command line's flags, except those that name files of the first model."""
        typed = self.as_typed or self
        shared = {name: value for name, value in typed.settings.items() if name not in ("mmproj", "lora", "speculate")}
        if typed.settings.get("speculate") in ("ngram", "off"):
            shared["speculate"] = typed.settings["speculate"]
        return replace(typed, model=source, arch=None, settings=shared)

    def resolved(self) -> ModelChoice:
        """If the model is given by a name, its path or hub id, with the name's settings and defaults under these."""
        return self if self.model is None else self._with(self._spec(self.model).resolved(self.plugins))

    def for_model(self, model: LibraryModel) -> ModelChoice:
        """These choices for a model of the library, whose own settings and defaults go under them."""
        return self._with(self._spec(model.source).for_model(self.plugins, model))

    def _spec(self, source: str) -> LoadSpec:
        from infer.library.load_spec import LoadSpec

        return LoadSpec(source, self.backend, self.preset, self.settings, self.defaults)

    def _with(self, spec: LoadSpec) -> ModelChoice:
        loaded_as = replace(self, model=str(spec.source), backend=spec.backend, settings=spec.settings)
        return replace(loaded_as, defaults=spec.defaults, as_typed=self.as_typed or self)

    def source(self) -> str:
        """The model that was named, or else the architecture's default."""
        if self.model is not None:
            return self.model
        if self.arch is None:
            command = click.get_current_context().command_path
            raise UsageError(f"no model was given. Name a file, a folder or a hub id, as in `{command} -m {_EXAMPLE}`.")
        default = self.plugins.architectures[self.arch].default_model
        if default is None:
            raise UsageError(f"the architecture {self.arch} has no default model. Name one with -m.")
        return default

    def name(self) -> str:
        """What the user calls the model. The source of a name may be a blob, whose path would tell them nothing."""
        return (self.as_typed or self).source()

    @contextmanager
    def opening(self) -> Iterator[str]:
        """Yield the source. If a default model then fails, the error says how to name another."""
        from infer.backend import Unavailable

        source = self.source()
        try:
            yield source
        except InferError as error:
            if self.model is not None or isinstance(error, UsageError | Unavailable):
                raise
            raise InferError(f"{error} This is the default model of {self.arch}: name another with -m.") from error

    def trace(self) -> tuple[TracedModel, DeviceInfo, Settings]:
        """Trace the model, and choose its device and settings. No device is opened and no weight is read."""
        choice = self.resolved()
        with choice.opening() as source:
            from infer.model.loading import prepared

            return prepared(self.plugins, source, choice.backend, self.arch, self.preset, choice.settings)

    def without_default_head(self) -> ModelChoice:
        """For a command that counts or shows the plain forward: a multi-token head is used only if it was asked for."""
        from infer.preset_search import resolve_settings

        is_default = resolve_settings(self.plugins, self.preset, self.settings).speculate == "auto"
        return replace(self, settings={**self.settings, "speculate": "off"}) if is_default else self

    def load(self, *, allow_nan: bool = False) -> tuple[Model, float]:
        """Load the model, and return it with the seconds that this took. Debugging tools allow weights that are NaN."""
        with self.opening() as source, ExitStack() as on_failure:
            from infer.model.loading import load_with
            from infer.model.weight_check import check_weights

            started = time.perf_counter()
            model = load_with(self.plugins, source, self.backend, self.arch, self.preset, self.settings, self.defaults)
            on_failure.enter_context(model)
            if not allow_nan:
                check_weights(model._engine.program.graph, source)
            on_failure.pop_all()
            return model, time.perf_counter() - started


def model_flags(command: Callback, *, several: bool = False) -> Callback:
    """Add `-m`, `--backend`, `--arch`, `--preset` and the settings. The command gets a `ModelChoice` as `choice`.

    With `several`, `-m` may be repeated, and the command gets those after the first as `more_models`. The
    flags then include the defaults of requests, and a model's name stays as it was typed.
    """
    about = "A GGUF file, a Hugging Face folder, org/repo[:Q4_K_M], or a name in `infer list`."
    about += " Repeat it for more, or adapters." * several

    @click.option("-m", "--model", metavar="MODEL", multiple=several, help=about)
    @click.option("--backend", metavar="NAME", default="auto", help="Default: the best GPU, or else the CPU.")
    @click.option("--arch", metavar="NAME", help="The architecture. Without -m, its default model is used.")
    @click.option("--preset", metavar="NAME|FILE", default="default", help="A set of settings, such as exact.")
    @setting_flags
    @functools.wraps(command)
    def gather(**values: Any) -> None:
        if several:
            values["more_models"] = values["model"][1:]
            values["model"] = next(iter(values["model"]), None)
        chosen = {name: values.pop(name) for name in ("model", "backend", "arch", "preset", "settings")}
        defaults = values.pop("defaults") if several else Defaults()
        choice = ModelChoice(click.get_current_context().obj, defaults=defaults, **chosen)
        command(choice=choice if several else choice.resolved(), **values)

    return default_flags(gather) if several else gather
