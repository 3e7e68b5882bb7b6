"""What `Model.with_adapter` gives: a model of its own to the caller, which runs in the engine of another."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NoReturn

from infer.checkpoints.lora_sources import open_adapter
from infer.engine.batcher import Batcher
from infer.errors import InferError, UsageError
from infer.model.loading import closing_files, tokenizer_as_set
from infer.model.lora.applying import tokenizer_source
from infer.model.lora.sharing import adapted_for_sharing, start_adapter
from infer.model.model import Model
from infer.model.pooler import Pooler
from infer.model.prompts import Prompts
from infer.model.requests import ModelDefaults
from infer.model.weight_check import check_weights
from infer.plugins import Plugins
from infer.settings import Settings
from infer.tracing import Source, TracedModel


@dataclass(frozen=True)
class LoadedBase:
    """The parts of a loaded model that its adapters use too."""

    plugins: Plugins
    traced: TracedModel
    draft: TracedModel | None
    batcher: Batcher
    prompts: Prompts
    settings: Settings
    defaults: ModelDefaults

    def load_adapter(self, source: Source) -> Model:
        settings = self.settings.model_copy(update={"lora": Settings.check("setting", {"lora": source or ""}).lora})
        adapter = open_adapter(source, self.plugins.formats.all)
        traced = adapted_for_sharing(self.plugins, self.traced, adapter)
        check_weights(traced.graph, adapter.path)
        pooler = Pooler.of(traced, settings)
        prompts = self.prompts
        if tokenizer_source(traced) is not tokenizer_source(self.traced):
            tokenizer = tokenizer_as_set(self.plugins, traced, settings, self.defaults.owners)
            prompts = replace(prompts, tokenizer_or_error=tokenizer)
        number = start_adapter(self.plugins, self.batcher, traced, self.draft, may_cut_context=not settings.context)
        release = closing_files(adapter.tensors)
        model = AdaptedModel(self.batcher, prompts, settings, self.defaults, release, pooler, self.load_adapter)
        model._adapter = number
        return model


class AdaptedModel(Model):
    """A model whose requests run with one of its engine's adapters. Closing it leaves the engine to the others."""

    @property
    def healthy(self) -> bool:
        return super().healthy and self._adapter in self._engine.programs

    def probe(self, *_: object, **__: object) -> NoReturn:
        raise UsageError("an adapter that shares a model cannot be probed. Load the model with the setting lora.")

    def _check_health(self) -> None:
        super()._check_health()
        if not self.healthy:
            raise InferError("the adapter is closed. Load it again.")

    def _close_program(self) -> None:
        with self._engine.lock:
            with suppress(InferError), self._batcher.paused():  # A step may be running, unless the engine is unusable.
                pass
            program = self._engine.programs.pop(self._adapter, None)
            if program and not self._engine.lost:
                program.close()
