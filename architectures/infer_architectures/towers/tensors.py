"""Finds a tower's tensors in a checkpoint, and brings those that files lay out differently into one layout."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from infer import layers as nn
from infer.architecture import Misfit, Name, Tensors, check_shape
from infer.checkpoints import StoredTensor, computed
from infer_architectures.towers.config import TowerConfig

GGUF_PATCH = "v.patch_embd.weight"
GGUF_POSITIONS = "v.position_embd.weight"
GGUF_PROJECTION = "mm.input_projection.weight"
_OWN = re.compile(r"(model\.)?(vision_tower|vision_embedder|embed_vision|multi_modal_projector)\.|v\.|mm\.(?!a\.)")


def own_tensors(tensors: Tensors) -> dict[str, StoredTensor]:
    """The tensors for images, without those for text and sound, and without the prefixes that only some files have."""
    found = {name: tensor for name, tensor in tensors.items() if _OWN.match(name)}
    return dict(nn.rename_tensors(found, lambda name: name.removeprefix("model.").replace(".vision_model.", ".")))


def with_bias(entry: str, hf: str, gguf: str, *shape: str) -> dict[str, Name]:
    """The entries for a matrix or a LayerNorm that has a bias. A norm's is an entry of its own."""
    weight = Name(f"{hf}.weight", f"{gguf}.weight", shape, biased="width")
    bias = Name(f"{hf}.bias", f"{gguf}.bias", shape, typical=0.0)
    return {entry: weight} | ({f"{entry}_bias": bias} if len(shape) == 1 else {})


def reshaped(tensor: StoredTensor, old: tuple[int, ...], new: tuple[int, ...]) -> StoredTensor:
    check_shape(tensor, old)
    return replace(tensor, shape=new)


def with_axes_swapped(tensor: StoredTensor, axes: tuple[int, int, int, int], shape: tuple[int, ...]) -> StoredTensor:
    """A tensor of a new `shape`, whose values are those of the old one as four `axes`, with the middle two swapped."""
    if tensor.format.weights != 1:
        raise Misfit(f"it stores the tensor {tensor.name} as {tensor.format.name}, and only plain floats are read")
    return computed(tensor, shape, lambda: np.ravel(tensor.data.reshape(*axes, -1).swapaxes(1, 2)))


def patch_matrix(tensor: StoredTensor, config: TowerConfig) -> StoredTensor:
    """The patch embedding as a matrix over [channel, y, x]. A linear layer, or MLX's convolution, has channels last."""
    shape = config.width, config.patch_values
    convolution = config.width, 3, config.patch, config.patch
    if tensor.name == GGUF_PATCH and len(tensor.shape) == 2:
        return tensor
    if len(tensor.shape) == 4 and tensor.shape[1] == 3:
        return reshaped(tensor, convolution, shape)
    check_shape(tensor, (config.width, config.patch, config.patch, 3) if len(tensor.shape) == 4 else shape)
    return with_axes_swapped(tensor, (config.width, config.patch**2, 3, 1), shape)


def with_patch_convolution(tensors: Tensors, config: TowerConfig) -> dict[str, StoredTensor]:
    """Undo `patch_matrix`, for writing an `mmproj` file."""
    return {**tensors, GGUF_PATCH: replace(tensors[GGUF_PATCH], shape=(config.width, 3, config.patch, config.patch))}
