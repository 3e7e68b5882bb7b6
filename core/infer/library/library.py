"""Gathers the models of all stores, follows names to files, and says which of them can run."""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from infer.errors import InferError, UsageError
from infer.model_stores import LibraryModel, PullProgress, UnknownModel, find_among

if TYPE_CHECKING:
    from infer.library.headers import HeaderReader
    from infer.plugins import Plugins

log = logging.getLogger("infer")

HUB = "hub"
NAMES = "names"


class Library:
    """The models on this machine. It looks at their folders at each call, and is safe to call from several threads."""

    def __init__(self, plugins: Plugins | None = None) -> None:
        from infer.plugins import Plugins

        self._plugins = plugins or Plugins()
        self._reported: set[str] = set()

    def models(self, *, unusable: bool = False) -> list[LibraryModel]:
        """The models that can run with no network, by name. With `unusable`, also those that have a `problem`."""
        stored = self._stored()
        first_of_each_name = {model.name: model for model in reversed(stored)}
        models = [self._completed(first_of_each_name[name], stored) for name in sorted(first_of_each_name)]
        return [model for model in models if unusable or not model.problem]

    def find(self, name: str) -> LibraryModel:
        """The model with a name or a hub id, which may have a `problem`. The name is never taken for a path."""
        stored = self._stored()
        return self._completed(_looked_up(name, stored), stored)

    def describe(self, name: str, path: str) -> LibraryModel:
        """What the headers say of a model that is in no store, by its absolute path."""
        return self._headers.described(LibraryModel(name, path, store=""))

    def pull(self, source: str, progress: Callable[[PullProgress], None] | None = None) -> LibraryModel:
        """Download or update the model with a hub id or a name, and its vision tower. It is never taken for a path.

        `progress` may raise to stop the download, and a later call goes on from there.
        """
        from infer.library.pulling import download, hub_id_in

        hub_id = hub_id_in(source)
        named = None if hub_id else self.named(source)
        if named:
            hub_id = None if os.path.isabs(named.source) else hub_id_in(named.source)
        elif hub_id is None:
            raise InferError(
                f"{source!r:.200} is not a hub id, and no model here has that name. Models are downloaded from the "
                "Hugging Face hub: give an id such as org/repo or org/repo:Q4_K_M."
            )
        if hub_id:
            download(self._plugins, hub_id, progress or (lambda _: None))
        return self.find(named.name if named else str(hub_id))

    def remove(self, name: str) -> int:
        """Delete a model, and return the bytes freed. Of a short name, only the name goes."""
        model = self.removable(name)
        return self._plugins.model_stores[model.store].remove(model)

    def removable(self, name: str) -> LibraryModel:
        """The model that `remove` would delete. A repository's id will do only if one model of it is here."""
        stored = self._stored()
        starts = f"{name.lower()}:", f"{name.lower()}@"
        in_repo = [model for model in stored if model.store == HUB and model.name.lower().startswith(starts)]
        if in_repo and not any(model.name.lower() == name.lower() for model in stored):
            if len(in_repo) > 1:
                names = ", ".join(model.name for model in in_repo)
                raise UsageError(f"{name} has {len(in_repo)} models here. Name those to remove: {names}.")
            return in_repo[0]
        return _looked_up(name, stored)

    def named(self, name: str) -> LibraryModel | None:
        """What a name other than a hub id stands for, with no header read. Its source is a path or a hub id."""
        stored = self._stored(with_hub=False, strict=False)
        model = find_among(stored, name)
        if model is None:
            self._stored(with_hub=False, strict=True)  # The name may be in a store that cannot be read.
            return None
        model = _followed(model, stored)
        if model.problem:
            raise InferError(model.problem)
        return model

    def _stored(self, *, with_hub: bool = True, strict: bool = False) -> list[LibraryModel]:
        """The user's own names come first, and so hide any other. Unless `strict`, a store that fails is reported."""
        models: list[LibraryModel] = []
        for store in sorted(self._plugins.model_stores, key=lambda store: store.name != NAMES):
            try:
                models += store.models() if with_hub or store.name != HUB else ()
            except (InferError, OSError) as error:
                message = f"cannot list the models of the store {store.name!r}: {error}"
                if strict:
                    raise InferError(message) from error
                if message not in self._reported:
                    self._reported.add(message)
                    log.warning("%s", message)
        return models

    def _completed(self, model: LibraryModel, stored: Sequence[LibraryModel]) -> LibraryModel:
        """The model with a path for its source, and with what its headers say."""
        from infer.library.hub_store import find_download

        model = _followed(model, stored)
        if not model.problem and not os.path.isabs(model.source):
            copy = find_download(model.source, stored)
            if copy is None:
                return replace(model, problem=f"{model.source} is not downloaded. Run `infer pull {model.name}`.")
            model = _based_on(model, copy)
        return model if model.problem else self._headers.described(model)

    @cached_property
    def _headers(self) -> HeaderReader:
        from infer.library.headers import HeaderReader

        return HeaderReader(self._plugins)


def _looked_up(name: str, stored: Sequence[LibraryModel]) -> LibraryModel:
    from infer.library.hub_store import find_download

    model = find_among(stored, name) or find_download(name, stored)
    if model is None:
        raise UnknownModel.of(name, stored)
    return model


def _followed(model: LibraryModel, stored: Sequence[LibraryModel]) -> LibraryModel:
    """Follow a name that stands for another name, up to a path or a hub id. None is passed twice."""
    from infer.checkpoints.sources import parse_hub_id

    if model.problem or os.path.isabs(model.source) or parse_hub_id(model.source):
        return model
    others = [each for each in stored if each is not model]
    base = find_among(others, model.source)
    if base is None:
        problem = f"{model.name} stands for {model.source!r:.200}, which is no file, hub id or other model. Correct it."
        return replace(model, problem=problem)
    return _based_on(model, _followed(base, others))


def _based_on(model: LibraryModel, base: LibraryModel) -> LibraryModel:
    """A name for another model has that one's files, and its own settings and defaults over that one's."""
    return replace(
        model,
        source=base.source,
        nbytes=base.nbytes,
        modified=base.modified,
        digest=hashlib.sha256(f"{model.digest} {base.digest}".encode()).hexdigest(),
        backend=model.backend or base.backend,
        settings={**base.settings, **model.settings},
        defaults=model.defaults.over(base.defaults),
        projector=base.projector,
        warnings=base.warnings,
        problem=base.problem,
    )
