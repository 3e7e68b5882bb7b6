"""Downloads all that a model on the hub needs to run with no network."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from infer.checkpoints.adapters import IsAdapter
from infer.checkpoints.hub import HubId
from infer.checkpoints.hub_download import pulling
from infer.checkpoints.sources import parse_hub_id
from infer.errors import InferError
from infer.model.loading import closing_files
from infer.model.lora.finding import trace_base
from infer.model_stores import PullProgress
from infer.plugins import Plugins
from infer.tracing import NoTower, TracedModel, find_head, trace, trace_tower

log = logging.getLogger("infer")

_HUB_HOST = re.compile(r"^(hf://|(https?://)?(huggingface|hf)\.co/)")


def hub_id_in(text: str) -> HubId | None:
    """Parse a hub id, which may have the hub's host in front and `:latest` for no tag, as other programs write it."""
    hub_id = parse_hub_id(_HUB_HOST.sub("", text))
    return replace(hub_id, tag=None) if hub_id and hub_id.tag == "latest" else hub_id


def download(plugins: Plugins, model: HubId, progress: Callable[[PullProgress], None]) -> None:
    """Open the model as a load would, so that one which cannot run is refused before its weights are downloaded."""
    with pulling(lambda *report: progress(PullProgress(*report))):
        try:
            traced = trace(plugins, str(model), None)
        except IsAdapter:
            traced, _ = trace_base(plugins, str(model), None)
        try:
            _download_companions(plugins, traced.found_at or str(model), traced)
        finally:
            closing_files(traced.tensors)()


def _download_companions(plugins: Plugins, source: str, model: TracedModel) -> None:
    """The vision tower and the multi-token head of a GGUF model are files of their own. It runs without them."""
    if model.checkpoint.convention != "gguf":
        return
    try:
        if model.architecture.vision:
            with suppress(NoTower):
                trace_tower(plugins, source, model, model.architecture.vision, None)
        find_head(plugins, source, model, other_repos=False)
    except InferError as error:
        log.warning("%s runs, but a file that goes with it was left out: %s", source, error)
