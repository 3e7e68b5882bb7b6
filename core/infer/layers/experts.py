"""Mixtures of experts: their config, their tensors and their block."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from pydantic import model_validator

from infer.checkpoints import StoredTensor
from infer.checkpoints.views import alternate_rows, as_matrix, stacked, transposed
from infer.config import Positive, count, key
from infer.graph.builder import Tensor
from infer.graph.ir import Constant, Weight
from infer.layers.decoder import DecoderConfig, decoder_tensors, layer_name
from infer.layers.functions import ActivationFunction, silu
from infer.ops import Experts, Floats, Gating, Mix, Route
from infer.weights import Misfit, Name, Tensors, Weights, check_shape, rename_tensors

_KINDS = {"w1": "gate", "w3": "up", "w2": "down"}
_SINGLE = (
    (r"(?P<stem>.+\.experts)\.(?P<number>\d+)\.(?P<kind>gate|up|down|w[123])(_proj)?\.weight", "{}.{}_proj"),
    (r"(?P<stem>blk\.\d+)\.ffn_(?P<kind>gate|up|down)\.(?P<number>\d+)\.weight", "{}.ffn_{}_exps.weight"),
)


class MixtureConfig(DecoderConfig):
    """The settings of a decoder with experts, of which `chosen` are used for each token."""

    experts: int = count("num_local_experts", "num_experts", "expert_count")  # type: ignore[assignment]
    chosen: int = count("num_experts_per_tok", "top_k_experts", "expert_used_count", default=0)
    stated_expert_width: int = count("moe_intermediate_size", "expert_feed_forward_length", default=0)
    renormalize: bool = key("norm_topk_prob", "expert_weights_norm", default=True)
    routing_scale: Positive = key("routed_scaling_factor", "expert_weights_scale", default=1.0)
    expert_gating_func: Literal[1] = 1
    """GGUF's number for softmax."""
    expert_group_count: Literal[0, 1] = 0

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.experts and not 0 < self.chosen <= self.experts:
            raise ValueError(f"it gives each token {self.chosen} experts (num_experts_per_tok), of {self.experts}")
        return self

    def to_gguf(self) -> dict[str, Any]:
        return {name: v for name, v in super().to_gguf().items() if self.experts or not name.startswith("expert_")}

    @property
    def expert_width(self) -> int:
        return self.stated_expert_width or self.mlp_width

    @property
    def route(self) -> Route:
        return Route(self.chosen, normalize=self.renormalize, scale=self.routing_scale)


# Every expert is chosen, so that rounding cannot send a token elsewhere on one backend than on another.
TINY_MIXTURE = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 32}


def expert_names(block: str = "mlp.", router: str = "gate") -> dict[str, Name]:
    """The table's entries for the router and the experts. `block` and `router` are parts of Hugging Face's names."""

    def stack(kind: str, *shape: str) -> Name:
        hf = f"model.layers.{{}}.{block}experts.{kind}_proj"
        return Name(hf, f"blk.{{}}.ffn_{kind}_exps.weight", ("experts", *shape))

    return {
        "router": layer_name(block + router, "ffn_gate_inp", "experts", "width", precision="full"),
        "gates": stack("gate", "expert_width", "width"),
        "ups": stack("up", "expert_width", "width"),
        "downs": stack("down", "width", "expert_width"),
    }


def mixture_tensors(tensors: Tensors, config: MixtureConfig) -> Tensors:
    """The tensors of `decoder_tensors`, with each layer's experts in three stacks."""
    named = rename_tensors(decoder_tensors(tensors, config), _mixture_name)
    return stack_experts(named, config.experts, config.width, config.expert_width) if config.experts else named


def _mixture_name(name: str) -> str:
    """Mixtral has a name of its own for the block, and MLX for the stacks."""
    name = name.replace(".block_sparse_moe.", ".mlp.")
    return re.sub(r"\.(switch_mlp|experts\.switch_glu)\.(\w+)\.weight$", r".experts.\2", name)


def route(logits: Tensor, config: MixtureConfig, bias: Constant | None = None) -> Tensor:
    """Choose each token's experts. The bias decides who is chosen, never how much they count."""
    return logits.step.apply(config.route, logits, *([bias] if bias else []))[0]


def mix_experts(
    x: Tensor,
    routing: Tensor,
    w: Weights,
    activation: ActivationFunction | Gating = silu,
    factors: Constant | None = None,
    *,
    biases: tuple[Constant, Constant, Constant] | None = None,
) -> Tensor:
    """The weighted sum of the chosen experts' gated MLPs. `factors` has one more weight for each expert.

    `biases` are those of gate, up and down, each as [experts, outputs].
    """
    count = w.downs.width // x.width
    experts = Experts(activation if isinstance(activation, Gating) else activation.formula, count)
    stacks = w.gates, w.ups, w.downs
    joined = [_joined_biases(biases, stacks, count)] if biases else []
    (outputs,) = x.step.apply(experts, x, routing, *stacks, *joined)
    return x.step.apply(Mix(), outputs, routing, *([factors] if factors else []))[0]


def _joined_biases(biases: Sequence[Constant], stacks: Sequence[Weight], count: int) -> Constant:
    """One constant in which each expert's biases lie together, as `Experts` takes them."""
    for bias, stack in zip(biases, stacks, strict=True):
        if bias.width != stack.width:
            raise ValueError(f"{bias.name} has {bias.width} values, and {stack.stored.name} has {stack.width} rows")

    def read() -> Floats:
        return np.hstack([bias.read().reshape(count, -1) for bias in biases]).ravel()

    return replace(biases[0], width=sum(bias.width for bias in biases), read=read)


def stack_experts(tensors: Tensors, count: int, width: int, inner: int) -> Tensors:
    """One stack [experts, outputs, inputs] for each projection, from separate tensors or from fused gate and up."""
    result = dict(tensors)
    singles = defaultdict[tuple[str, str], dict[int, StoredTensor]](dict)
    for name in tensors:
        for pattern, target in _SINGLE:
            match = re.fullmatch(pattern, name)
            if match and int(match["number"]) < count:
                kind = _KINDS.get(match["kind"], match["kind"])
                singles[target.format(match["stem"], kind), kind][int(match["number"])] = result.pop(name)
    for (name, kind), experts in singles.items():
        if name in result:
            raise Misfit(f"it has both the tensor {name} and a tensor for each expert")
        result[name] = _stack(_in_order(experts, count, (width, inner) if kind == "down" else (inner, width)))

    for name in [name for name in result if re.search(r"(experts\.gate_up_proj|ffn_gate_up_exps\.weight)$", name)]:
        fused = result.pop(name)
        down_name = name.replace("gate_up", "down")
        down = result.get(down_name)
        for part in (name.replace("gate_up", "gate"), name.replace("gate_up", "up")):
            if part in result:
                raise Misfit(f"it has both the tensor {name} and {part}, which is half of it")
        is_transposed = down and (fused.shape, down.shape) == ((count, width, 2 * inner), (count, inner, width))
        if down and is_transposed and fused.format.weights == down.format.weights == 1:
            fused, result[down_name] = (transposed_experts(each, count) for each in (fused, down))
        check_shape(fused, (count, 2 * inner, width))
        halves = _parts(fused, 2 * count)
        result |= {name.replace("gate_up", kind): _stack(halves[n::2]) for n, kind in enumerate(("gate", "up"))}
    return result


def transposed_experts(stack: StoredTensor, count: int) -> StoredTensor:
    """A stack of `count` experts in plain floats, from [experts, inputs, outputs] to [experts, outputs, inputs]."""
    return _stack(list(map(transposed, _parts(stack, count))))


def deinterleaved_experts(fused: StoredTensor, count: int, outputs: int) -> tuple[StoredTensor, StoredTensor]:
    """The even and the odd ones of the `outputs` of each of `count` experts: of their matrices, or of their biases."""
    columns = math.prod(fused.shape) // (count * outputs)
    if columns % fused.format.weights:
        raise Misfit(f"the tensor {fused.name} is in {fused.format.name}, whose blocks cannot be parted")
    experts = _parts(as_matrix(fused, columns), count)
    even, odd = (_stack([alternate_rows(expert, parity) for expert in experts]) for parity in (0, 1))
    return even, odd


def _in_order(experts: dict[int, StoredTensor], count: int, shape: tuple[int, int]) -> list[StoredTensor]:
    known, first = next(iter(experts.items()))
    for number in range(count):
        if number not in experts:
            start, _, end = first.name.rpartition(f".{known}.")
            raise Misfit(f"it lacks the tensor {start}.{number}.{end}")
        check_shape(experts[number], shape)
        if experts[number].format is not first.format:
            raise Misfit(f"the tensors {experts[number].name} and {first.name} differ in format")
    return [as_matrix(experts[number], shape[1]) for number in range(count)]


def _parts(stack: StoredTensor, count: int) -> list[StoredTensor]:
    matrix = as_matrix(stack, stack.shape[-1])
    rows = matrix.shape[0] // count
    return [matrix.rows(n * rows, (n + 1) * rows) for n in range(count)]


def _stack(matrices: list[StoredTensor]) -> StoredTensor:
    return replace(stacked(matrices), shape=(len(matrices), *matrices[0].shape))
