"""What a multi-token head sees of the model that it drafts for, which is called its target."""

from __future__ import annotations

from dataclasses import replace

from infer.graph.builder import Step, Tensor
from infer.graph.ir import Activation, ExternalInput, Graph, Node, Weight
from infer.ops import Attend, Embed, MatMul

HIDDEN = "hidden"
"""The name of the `ExternalInput` through which a head gets its hidden state."""


class UnfitTarget(Exception):
    """A head cannot draft for a model. The message is a clause about the head."""


class Target:
    """Gives a head's forward its inputs, and lends it the target's matrices and KV cache. Nothing is held twice."""

    def __init__(self, step: Step, graph: Graph) -> None:
        self._step = step
        self._graph = graph
        for window in graph.windows:  # The head uses the target's page tables.
            step.page_table(window)
        table = embedding_node(graph).inputs.table
        output = output_node(graph).inputs.weights[0]
        self._output: Weight = replace(output, borrowed="multiplied")
        self._table = self._output if table is output else replace(table, borrowed="table")
        self.width: int = output.stored.shape[1]

    @property
    def hidden(self) -> Tensor:
        """The state from which each token was predicted: the target's after its final norm, or the head's own."""
        return self._step.external_input(ExternalInput(HIDDEN, self.width))

    def check_width(self, width: int) -> None:
        """Refuses the target unless its hidden state is as wide as the head was made for."""
        if width != self.width:
            raise UnfitTarget(f"it was made for a hidden state of {width} values, and the model's has {self.width}")

    def embedding(self) -> Tensor:
        """Each token's row of the target's embedding table."""
        table = self._table
        (rows,) = self._step.apply(Embed(table.stored.shape[1]), table)
        return rows.transformed(table.wrapping.after_lookup if table.wrapping else None)

    def logits(self, x: Tensor) -> Tensor:
        """The product with the target's output matrix."""
        return x @ self._output

    def attend(self, q: Tensor, *, windowed: bool, scale: float) -> Tensor:
        """Attends to the keys and values of the target's last windowed or global layer, and stores none.

        Every token of a draft then has the position of its first, and sees only what the target has computed.
        """
        kind = "windowed" if windowed else "global"
        layers = (node for node in reversed(self._graph.nodes) if type(node.op) is Attend)
        node = next((node for node in layers if bool(_attention(node).window) == windowed), None)
        if node is None:
            raise UnfitTarget(f"it reads the keys of a {kind} layer, and the model has none")
        op = _attention(node)
        heads, head_dim = q.shape
        if head_dim != op.head_dim or heads % op.kv_heads or op.window == 1:
            raise UnfitTarget(
                f"its {heads} heads of {head_dim} cannot read {op.kv_heads} {kind} KV heads of {op.head_dim}"
            )
        # The row stands at the last cached position, one before its token's, so its window is one shorter.
        window = op.window and op.window - 1
        reading = Attend(heads, op.kv_heads, head_dim, scale, window, op.kind, stores=False)
        return self._step.apply(reading, q, q, q, node.inputs.key_cache, node.inputs.value_cache)[0]


def embedding_node(graph: Graph) -> Node:
    return next(node for node in graph.nodes if type(node.op) is Embed)


def output_node(graph: Graph) -> Node:
    return next(node for node in reversed(graph.nodes) if type(node.op) is MatMul)


def final_hidden_state(graph: Graph) -> Activation:
    """What the output matrix is applied to, before any transform into that matrix's basis."""
    product = output_node(graph)
    wrapping = product.inputs.weights[0].wrapping
    x: Activation = product.inputs.x
    if wrapping and wrapping.before_product:
        x = next(node for node in graph.nodes if x in node.outputs).inputs[0]  # type: ignore[assignment]
    return x


def _attention(node: Node) -> Attend:
    assert isinstance(node.op, Attend)
    return node.op
