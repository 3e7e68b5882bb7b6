"""Prepares a graph for its devices, and cuts it into partitions that each run on one of them.

The graph passes run before the cut, so a placement never changes which kernels a backend runs.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from infer.backend import Device
from infer.compiler.device_map import OTHER_PROCESS, Placement, layer_indices
from infer.compiler.fusion import FUSIONS
from infer.compiler.head import cut_head
from infer.compiler.passes import GraphPass, run_passes
from infer.compiler.weight_splitting import biases_of_experts, check_bindable, matrices_of, rows_that_fit, split_weights
from infer.errors import InferError
from infer.graph.ir import Activation, Constant, ExternalInput, Graph, Node, Weight, inputs_of
from infer.graph.names import ActivationName, activation_names
from infer.ops import Embed, Experts, Mix, Sample
from infer.ops.sample import MASKS
from infer.ops.sampling_table import mask_words
from infer.settings import Settings

_MAX_HEAD_SHARDS = 32
"""A streamed output matrix is split into at most so many shards, so that the staging buffers can be smaller."""


@dataclass(frozen=True, eq=False)
class Partition:
    """Consecutive nodes that one device runs with no help from the host.

    It `receives` activations from other devices before it starts, and `sends` activations to them when it has ended.
    """

    device: int
    segment: str
    nodes: tuple[Node, ...]
    receives: tuple[Activation, ...] = ()
    sends: tuple[Activation, ...] = ()


class PartitionedGraph:
    """A graph whose weights fit its devices' buffers, whose ops are fused, and whose nodes each have a device."""

    def __init__(
        self,
        graph: Graph,
        devices: Mapping[int, Device],
        settings: Settings,
        placement: Placement | None = None,
        passes: Sequence[GraphPass] = FUSIONS,
    ) -> None:
        """With no placement, everything runs on device 0."""
        layers = layer_indices(graph)
        self.traced_graph = graph
        self.devices = devices
        self.settings = settings
        self.placement = placement or Placement((0,) * (1 + max(layers)))
        self._traced_layers = {x: layer for node, layer in zip(graph.nodes, layers, strict=True) for x in node.outputs}
        self._embedding_devices = self._place_embeddings(graph)
        self.full_stacks: dict[Weight, Weight] = {}
        """Maps each weight of an expert cache to the stack of all the experts."""
        self.full_biases: dict[Constant, Constant] = {}
        """Maps the biases of an expert cache to those of all the experts."""
        self.graph = self._split_weights(replace(graph, nodes=tuple(map(self._with_expert_cache, graph.nodes))))

        body, head = cut_head(self.graph)
        if settings.fuse:
            max_bindings = min(device.info.limits.bindings for device in devices.values())
            body = run_passes(passes, body, inputs_of(head, Activation), max_bindings)
            head = run_passes(passes, head, graph.outputs, max_bindings)
        self.sampled: Activation | None = None
        """The token drawn from each row, if the logits are on a GPU, from which reading them all back is slow."""
        last_device = devices.get(self.placement.layer_devices[-1])
        if last_device and last_device.info.is_remote and not graph.has_pooling:
            head.append(Node.of(Sample(), graph.result, ExternalInput(MASKS, mask_words(graph.result.width))))
            (self.sampled,) = head[-1].outputs
        self.segments = {"body": body, "head": head}

        nodes = [*body, *head]
        for node in nodes:
            if not self.full_stacks.keys().isdisjoint(node.inputs):  # A pass may have put its own op there.
                _check_cacheable(node)
        self.layer_of = self._assign_layers(nodes)
        self.device_of = {node: self._device(node, layer) for node, layer in self.layer_of.items()}
        self.producer = {output: node for node in nodes for output in node.outputs}
        """The node that writes each activation, in the order that they run. Fused-away activations have none."""
        self.streamed = set(inputs_of(filter(self._is_streamed, nodes), Weight)) - self.full_stacks.keys()
        self.partitions = self._with_transfers(list(self._cut()))

    @cached_property
    def stages(self) -> dict[Activation, ActivationName]:
        return activation_names(self.traced_graph)

    @property
    def uploads_weights(self) -> bool:
        """Whether steps upload weights, because layers are streamed or experts are cached."""
        return bool(self.streamed or self.full_stacks)

    def has_cached_experts(self, node: Node) -> bool:
        return isinstance(node.op, Experts) and node.inputs.gates in self.full_stacks

    def _traced_layer(self, node: Node) -> int:
        return self._traced_layers[node.outputs[0]]

    def _place_embeddings(self, graph: Graph) -> dict[Activation, int]:
        """A table is looked up on the device that holds it for the logits anyway, or else on the host."""
        placement = self.placement
        last_device = placement.layer_devices[-1]
        tied = inputs_of((node for node in graph.nodes if self._traced_layer(node) == placement.output_layer), Weight)
        holds_tied = last_device != OTHER_PROCESS and placement.output_layer not in placement.streamed
        devices = {}
        for node in (node for node in graph.nodes if isinstance(node.op, Embed)):
            own = placement.layer_devices[self._traced_layer(node)]
            preferred = last_device if holds_tied and node.inputs.table in tied else placement.host
            devices[node.outputs[0]] = own if own == OTHER_PROCESS or preferred is None else preferred
        return devices

    def _device(self, node: Node, layer: int) -> int:
        placement = self.placement
        if isinstance(node.op, Embed) and node.outputs[0] in self._embedding_devices:
            return self._embedding_devices[node.outputs[0]]
        if isinstance(node.op, Experts | Mix) and layer in placement.host_experts and placement.host is not None:
            return placement.host
        return placement.layer_devices[layer]

    def _is_streamed(self, node: Node) -> bool:
        layer = self.layer_of[node]
        return layer in self.placement.streamed and self.device_of[node] == self.placement.layer_devices[layer]

    def _with_expert_cache(self, node: Node) -> Node:
        """Shrink the stacks of an `Experts` node to the number of experts that its device holds at a time."""
        op = node.op
        slots = self.placement.cached_experts
        if not (slots and isinstance(op, Experts)):
            return node
        device = self.devices.get(self._device(node, self._traced_layer(node)))
        if device is None or not device.info.is_remote or slots >= op.count:
            return node
        _check_cacheable(node)
        matrices = matrices_of([node], device)
        for stack, matrix in matrices.items():
            expert_bytes = replace(matrix, rows=stack.width // op.count).nbytes
            if expert_bytes % 4 or expert_bytes * op.count != matrix.nbytes:
                raise InferError(f"the experts in {stack.stored.name} cannot be moved one by one. Use offload=cpu.")
            slots = min(slots, rows_that_fit(device, f"experts in {stack.stored.name}", expert_bytes))
        cached = {Weight(stack.stored.rows(0, slots * (stack.width // op.count))): stack for stack in matrices}
        self.full_stacks.update(cached)
        full = node.inputs.biases
        biases = {biases_of_experts(full, op.count, 0, slots): full} if full else {}
        self.full_biases.update(biases)
        return Node(replace(op, count=slots), (node.inputs.x, node.inputs.routing, *cached, *biases), node.outputs)

    def _split_weights(self, graph: Graph) -> Graph:
        device_of = {node: self._device(node, self._traced_layer(node)) for node in graph.nodes}
        matrices = {
            index: matrices_of([node for node in graph.nodes if device_of[node] == index], device)
            for index, device in self.devices.items()
        }
        output_layer = self.placement.output_layer
        in_layers = (n for n in graph.nodes if self._traced_layer(n) < output_layer and not isinstance(n.op, Embed))
        largest = max((weight.stored.nbytes for weight in inputs_of(in_layers, Weight)), default=0)

        def max_rows(node: Node, weight: Weight) -> int:
            index = device_of[node]
            if index == OTHER_PROCESS:
                return weight.width
            row_bytes = replace(matrices[index][weight], rows=1).nbytes
            bindable = rows_that_fit(self.devices[index], weight.stored.name, row_bytes)
            if self._traced_layer(node) == output_layer and output_layer in self.placement.streamed:
                return min(bindable, max(largest // 2 // row_bytes, -(-weight.width // _MAX_HEAD_SHARDS)))
            return bindable

        split = split_weights(graph, max_rows)
        for node in split.nodes:
            if device_of.get(node, OTHER_PROCESS) != OTHER_PROCESS:
                check_bindable(node, matrices[device_of[node]], self.devices[device_of[node]])
        # The shards of an embedding table stay on its device. They come just before the node that joins them.
        index = OTHER_PROCESS
        for node in reversed(split.nodes):
            index = self._embedding_devices.get(node.outputs[0], index)
            if isinstance(node.op, Embed):
                self._embedding_devices[node.outputs[0]] = index
        return split

    def _assign_layers(self, nodes: Sequence[Node]) -> dict[Node, int]:
        """A node that the forward did not trace, such as a shard of a matmul, goes with the next one that it did."""
        layers = dict.fromkeys(nodes, 0)
        layer = self.placement.output_layer
        for node in reversed(nodes):
            layer = min(self._traced_layers.get(node.outputs[0], layer), layer)
            layers[node] = layer
        return layers

    def _cut(self) -> Iterator[Partition]:
        """Cut wherever the host must act: between devices, before streamed weights, and around cached experts."""
        for segment, nodes in self.segments.items():
            start = 0
            for end, (node, following) in enumerate(zip(nodes, [*nodes[1:], None], strict=True), 1):
                if (
                    following is None
                    or self.device_of[following] != self.device_of[node]
                    or not self.streamed.isdisjoint(following.inputs)
                    or any(map(self.has_cached_experts, (node, following)))
                ):
                    yield Partition(self.device_of[node], segment, tuple(nodes[start:end]))
                    start = end

    def _with_transfers(self, partitions: Sequence[Partition]) -> list[Partition]:
        """A device receives an activation once, in the first of its partitions that reads it."""
        receiver: dict[tuple[int, Activation], Partition] = {}
        receives: dict[Partition, list[Activation]] = {partition: [] for partition in partitions}
        for partition in partitions:
            for x in inputs_of(partition.nodes, Activation):
                is_foreign = self.device_of[self.producer[x]] != partition.device
                if is_foreign and receiver.setdefault((partition.device, x), partition) is partition:
                    receives[partition].append(x)
        sent = {x for _, x in receiver}
        sends = {each: [x for node in each.nodes for x in node.outputs if x in sent] for each in partitions}
        return [replace(each, receives=tuple(receives[each]), sends=tuple(sends[each])) for each in partitions]


def _check_cacheable(node: Node) -> None:
    """An expert cache renumbers the experts, which any other op may tell apart by number."""
    if type(node.op) is not Experts:
        name = type(node.op).__name__
        raise InferError(f"the op {name} cannot use a cache of experts. Use offload=cpu, without expert_cache.")
