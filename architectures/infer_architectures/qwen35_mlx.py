"""MLX's copies of Qwen3.5. Their norms hold 1 + w where the original's hold w, and only their layout says so."""

from __future__ import annotations

import re

from infer.architecture import Misfit, Tensors
from infer.checkpoints.views import shifted

_NORM = re.compile(r".*(\.input_layernorm|\.post_attention_layernorm|model\.norm|\.q_norm|\.k_norm)\.weight")


def with_original_norms(tensors: Tensors) -> Tensors:
    """A checkpoint's tensors, with the 1 taken out of the norms again if it is one of MLX's."""
    if not _is_mlx_copy(tensors):
        return tensors
    return {name: shifted(tensor, -1.0) if _NORM.fullmatch(name) else tensor for name, tensor in tensors.items()}


def _is_mlx_copy(tensors: Tensors) -> bool:
    """MLX folds the norms as it turns the convolutions to [channels, taps, 1] and puts `language_model` first.

    With only one of the two signs, mlx-lm and mlx-vlm disagree about the norms.
    """
    convolutions = [tensor for name, tensor in tensors.items() if name.endswith(".linear_attn.conv1d.weight")]
    turned = [tensor for tensor in convolutions if tensor.shape[-1:] == (1,)]
    has_mlx_names = "language_model.model.norm.weight" in tensors
    if has_mlx_names and turned and len(turned) == len(convolutions):
        return True
    if turned or (has_mlx_names and not convolutions):
        raise Misfit("it is only partly in MLX's layout, so it does not say whether 1 has been added to its norms")
    return False
