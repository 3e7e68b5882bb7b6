"""How an embedding model makes one vector from the hidden states of a text's tokens, and a reranker one score."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, field_validator, model_validator

from infer.checkpoints import Checkpoint
from infer.config import size
from infer.graph.builder import Tensor
from infer.graph.ir import Weight
from infer.lang import Float, maximum, tanh
from infer.layers.classifier import CLASSIFIER, LABELS_KEY, Classifier, classify
from infer.layers.functions import ActivationFunction, concatenate, exact_gelu, sigmoid, silu
from infer.ops import Elementwise, Op
from infer.ops.gather import Average, Select, SelectFirst
from infer.ops.pooling import Maximum, Ordinal, RootOfCount
from infer.weights import Misfit, Name, Weights

POOLING_TENSORS = {
    "dense": Name("{}_Dense.linear.weight", "dense_{}.weight", ("outputs", "inputs"), biased="bias", precision="high"),
    "classifier": CLASSIFIER,
}
_GGUF_MODES = {1: "mean", 2: "cls", 3: "lasttoken", 4: "rank"}
_MODE_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""Each mode's key in older files. The results of several are joined in this order."""
_OPS: dict[str, Op] = {"mean": Average(), "cls": SelectFirst(), "lasttoken": Select(), "max": Maximum()}


def rectify(x: Float) -> Float:
    return maximum(x, 0.0)


relu = ActivationFunction(rectify)
_ACTIVATIONS = {"Tanh": ActivationFunction(tanh), "ReLU": relu, "GELU": exact_gelu, "SiLU": silu, "Sigmoid": sigmoid}


class Dense(BaseModel):
    """A projection after the pooling."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    number: int
    inputs: int = size("in_features")
    outputs: int = size("out_features")
    bias: bool = True
    activation_function: Literal["Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid"] = "Tanh"
    use_residual: Literal[False] = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding", "scores"] | None = None
    """It is `scores` for the last layer of a reranker."""

    @field_validator("activation_function", mode="before")
    @classmethod
    def _class_name(cls, path: object) -> object:
        return path.rpartition(".")[2] if isinstance(path, str) and path.startswith("torch.nn.") else path


class Pooling(BaseModel):
    """What follows the last layer of an embedding model or a reranker, under the keys of sentence-transformers."""

    model_config = ConfigDict(frozen=True, defer_build=True)
    modes: ClassVar[tuple[str, ...]] = tuple(_MODE_FLAGS)

    pooling_mode: str
    """One of the `modes`, or several with `+` between them."""
    dense: tuple[Dense, ...] = ()
    modules: tuple[Literal["Transformer", "Pooling", "Dense", "Dropout", "Normalize"], ...] = ()
    classifier: Classifier | None = None

    @field_validator("pooling_mode")
    @classmethod
    def _is_known(cls, mode: str) -> str:
        if not set(mode.split("+")) <= set(cls.modes):
            raise ValueError(f"it should be among {', '.join(cls.modes)}")
        return mode

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if re.search("Normalize.*Dense|Dense.*Pooling|Pooling.*Pooling", "".join(self.modules)):
            raise ValueError("its modules are not one Pooling, then any Dense, and then any Normalize")
        if self.gives_scores and self.dense and self.dense[-1].outputs != 1:
            raise ValueError(f"its last dense layer gives {self.dense[-1].outputs} scores, and a reranker has one")
        return self

    @staticmethod
    def gather(
        checkpoint: Checkpoint, values: Mapping[str, Any], implied: str | None = None, classified: str = "lasttoken"
    ) -> dict[str, Any] | None:
        """The values to validate, or None if the files name no pooling and the family implies none.

        `classified` is the mode that comes before the family's classifier, in a model that has one.
        """
        classifier = Classifier.gather(checkpoint, values)
        if checkpoint.convention == "gguf":
            stated = values.get("pooling_type")
            mode = _GGUF_MODES.get(stated, stated) if isinstance(stated, int) else stated
            found: dict[str, Any] = {"dense": _dense_tensors(checkpoint)}
        else:
            modules = checkpoint.metadata.get("modules", [])
            for module in modules:
                if "." in module["type"]:
                    raise checkpoint.unusable(
                        f"its modules.json names remote code ({module['type']}), which is never run"
                    )
            mode = "+".join(mode for module in modules if module["type"] == "Pooling" for mode in _modes(module))
            dense = [module | {"number": number} for number, module in enumerate(modules) if module["type"] == "Dense"]
            found = {"dense": dense, "modules": [module["type"] for module in modules]}
            classifier = None if mode else classifier
        if classifier:
            return found | {"pooling_mode": classified, "classifier": classifier}
        return found | {"pooling_mode": mode or implied} if mode or implied else None

    @property
    def gives_scores(self) -> bool:
        """Whether the model is a reranker."""
        return self.classifier is not None or any(dense.module_output_name == "scores" for dense in self.dense)

    def to_gguf(self) -> dict[str, Any]:
        mode = "rank" if self.classifier else self.pooling_mode
        numbers = {name: number for number, name in _GGUF_MODES.items()}
        if mode not in numbers:
            raise Misfit(f"GGUF has no pooling_type for its pooling, {mode}")
        keys: dict[str, Any] = {"pooling_type": numbers[mode]}
        for dense in self.dense:
            keys |= {f"dense_{dense.number}_feat_in": dense.inputs, f"dense_{dense.number}_feat_out": dense.outputs}
        return keys | ({LABELS_KEY: list(self.classifier.labels)} if self.classifier else {})


class DecoderPooling(Pooling):
    """The pooling of a causal model, whose first token has seen nothing of the text."""

    modes: ClassVar[tuple[str, ...]] = tuple(mode for mode in _MODE_FLAGS if mode != "cls")


def pool(x: Tensor, w: Weights, settings: Pooling, pooler: Weight | None = None) -> Tensor:
    """One vector for each sequence: its tokens are pooled, and then go through any dense layers and any classifier.

    `pooler` is a layer with a tanh that comes straight after the pooling, as before BERT's classifier.
    """
    parts = [_pooled(x, mode) for mode in settings.pooling_mode.split("+")]
    x = concatenate(*parts) if len(parts) > 1 else parts[0]
    if pooler:
        x = _ACTIVATIONS["Tanh"](x @ pooler)
    for dense in settings.dense:
        if dense.inputs != x.width:
            raise Misfit(f"its dense layer {dense.number} takes {dense.inputs} values, and is given {x.width}")
        x @= w.at(dense.number, dense).dense
        if dense.activation_function != "Identity":
            x = _ACTIVATIONS[dense.activation_function](x)
    return classify(x, w, settings.classifier) if settings.classifier else x


def _pooled(x: Tensor, mode: str) -> Tensor:
    if mode == "mean_sqrt_len_tokens":
        return x.apply(Average()) * x.apply(RootOfCount())
    if mode == "weightedmean":
        weights = x.apply(Ordinal())
        weighted = x * weights
        return weighted.apply(Average()).apply(Elementwise(operator.truediv), weights.apply(Average()))
    return x.apply(_OPS[mode])


def _modes(module: Mapping[str, Any]) -> list[str]:
    named = module.get("pooling_mode")
    if named:
        return [str(mode) for mode in (named if isinstance(named, list) else [named])]
    known = [mode for mode, flag in _MODE_FLAGS.items() if module.get(flag)]
    flags = (name for name, is_on in module.items() if name.startswith("pooling_mode_") and is_on)
    return known + [flag for flag in flags if flag not in _MODE_FLAGS.values()] or ["mean"]


def _dense_tensors(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    plain = {"bias": False, "activation_function": "Identity"}
    return [
        plain | {"number": number, "out_features": tensor.shape[0], "in_features": tensor.shape[-1]}
        for number in (2, 3)
        if (tensor := checkpoint.tensors.get(POOLING_TENSORS["dense"].gguf.format(number))) and tensor.shape
    ]
