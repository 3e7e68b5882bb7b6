"""Reads from a file's metadata which matrices are rotated, and refuses whatever would be run wrongly."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from infer.architecture import Constant, Transform, Wrapping
from infer.checkpoints import Checkpoint
from infer.config import keys_under
from infer.errors import InferError

PREFIX = "prism.hadamard."
TABLE = "token_embd.weight"
HEAD = "output.weight"


class RotationKeys(BaseModel):
    """A file's `prism.hadamard.*` keys. An unknown one is refused, since it might change the transform."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    version: Literal[1, 2]
    tied_output: bool = False
    transform: Literal["normalized-sylvester-walsh-hadamard"]
    axis: Literal["input-last-dimension"]
    block_size: Annotated[int, Field(gt=0, le=2**16)]
    sign_mode: Literal["explicit", "identity"]
    sign_widths: tuple[Annotated[int, Field(gt=0)], ...] = ()
    sign_values: tuple[Literal[-1, 1], ...] = ()
    weight_names: tuple[str, ...]
    inverse_weight_names: tuple[Literal["token_embd.weight"], ...] = ()
    gdn_v_grouped: bool = False


class Rotation:
    """The weight transform that puts a Hadamard op around each matrix that a Bonsai file lists as rotated."""

    name = "hadamard"

    def wrap(self, checkpoint: Checkpoint) -> Mapping[str, Wrapping]:
        found = keys_under(checkpoint, PREFIX)
        if not found:
            return {}
        try:
            return _RotatedCheckpoint(checkpoint, RotationKeys.model_validate(found)).wrappings()
        except ValidationError as error:
            problem = error.errors()[0]
            reason = problem["msg"].replace("Input should", "it should", 1)
            fault = "is missing" if problem["type"] == "missing" else f"has {problem['input']!r:.80}: {reason}"
            raise checkpoint.unusable(f"its key {PREFIX}{problem['loc'][0]} {fault}") from None


class _RotatedCheckpoint:
    """Checks the keys against each other and against the tensors, and makes the transforms that they describe."""

    def __init__(self, checkpoint: Checkpoint, keys: RotationKeys) -> None:
        self._checkpoint = checkpoint
        self._keys = keys
        if keys.tied_output != (keys.version == 2):
            raise self._error("tied_output", "must be set in version 2, and only there")
        if keys.tied_output and (HEAD in checkpoint.tensors or not keys.inverse_weight_names):
            raise self._error("tied_output", f"is set, and there is an {HEAD} or {TABLE} is not rotated")
        if keys.block_size & (keys.block_size - 1):
            raise self._error("block_size", f"is {keys.block_size}, which is not a power of two")
        for key in ("sign_widths", "weight_names", "inverse_weight_names"):
            twice = [entry for entry, count in Counter(getattr(keys, key)).items() if count > 1]
            if twice:
                raise self._error(key, f"has {twice[0]} twice")
        if sum(keys.sign_widths) != len(keys.sign_values):
            raise self._error("sign_widths", f"adds up to {sum(keys.sign_widths)}, for {len(keys.sign_values)} signs")
        ends = itertools.accumulate(keys.sign_widths)
        self._signs = {
            n: _signs(keys.sign_values[end - n : end]) for n, end in zip(keys.sign_widths, ends, strict=True)
        }
        if keys.sign_mode == "identity":
            self._signs.clear()

    def wrappings(self) -> dict[str, Wrapping]:
        keys = self._keys
        result = {name: Wrapping(self._transform("weight_names", name)) for name in keys.weight_names}
        for name in keys.inverse_weight_names:
            as_head = self._transform("tied_output", name) if keys.tied_output else None
            result[name] = Wrapping(as_head, self._transform("inverse_weight_names", name, inverse=True))
        return result

    def _transform(self, key: str, name: str, *, inverse: bool = False) -> Transform:
        tensor = self._checkpoint.tensors.get(name)
        if tensor is None or len(tensor.shape) != 2:
            raise self._error(key, f"lists {name}, which is {'not a matrix' if tensor else 'missing'}")
        block = self._keys.block_size
        width = tensor.shape[1]
        if width % block:
            raise self._error("block_size", f"is {block}, which does not divide the {width} inputs of {name}")
        if width not in self._signs:
            if self._keys.sign_mode == "explicit":
                raise self._error("sign_widths", f"lacks {width}, the inputs of {name}")
            self._signs[width] = _signs([1] * width)
        regrouped = self._keys.gdn_v_grouped and name.endswith(".ssm_out.weight")
        from infer_bonsai.hadamard import Hadamard

        return Transform(Hadamard(block, inverse, self._heads(width) if regrouped else None), (self._signs[width],))

    def _heads(self, width: int) -> tuple[int, int, int]:
        """The value heads come tiled. Rotated columns cannot be reordered, so the activations are."""
        prefix = self._checkpoint.architecture
        metadata = self._checkpoint.metadata
        match metadata.get(f"{prefix}.ssm.group_count"), metadata.get(f"{prefix}.ssm.time_step_rank"):
            case int(key_heads), int(heads) if min(key_heads, heads) > 0 and heads % key_heads == width % heads == 0:
                return heads // key_heads, key_heads, width // heads
        raise self._error("gdn_v_grouped", "is set, and the model has no such heads")

    def _error(self, key: str, problem: str) -> InferError:
        return self._checkpoint.unusable(f"its key {PREFIX}{key} {problem}")


def _signs(values: Sequence[int]) -> Constant:
    return Constant("signs", len(values), lambda: np.array(values, np.float32))
