"""Finds plugins and gathers what they register. A broken one is set aside with its reason, and breaks nothing else."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import pluggy

from infer import code_version, hookspecs  # noqa: F401 - It notes the time before any plugin is imported.
from infer.errors import InferError, UsageError, unknown

if TYPE_CHECKING:
    import click

    from infer.architecture import Architecture, Family, LazyArchitecture, WeightTransform
    from infer.backend import Backend, DeviceInfo
    from infer.checkpoints import Checkpoint, CheckpointReader, CheckpointTranslator
    from infer.compiler.passes import GraphPass
    from infer.deployment import Cluster
    from infer.engine.logits_processor import LogitsProcessor
    from infer.formats import Format, FormatMix
    from infer.kernels import Candidate
    from infer.model_stores import ModelStore
    from infer.ops.cases import Case
    from infer.presets import Preset
    from infer.text.dialects import Dialect

T = TypeVar("T")


class Catalog(Generic[T]):
    """Things of one kind, by name. A name that two plugins claim is an error, but only for whoever asks for it."""

    def __init__(self, kind: str, entries: Iterable[tuple[str, T]], failures: dict[str, str]) -> None:
        self._kind = kind
        self._failures = failures
        self._claims: dict[str, list[tuple[str, T]]] = {}
        for plugin, item in entries:
            self._claims.setdefault(item.name, []).append((plugin, item))  # type: ignore[attr-defined]

    @property
    def names(self) -> list[str]:
        return sorted(self._claims)

    @property
    def all(self) -> list[T]:
        """Everything, with both sides of a disputed name."""
        return [item for name in self.names for _, item in self._claims[name]]

    def __iter__(self) -> Iterator[T]:
        """Everything, by name. It raises at a disputed one."""
        return map(self.__getitem__, self.names)

    def __getitem__(self, name: str) -> T:
        if not isinstance(name, str) or name not in self._claims:
            broken = "".join(f" The plugin {plugin!r} failed: {why}." for plugin, why in self._failures.items())
            raise UsageError(f"{unknown(self._kind, name, self._claims)}{broken}")
        claims = self._claims[name]
        if len(claims) > 1:
            plugins = " and ".join(repr(plugin) for plugin, _ in claims)
            raise InferError(f"the {self._kind} {name!r} is claimed by the plugins {plugins}. Uninstall one of them.")
        return claims[0][1]


class ArchitectureCatalog(Catalog["Architecture | Family"]):
    """The architectures. A `LazyArchitecture` is imported when it is first asked for.

    One of ours gives way to another plugin's, so that a plugin keeps running its models once we support them too.
    """

    def __init__(
        self, entries: Iterable[tuple[str, Any]], failures: dict[str, str], is_built_in: Callable[[str], bool]
    ) -> None:
        super().__init__("architecture", entries, failures)
        self._is_built_in = is_built_in
        for name, claims in self._claims.items():
            if len(claims) > 1:
                self._claims[name] = [claim for claim in claims if not is_built_in(claim[0])] or claims

    @property
    def all(self) -> list[Architecture | Family]:
        return self._loaded(lambda lazy: True)

    def candidates_for(self, checkpoint: Checkpoint) -> list[Architecture | Family]:
        """As `all`, without the lazy ones that cannot fit a checkpoint, and without ours if those give way for it."""
        from infer.architecture import Architecture

        loaded = self._loaded(lambda lazy: lazy.may_fit(checkpoint))
        fitting = {each.name for each in loaded if isinstance(each, Architecture) and each.fits(checkpoint)}
        if len(fitting) < 2 or checkpoint.architecture in fitting:
            return loaded
        ours = {name for name in fitting if self._is_built_in(self._claims[name][0][0])}
        return loaded if ours == fitting else [each for each in loaded if each.name not in ours]

    def __getitem__(self, name: str) -> Architecture | Family:
        self._loaded(lambda lazy: lazy.name == name)
        return super().__getitem__(name)

    def _loaded(self, is_wanted: Callable[[LazyArchitecture], bool]) -> list[Architecture | Family]:
        """Import the lazy entries that are wanted, and return all that is imported. One that fails is dropped."""
        from infer.architecture import LazyArchitecture

        claims: dict[str, list[tuple[str, Any]]] = {}
        for name in self.names:
            for plugin, item in self._claims[name]:
                try:
                    entry = item.load() if isinstance(item, LazyArchitecture) and is_wanted(item) else item
                    claims.setdefault(name, []).append((plugin, entry))
                except (Exception, SystemExit) as error:
                    self._failures[plugin] = _reason(error)
        self._claims = claims
        return [item for item in super().all if not isinstance(item, LazyArchitecture)]


class Plugins:
    """The installed plugins, and any `extra` ones: modules or objects with hooks, by name."""

    def __init__(self, extra: Mapping[str, object] | None = None) -> None:
        self._manager = pluggy.PluginManager("infer")
        self._manager.add_hookspecs(hookspecs)
        self._entries: dict[str, EntryPoint] = {}
        self._extra = list(extra or ())
        self.failures: dict[str, str] = {}
        # One by one, since pluggy's own loader stops at the first failure.
        for entry in sorted(entry_points(group="infer"), key=lambda entry: (entry.name, entry.value)):
            name = entry.name if entry.name not in self._entries else f"{entry.name} ({entry.value})"
            self._entries[name] = entry
            try:
                self._register(name, entry.load())
            except (Exception, SystemExit) as error:
                self._fail(name, error)
        for name, plugin in (extra or {}).items():
            self._register(name, plugin)

    @cached_property
    def sources(self) -> dict[str, str]:
        """The distribution of each plugin. Reading their names is slow, so it waits until they are wanted."""
        installed = {name: entry.dist.name if entry.dist else entry.value for name, entry in self._entries.items()}
        return installed | dict.fromkeys(self._extra, "this program")

    @cached_property
    def backends(self) -> Catalog[Backend]:
        return Catalog("backend", self._gather("infer_backends"), self.failures)

    @cached_property
    def architectures(self) -> ArchitectureCatalog:
        return ArchitectureCatalog(self._gather("infer_architectures"), self.failures, self._is_built_in)

    @cached_property
    def formats(self) -> Catalog[Format]:
        return Catalog("format", self._gather("infer_formats"), self.failures)

    @cached_property
    def mixes(self) -> Catalog[FormatMix]:
        return Catalog("mix of formats", self._gather("infer_format_mixes"), self.failures)

    @cached_property
    def transforms(self) -> Catalog[WeightTransform]:
        return Catalog("weight transform", self._gather("infer_weight_transforms"), self.failures)

    @cached_property
    def readers(self) -> Catalog[CheckpointReader]:
        return Catalog("checkpoint reader", self._gather("infer_checkpoint_readers"), self.failures)

    @cached_property
    def translators(self) -> Catalog[CheckpointTranslator]:
        return Catalog("checkpoint translator", self._gather("infer_checkpoint_translators"), self.failures)

    @cached_property
    def model_stores(self) -> Catalog[ModelStore]:
        return Catalog("model store", self._gather("infer_model_stores"), self.failures)

    @cached_property
    def presets(self) -> Catalog[Preset]:
        return Catalog("preset", self._gather("infer_presets"), self.failures)

    @cached_property
    def commands(self) -> Catalog[click.Command]:
        return Catalog("command", self._gather("infer_commands"), self.failures)

    @cached_property
    def clusters(self) -> Catalog[Cluster]:
        return Catalog("cluster", self._gather("infer_clusters"), self.failures)

    @cached_property
    def dialects(self) -> Catalog[Dialect]:
        return Catalog("dialect", self._gather("infer_dialects"), self.failures)

    @cached_property
    def logits_processors(self) -> Catalog[LogitsProcessor]:
        return Catalog("logits processor", self._gather("infer_logits_processors"), self.failures)

    @cached_property
    def graph_passes(self) -> Catalog[GraphPass]:
        return Catalog("graph pass", self._gather("infer_graph_passes"), self.failures)

    @cached_property
    def routes(self) -> Catalog[hookspecs.Routes]:
        return Catalog("set of routes", self._gather("infer_routes"), self.failures)

    def kernels(self, device: DeviceInfo) -> list[Candidate]:
        return [candidate for _, candidate in self._gather("infer_kernels", device=device)]

    def cases(self) -> list[Case]:
        return [case for _, case in self._gather("infer_ops", formats=self.formats.all)]

    def _is_built_in(self, plugin: str) -> bool:
        return self.sources[plugin] == "infer-framework"

    def _register(self, name: str, plugin: object) -> None:
        mismatch = _mismatch(getattr(plugin, "INFER_API", 1))
        if mismatch:
            return self._fail(name, mismatch)
        try:
            self._manager.register(plugin, name)
            self._manager.check_pending()
        except pluggy.PluginValidationError:
            if self._manager.is_registered(plugin):
                self._manager.unregister(plugin)
            raise

    def _gather(self, hook: str, **arguments: object) -> list[tuple[str, Any]]:
        found: list[tuple[str, Any]] = []
        for implementation in sorted(getattr(self._manager.hook, hook).get_hookimpls(), key=lambda i: i.plugin_name):
            try:
                items = list(implementation.function(*(arguments[name] for name in implementation.argnames)) or ())
                if not all(isinstance(item.name, str) for item in items):
                    raise TypeError(f"all that {hook} returns must have a string for its name")
                found += [(implementation.plugin_name, item) for item in items]
            except (Exception, SystemExit) as error:
                self._fail(implementation.plugin_name, error)
        return found

    def _fail(self, plugin: str, error: BaseException | str) -> None:
        self.failures[plugin] = error if isinstance(error, str) else _reason(error)


def _reason(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _mismatch(needed: object) -> str | None:
    if type(needed) is not int or needed < 1:
        return f"its INFER_API is {needed!r:.80}, and should be a version such as {hookspecs.API_VERSION}"
    if needed > hookspecs.API_VERSION:
        return f"it needs plugin API {needed}, and this infer has {hookspecs.API_VERSION}; upgrade infer-framework"
    return None
