"""LoRA adapters as PEFT saves them: `adapter_config.json` and `adapter_model.safetensors`."""

from __future__ import annotations

import logging
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import SchemaError, SchemaValidator, core_schema

from infer.checkpoints.adapters import PEFT_CONFIG, PEFT_WEIGHTS, refuse_pickled_adapter
from infer.checkpoints.base import StoredTensor
from infer.checkpoints.files import damaged, read_json
from infer.checkpoints.huggingface import WEIGHTS, read_dense_layers, read_modules
from infer.checkpoints.lora import Adapter, Update, paired, unusable
from infer.checkpoints.safetensors import read_safetensors
from infer.formats import Format
from infer.settings import explain

log = logging.getLogger("infer")

T = TypeVar("T")

_MAX_CONFIG_VALUES = 1 << 16
_MAX_PATTERNS = 1 << 12
_PREFIX = "base_model.model."
# The adapter's own name, usually `default`, is left in by those who save a state dict themselves.
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<lookup>embedding_)?(?P<factor>[AB])(\.(?!bias$)[^.]+)??(\.weight)?")
_SAVED = re.compile(r"(?P<module>.+?)(\.base_layer|\.modules_to_save(\.[^.]+)?)?\.(?P<parameter>[^.]+)")

_VARIANTS = {
    "use_dora": "DoRA",
    "lora_bias": "a bias of its own on each update",
    "layer_replication": "repeated layers",
    "target_parameters": "updates of bare parameters, such as stacks of experts",
    "trainable_token_indices": "single trained tokens",
    "alora_invocation_tokens": "activated LoRA",
    "invocation_string": "activated LoRA",
}
"""The keys that change the arithmetic. So may any other that is named `use_*` or `*_config`, apart from the next."""
_ONLY_FOR_TRAINING = frozenset(
    f"{method}_config" for method in ("megatron", "runtime", "loftq", "eva", "corda", "astra", "lora_ga", "velora")
)
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
"""The values of `init_lora_weights` that leave the base as it is. PiSSA and others take a part out of its weights."""

_Rank = Annotated[int, Field(gt=0)]
_Alpha = Annotated[float, Field(ge=-1e12, le=1e12)]


class _Config(BaseModel):
    """The keys of `adapter_config.json` that are heeded, with PEFT's defaults."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    base_model_name_or_path: str = ""
    revision: str = ""
    r: _Rank = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool = False
    rank_pattern: Annotated[dict[str, _Rank], Field(max_length=_MAX_PATTERNS)] = {}
    alpha_pattern: Annotated[dict[str, _Alpha], Field(max_length=_MAX_PATTERNS)] = {}
    target_modules: frozenset[str] | str = ""
    exclude_modules: frozenset[str] | str = ""
    layers_to_transform: frozenset[int] | int = frozenset()
    modules_to_save: frozenset[str] = frozenset()
    ensure_weight_tying: bool = False

    @property
    def layers(self) -> frozenset[int]:
        layers = self.layers_to_transform
        return frozenset([layers]) if isinstance(layers, int) else layers

    @property
    def has_every_layer(self) -> bool:
        if isinstance(self.target_modules, str) or self.layers or self.exclude_modules:
            return False
        return not any(re.search(r"\d\.", target) for target in self.target_modules)

    def targets(self, module: str) -> bool:
        """Whether PEFT would load the module's tensors.

        An expression is not tested: it was written for the modules' names in one version of transformers.
        """
        if not isinstance(self.exclude_modules, str) and _ends_with_any(module, self.exclude_modules):
            return False
        if isinstance(self.target_modules, str) or not self.target_modules or module in self.target_modules:
            return True
        layer = re.search(r"\.(\d{1,9})\.", module)
        if self.layers and not (layer and int(layer[1]) in self.layers):
            return False
        is_maybe_tied = self.ensure_weight_tying and not layer
        return is_maybe_tied or _ends_with_any(module, self.target_modules)


def read_peft(folder: Path, formats: Sequence[Format]) -> Adapter:
    config = _read_config(folder)
    refuse_pickled_adapter(folder, os.listdir(folder))
    factors: dict[str, dict[str, StoredTensor]] = {"A": {}, "B": {}}
    lookups = set()
    saved = {}
    for name, tensor in read_safetensors(folder / PEFT_WEIGHTS, formats).items():
        factor = _FACTOR.fullmatch(name.removeprefix(_PREFIX))
        whole = _SAVED.fullmatch(name.removeprefix(_PREFIX))
        if factor:
            if factors[factor["factor"]].setdefault(factor["module"], tensor) is not tensor:
                raise unusable(folder, f"it has several adapters for {factor['module']}", "Save one of them alone")
            if factor["lookup"]:
                lookups.add(factor["module"])
        elif not whole or ".lora_" in name:
            raise unusable(folder, f"it has the tensor {name}, which is no part of plain LoRA")
        elif not whole["module"].endswith(".original_module"):
            saved[f"{whole['module']}.{whole['parameter']}"] = tensor

    rank_of = _by_pattern(folder, config.rank_pattern, config.r)
    alpha_of = _by_pattern(folder, config.alpha_pattern, config.lora_alpha)
    updates = {}
    untargeted = []
    for module, (first, second) in paired(folder, factors["A"], factors["B"]).items():
        if not config.targets(module):
            untargeted.append(module)
            continue
        rank = rank_of(module)
        if first.shape[:1] != (rank,):
            problem = f"its config gives {module} the rank {rank}, and {first.name} has the shape {list(first.shape)}"
            raise unusable(folder, problem, f"Use the {PEFT_CONFIG} that was saved with its weights")
        scale = alpha_of(module) / (math.sqrt(rank) if config.use_rslora else rank)
        updates[f"{module}.weight"] = Update(first, second, scale, is_lookup=module in lookups)
    if untargeted:
        message = "as in PEFT, %d updates in %s are not applied, since its config leaves them out. One is %.200r."
        log.warning(message, len(untargeted), folder, untargeted[0])

    copies = (name for name in saved if _ends_with_any(name.rpartition(".")[0], config.modules_to_save))
    untied = frozenset(() if config.ensure_weight_tying else copies)
    modules = read_modules(folder)
    for dense in (each["path"] for each in modules if each["type"] == "Dense"):
        if not (folder / dense / WEIGHTS).exists():
            raise unusable(folder, f"its dense layer {dense} has no {WEIGHTS}", "Download or save it again")
    saved |= read_dense_layers(folder, modules, formats)
    base = _base_of(folder, config)
    return Adapter(
        folder, "hf", updates, saved, base, untied=untied, has_every_layer=config.has_every_layer, modules=modules
    )


def _read_config(folder: Path) -> _Config:
    file = folder / PEFT_CONFIG
    values = read_json(file, _MAX_CONFIG_VALUES)
    _refuse_variants(folder, values)
    try:
        return _Config.model_validate({name: value for name, value in values.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        raise damaged(
            file, f"it sets {problem['loc'][0]} to {problem['input']!r:.80}, but {explain(problem)}"
        ) from None


def _refuse_variants(folder: Path, values: Mapping[str, Any]) -> None:
    kind = values.get("peft_type")
    if kind is None:
        advice = "Merge an adapter of MLX's with `mlx_lm.fuse`, and load the result"
        raise unusable(folder, f"its {PEFT_CONFIG} has no peft_type, so it is not one of PEFT's", advice)
    if kind != "LORA":
        raise unusable(folder, f"its peft_type is {kind!r:.80}, and only LORA is supported")
    for name, value in values.items():
        is_variant = name in _VARIANTS or name.startswith("use_") or name.endswith("_config")
        if value and is_variant and name != "use_rslora" and name not in _ONLY_FOR_TRAINING:
            raise unusable(
                folder, f"it sets {name} ({_VARIANTS.get(name, 'a variant of LoRA')}), which is not supported"
            )
    start = values.get("init_lora_weights")
    if (start.lower() if isinstance(start, str) else start) not in _PLAIN_STARTS:
        advice = "Save it as plain LoRA (`path_initial_model_for_weight_conversion` in PEFT), or merge it"
        raise unusable(folder, f"its init_lora_weights is {start!r:.80}, which changes the base's weights too", advice)


def _by_pattern(folder: Path, patterns: Mapping[str, T], default: T) -> Callable[[str], T]:
    """Gives a module the value of the first expression that matches the end of its name.

    Pydantic's engine takes linear time, whatever a file's expression is.
    """
    matchers = []
    for pattern, value in patterns.items():
        try:
            matchers.append((SchemaValidator(core_schema.str_schema(pattern=rf"^(.*\.)?({pattern})$")), value))
        except SchemaError:
            problem = f"its config has the pattern {pattern!r:.200}, which is not a plain regular expression"
            raise unusable(folder, problem, "Write it without look-arounds or back-references") from None
    return lambda module: next((value for matcher, value in matchers if matcher.isinstance_python(module)), default)


def _ends_with_any(module: str, endings: frozenset[str]) -> bool:
    parts = module.split(".")
    return any(".".join(parts[start:]) in endings for start in range(len(parts)))


def _base_of(folder: Path, config: _Config) -> str | None:
    """A relative path was written from wherever the training ran, which may be here or a folder above the adapter."""
    named = config.base_model_name_or_path
    if not named:
        return None
    for start in (Path(), folder, *folder.absolute().parents[:2]):
        path = start / os.path.expanduser(named)
        if os.path.exists(path) and not os.path.exists(path / PEFT_CONFIG):
            return os.path.realpath(path)
    return f"{named}@{config.revision}" if config.revision else named
