"""How an embedding model makes one vector from the hidden states of a text's tokens."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from infer.checkpoints import Checkpoint
from infer.config import size
from infer.graph.builder import Tensor
from infer.ops.gather import Average, Select, SelectFirst
from infer.weights import Misfit, Name, Weights

POOLING_TENSORS = {
    "dense": Name("{}_Dense.linear.weight", "dense_{}.weight", ("outputs", "inputs"), biased="bias", precision="high")
}
_GGUF_MODES = {1: "mean", 2: "cls", 3: "lasttoken", 4: "rank"}
_OPS = {"mean": Average(), "cls": SelectFirst(), "lasttoken": Select()}


class Dense(BaseModel):
    """A projection after the pooling."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    number: int
    inputs: int = size("in_features")
    outputs: int = size("out_features")
    bias: bool = True
    activation_function: Literal["torch.nn.modules.linear.Identity", "Identity"]
    use_residual: Literal[False] = False


class Pooling(BaseModel):
    """What follows an embedding model's last layer, under the keys of sentence-transformers."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    pooling_mode: Literal["mean", "cls", "lasttoken"]
    dense: tuple[Dense, ...] = ()
    modules: tuple[Literal["Transformer", "Pooling", "Dense", "Normalize"], ...] = ()
    default_prompt_name: None = None
    do_lower_case: Literal[False] = False

    @staticmethod
    def gather(checkpoint: Checkpoint, values: Mapping[str, Any], implied: str | None = None) -> dict[str, Any] | None:
        """The values to validate, or None if the files name no pooling and the family implies none."""
        if checkpoint.convention == "gguf":
            stated = values.get("pooling_type")
            mode = _GGUF_MODES.get(stated, stated) if isinstance(stated, int) else stated
            found: dict[str, Any] = {"dense": _dense_tensors(checkpoint)}
        else:
            modules = checkpoint.metadata.get("modules", [])
            mode = "+".join(mode for module in modules if module["type"] == "Pooling" for mode in _modes(module))
            defaults = {"activation_function": "Tanh"}
            dense = [defaults | m | {"number": n} for n, m in enumerate(modules) if m["type"] == "Dense"]
            found = {"dense": dense, "modules": [module["type"] for module in modules]}
            for module in modules:
                if "." in module["type"]:
                    raise checkpoint.unusable(
                        f"its modules.json names remote code ({module['type']}), which is never run"
                    )
                found |= {name: module[name] for name in ("default_prompt_name", "do_lower_case") if name in module}
        return found | {"pooling_mode": mode or implied} if mode or implied else None

    def to_gguf(self) -> dict[str, int]:
        keys = {"pooling_type": next(number for number, mode in _GGUF_MODES.items() if mode == self.pooling_mode)}
        for dense in self.dense:
            keys |= {f"dense_{dense.number}_feat_in": dense.inputs, f"dense_{dense.number}_feat_out": dense.outputs}
        return keys


class DecoderPooling(Pooling):
    """The pooling of a causal model, whose first token has seen nothing of the text."""

    pooling_mode: Literal["mean", "lasttoken"]


def pool(x: Tensor, w: Weights, settings: Pooling) -> Tensor:
    """One vector for each sequence: its tokens are pooled, and then go through any dense layers."""
    (x,) = x.step.apply(_OPS[settings.pooling_mode], x)
    for dense in settings.dense:
        if dense.inputs != x.width:
            raise Misfit(f"its dense layer {dense.number} takes {dense.inputs} values, and is given {x.width}")
        x @= w.at(dense.number, dense).dense
    return x


def _modes(module: Mapping[str, Any]) -> list[str]:
    named = module.get("pooling_mode")
    if named:
        return [str(mode) for mode in (named if isinstance(named, list) else [named])]
    flags = (name for name, is_on in module.items() if name.startswith("pooling_mode_") and is_on)
    return [re.sub(r"^pooling_mode_|_tokens?$", "", name) for name in flags] or ["none"]


def _dense_tensors(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    plain = {"bias": False, "activation_function": "Identity"}
    return [
        plain | {"number": number, "out_features": tensor.shape[0], "in_features": tensor.shape[-1]}
        for number in (2, 3)
        if (tensor := checkpoint.tensors.get(POOLING_TENSORS["dense"].gguf.format(number))) and tensor.shape
    ]
