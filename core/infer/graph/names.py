"""Names for a graph's activations, such as `layers.3.q`. They follow from the weights, so a forward declares none."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from infer.graph.ir import Activation, Constant, Graph, Node, Origin, Weight, inputs_of
from infer.graph.lora import add_update
from infer.ops import Average, Elementwise, Embed, LayerNorm, MatMul, RmsNorm, Select


@dataclass(frozen=True)
class ActivationName:
    """The name of an activation: its layer, if it is in one, and its role there."""

    layer: int | None
    role: str

    @property
    def name(self) -> str:
        return self.role if self.layer is None else f"layers.{self.layer}.{self.role}"


def activation_names(graph: Graph) -> dict[Activation, ActivationName]:
    """Name every activation, in the order that they are computed."""
    layers = dict(zip(graph.nodes, layers_of(graph.nodes), strict=True))
    layer_of = {output: layer for node, layer in layers.items() for output in node.outputs}
    roles = {output: _role(node) for node in graph.nodes for output in node.outputs}
    biases = {weight.bias for weight in inputs_of(graph.nodes, Weight)}
    for node in graph.nodes:  # The name of a product goes to its sum with an adapter's update, and then with its bias.
        is_update = node.op == Elementwise(add_update)
        product = node.inputs[0] if node.inputs else None
        if isinstance(product, Activation) and (is_update or not biases.isdisjoint(node.inputs)):
            roles[node.outputs[0]] = roles[product]
            roles[product] += "_base" if is_update else "_unbiased"

    last_of_layer = {layer: activation for activation, layer in layer_of.items() if layer is not None}
    roles |= dict.fromkeys(last_of_layer.values(), "output")
    read_by_layers = inputs_of((node for node, layer in layers.items() if layer is not None), Activation)
    embedding = next((each for each in read_by_layers if layer_of[each] is None), None)
    if embedding:
        roles[embedding] = "embedding"
    roles[graph.result] = "pooled" if graph.has_pooling else "logits"

    stages = {}
    seen = Counter[ActivationName]()
    for activation, role in roles.items():
        stage = ActivationName(layer_of[activation], role)
        seen[stage] += 1
        stages[activation] = stage if seen[stage] == 1 else ActivationName(stage.layer, f"{role}_{seen[stage]}")
    return stages


def layers_of(nodes: Sequence[Node]) -> list[int | None]:
    """Each node's layer, which is that of the latest weight used. Nodes before and after the layers have None."""
    end = next((i for i, node in enumerate(nodes) if isinstance(node.op, Select | Average)), len(nodes))
    origins = [_origin(node) for node in nodes[:end]]
    last = max((i for i, origin in enumerate(origins) if origin and origin.layer is not None), default=0)
    layers: list[int | None] = []
    layer = None
    for i, origin in enumerate(origins):
        if origin and (origin.layer is not None or i > last):
            layer = origin.layer
        layers.append(layer)
    return layers + [None] * (len(nodes) - end)


def _origin(node: Node) -> Origin | None:
    return next((each.origin for each in node.inputs if isinstance(each, Weight | Constant) and each.origin), None)


def _role(node: Node) -> str:
    origin = _origin(node)
    if origin and isinstance(node.op, MatMul | Embed | RmsNorm | LayerNorm):
        return origin.entry
    if isinstance(node.op, Elementwise) and getattr(node.op.formula, "__name__", "").isidentifier():
        return node.op.formula.__name__
    return re.sub(r"(?<=.)(?=[A-Z])", "_", type(node.op).__name__).lower()
