"""From what the user typed to an opened adapter. Those of `convert_lora_to_gguf.py` are read here."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path

from infer.checkpoints import hub
from infer.checkpoints.adapters import PEFT_CONFIG, PEFT_WEIGHTS, is_gguf_adapter
from infer.checkpoints.files import check_extents, damaged
from infer.checkpoints.gguf import GGUFReader, formats_by_type, stored_tensor
from infer.checkpoints.gguf_header import Header, read_header
from infer.checkpoints.hub import HubId
from infer.checkpoints.lora import Adapter, Update, paired, unusable
from infer.checkpoints.peft import read_peft
from infer.checkpoints.sources import Source, parse_hub_id, parse_source
from infer.errors import InferError
from infer.formats import Format

_ADAPTERS = f"a folder with PEFT's {PEFT_CONFIG}, a GGUF adapter, or the hub id of either"
_HUB = "https://huggingface.co/"
_TABLE = "token_embd.weight"


def open_adapter(source: Source, formats: Sequence[Format]) -> Adapter:
    """Open a folder, a file or a hub id. No weight is read."""
    try:
        path = _locate(source)
        if os.path.lexists(path / PEFT_CONFIG):
            return read_peft(path, formats)
        if GGUFReader().accepts(path):
            return _read_gguf(read_header(path), formats)
    except OSError as error:
        raise InferError(
            f"cannot read {source}: {error.strerror}. Check the path in lora, and its permissions."
        ) from error
    raise InferError(f"{path} is not an adapter. Give {_ADAPTERS}.")


def _locate(source: Source) -> Path:
    path = Path(os.path.expanduser(source))
    if path.name in (PEFT_CONFIG, PEFT_WEIGHTS) and path.exists():
        return path.parent
    if path.is_file() or os.path.lexists(path / PEFT_CONFIG):
        return path
    if not path.exists() and not (isinstance(source, str) and parse_hub_id(source)):
        raise InferError(f"no such file or folder: {path}. For lora, give {_ADAPTERS}.")
    found = parse_source(source)
    return hub.fetch_adapter(found) if isinstance(found, HubId) else found


def _read_gguf(header: Header, formats: Sequence[Format]) -> Adapter:
    path = header.path
    alpha = _alpha_of(header)
    by_type = formats_by_type([header], formats)
    tensors = {entry.name: stored_tensor(header, entry, by_type) for entry in header.entries}
    if len(tensors) < len(header.entries):
        raise damaged(path, "one of its tensors appears twice")
    check_extents(path, len(header.data), tensors.values())

    firsts, seconds = (
        {name.removesuffix(ending): tensors.pop(name) for name in list(tensors) if name.endswith(ending)}
        for ending in (".lora_a", ".lora_b")
    )
    updates = {}
    for name, (first, second) in paired(path, firsts, seconds).items():
        rank = max((*second.shape[-1:], 1))  # A misshapen tensor is refused with the others.
        is_table = name == _TABLE
        updates[name] = Update(first, second, alpha / rank if alpha else 1.0, is_table, is_transposed=is_table)
    address = str(header.metadata.get("general.base_model.0.repo_url"))
    base = address.removeprefix(_HUB) if address.startswith(_HUB) else None
    return Adapter(path, "gguf", updates, tensors, base, str(header.metadata.get("general.architecture")))


def _alpha_of(header: Header) -> float:
    """As in llama.cpp, an alpha of 0 means that the updates are not scaled. Other kinds of adapter are refused."""
    metadata = header.metadata
    if not is_gguf_adapter(metadata):
        raise InferError(f"{header.path} is not an adapter, by its general.type. Give {_ADAPTERS}.")
    kind = str(metadata.get("adapter.type"))
    if kind != "lora":
        raise unusable(header.path, f"its adapter.type is {kind!r:.80}, and only lora is supported", "Use another")
    if "adapter.alora.invocation_tokens" in metadata:
        problem = "it has adapter.alora.invocation_tokens, and activated LoRA is not supported"
        raise unusable(header.path, problem, "Use another")
    alpha = metadata.get("adapter.lora.alpha", 0.0)
    if not isinstance(alpha, int | float) or not math.isfinite(alpha):
        raise damaged(header.path, f"its adapter.lora.alpha is {alpha!r:.80}, which is not a number")
    return alpha
