"""MLX's copies of Qwen3.5 and Qwen3-Next. Their norms hold 1 + w in place of w, and only their layout says so."""

from __future__ import annotations

import re

import numpy as np
from numpy.typing import NDArray

from infer.architecture import Misfit, Tensors
from infer.checkpoints import StoredTensor

_NORM = re.compile(r".*(\.input_layernorm|\.post_attention_layernorm|model\.norm|\.q_norm|\.k_norm)\.weight")


class _MinusOne(StoredTensor):
    """A norm's weights, from which 1 is subtracted as they are decoded."""

    def decode(self) -> NDArray[np.float32]:
        return super().decode() - np.float32(1)


def with_original_norms(tensors: Tensors, mlx_name: str = "language_model.model.norm.weight") -> Tensors:
    """A checkpoint's tensors, with the 1 taken out of the norms again if it is one of MLX's.

    `mlx_name` is a part of some tensor's name that only MLX's copies of the family have.
    """
    if not _is_mlx_copy(tensors, mlx_name):
        return tensors
    restored = dict(tensors)
    for name, tensor in tensors.items():
        if _NORM.fullmatch(name):
            restored[name] = _MinusOne(tensor.name, tensor.shape, tensor.format, tensor.source, tensor.offset)
    return restored


def _is_mlx_copy(tensors: Tensors, mlx_name: str) -> bool:
    """MLX folds the norms as it transposes the convolutions to [channels, taps, 1] and renames tensors.

    With only one of the two signs, mlx-lm and mlx-vlm disagree about the norms.
    """
    convolutions = [tensor for name, tensor in tensors.items() if name.endswith(".linear_attn.conv1d.weight")]
    transposed = [tensor for tensor in convolutions if tensor.shape[-1:] == (1,)]
    has_mlx_names = any(mlx_name in name for name in tensors)
    if has_mlx_names and transposed and len(transposed) == len(convolutions):
        return True
    if transposed or (has_mlx_names and not convolutions):
        raise Misfit("it is only partly in MLX's layout, so it does not say whether 1 has been added to its norms")
    return False
