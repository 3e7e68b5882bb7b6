"""A graph made ready for its devices: matrices split to fit them, ops fused, and the nodes dealt out in legs.

It is fused before it is cut, so a placement never changes which kernels a backend runs.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from infer.backend import Device
from infer.compiler.device_map import AWAY, Placement, tiers_of
from infer.compiler.fusion import fuse
from infer.compiler.head import cut_head
from infer.compiler.weight_splitting import split_weights
from infer.errors import InferError, format_bytes
from infer.formats import check_description
from infer.graph.ir import Activation, ExternalInput, Graph, Node, Weight, inputs_of
from infer.graph.names import Stage, stages_of
from infer.ops import Embed, Experts, Interpolate, Mix, TopK
from infer.settings import Settings
from infer.tensor import Matrix

_HEAD_PIECES = 32
"""Most pieces that a streamed head is cut into, so that the slots need not be as large as it is."""


@dataclass(frozen=True, eq=False)
class Partition:
    """Nodes that one device runs with no help from the host."""

    device: int
    segment: str
    nodes: tuple[Node, ...]
    takes: tuple[Activation, ...] = ()
    """From other devices, before it starts."""
    gives: tuple[Activation, ...] = ()
    """To other devices, when it has ended."""


class PartitionedGraph:
    def __init__(
        self, graph: Graph, devices: Mapping[int, Device], settings: Settings, placement: Placement | None = None
    ) -> None:
        self.as_written, self.devices, self.settings = graph, devices, settings
        self.placement = placement = placement or Placement.whole(graph)
        self._tiers = {
            out: tier for node, tier in zip(graph.nodes, tiers_of(graph), strict=True) for out in node.outputs
        }
        self.stacks: dict[Weight, Weight] = {}
        """For the matrices of each cache of experts, those of all the experts."""
        self._lookups = self._place_lookups(graph)
        self.graph = graph = self._split(replace(graph, nodes=tuple(map(self._with_cache, graph.nodes))))
        self.givens = {given.name: given for given in inputs_of(graph.nodes, ExternalInput)}

        body, head = cut_head(graph)
        if settings.fuse:
            # A product binds its input, the step table and up to two buffers of scratch, then two for each matrix.
            widest = max((min(device.info.limits.bindings for device in devices.values()) - 4) // 2, 1)
            body, head = fuse(body, inputs_of(head, Activation), widest), fuse(head, [graph.result], widest)
        last = devices.get(placement.tiers[-1])
        self.picks = Activation(*TopK().widths()) if last and last.info.is_remote and not graph.pools else None
        if self.picks:
            head.append(Node(TopK(), (graph.result,), (self.picks,)))
        self.segments = {"body": body, "head": head}

        self.tier_of = self._tiers_after_fusion([*body, *head])
        self.device_of = {node: self._device(node, tier) for node, tier in self.tier_of.items()}
        self.maker = {output: node for node in self.tier_of for output in node.outputs}
        """In the order that they are made. Activations that fusion has absorbed are not among them."""
        self.streamed = set(inputs_of(filter(self._is_streamed, self.tier_of), Weight)) - self.stacks.keys()
        self.partitions = self._with_transfers(list(self._partitions()))

    @cached_property
    def stages(self) -> dict[Activation, Stage]:
        return stages_of(self.as_written)

    def has_cached_experts(self, node: Node) -> bool:
        return isinstance(node.op, Experts) and node.inputs[2] in self.stacks

    def _place_lookups(self, graph: Graph) -> dict[Activation, int]:
        """By result. A table is looked up where it is held for the head anyway, or else on the host."""
        placement, lookups = self.placement, {}
        tied = inputs_of((node for node in graph.nodes if self._tier(node) == len(placement.tiers) - 1), Weight)
        has_head = placement.tiers[-1] != AWAY and len(placement.tiers) - 1 not in placement.streamed
        for node in (node for node in graph.nodes if isinstance(node.op, Embed)):
            if (device := placement.tiers[self._tier(node)]) != AWAY:
                elsewhere = placement.tiers[-1] if has_head and node.inputs[0] in tied else placement.host
                device = device if elsewhere is None else elsewhere
            lookups[node.outputs[0]] = device
        return lookups

    def _tier(self, node: Node) -> int:
        return self._tiers[node.outputs[0]]

    def _device(self, node: Node, tier: int) -> int:
        placement = self.placement
        if isinstance(node.op, Embed):
            return self._lookups[node.outputs[0]]
        if isinstance(node.op, Experts | Mix) and tier in placement.host_experts and placement.host is not None:
            return placement.host
        return placement.tiers[tier]

    def _is_streamed(self, node: Node) -> bool:
        tier = self.tier_of[node]
        return tier in self.placement.streamed and self.device_of[node] == self.placement.tiers[tier]

    def _with_cache(self, node: Node) -> Node:
        """Experts whose stacks have room for only some of them."""
        op, most = node.op, self.placement.cached_experts
        if not (most and isinstance(op, Experts)):
            return node
        device = self.devices.get(self._device(node, self._tier(node)))
        if device is None or not device.info.is_remote or most >= op.count:
            return node
        if type(op) is not Experts:  # A cache renumbers the experts, which a subclass may tell apart by number.
            raise InferError(
                f"the op {type(op).__name__} cannot use a cache of experts. Use offload=cpu, without expert_cache."
            )
        stacks = {stack: stack.width // op.count for stack in node.inputs[2:] if isinstance(stack, Weight)}
        for stack, matrix in matrices_of([node], device).items():
            one = replace(matrix, rows=stacks[stack]).nbytes
            if one % 4 or one * op.count != matrix.nbytes:
                raise InferError(f"the experts in {stack.stored.name} cannot be moved one by one. Use offload=cpu.")
            most = min(most, rows_that_fit(device, f"experts in {stack.stored.name}", one))
        held = {Weight(stack.stored.rows(0, most * rows)): stack for stack, rows in stacks.items()}
        self.stacks.update(held)
        return Node(replace(op, count=most), (*node.inputs[:2], *held), node.outputs)

    def _split(self, graph: Graph) -> Graph:
        numbers = {node: self._device(node, self._tier(node)) for node in graph.nodes}
        matrices = {
            number: matrices_of([node for node in graph.nodes if numbers[node] == number], device)
            for number, device in self.devices.items()
        }
        head = len(self.placement.tiers) - 1
        in_layers = (node for node in graph.nodes if self._tier(node) < head and not isinstance(node.op, Embed))
        largest = max((weight.stored.nbytes for weight in inputs_of(in_layers, Weight)), default=0)

        def most_rows(node: Node, weight: Weight) -> int:
            if (number := numbers[node]) == AWAY:
                return weight.width
            row_bytes = replace(matrices[number][weight], rows=1).nbytes
            most = rows_that_fit(self.devices[number], weight.stored.name, row_bytes)
            if self._tier(node) == head and head in self.placement.streamed:
                return min(most, max(largest // 2 // row_bytes, -(-weight.width // _HEAD_PIECES)))
            return most

        split = split_weights(graph, most_rows)
        for node in split.nodes:
            if numbers.get(node, AWAY) != AWAY:
                _check_bindable(node, matrices[numbers[node]], self.devices[numbers[node]])
        device = AWAY
        for node in reversed(split.nodes):  # The pieces of a table come before the node that joins them.
            device = self._lookups.get(node.outputs[0], device)
            if isinstance(node.op, Embed):
                self._lookups[node.outputs[0]] = device
        return split

    def _tiers_after_fusion(self, nodes: Sequence[Node]) -> dict[Node, int]:
        """A node that the forward did not write, such as a piece of a product, goes with the next one that it did."""
        tiers, tier = [], len(self.placement.tiers) - 1
        for node in reversed(nodes):
            tiers.append(tier := min(self._tiers.get(node.outputs[0], tier), tier))
        return dict(zip(nodes, reversed(tiers), strict=True))

    def _partitions(self) -> Iterator[Partition]:
        """The host uploads weights before a leg's first node, and looks after cached experts around theirs."""
        for segment, nodes in self.segments.items():
            start = 0
            for i, (node, after) in enumerate(zip(nodes, [*nodes[1:], None], strict=True), 1):
                if (
                    after is None
                    or self.device_of[after] != self.device_of[node]
                    or not self.streamed.isdisjoint(after.inputs)
                    or any(map(self.has_cached_experts, (node, after)))
                ):
                    yield Partition(self.device_of[node], segment, tuple(nodes[start:i]))
                    start = i

    def _with_transfers(self, partitions: Sequence[Partition]) -> list[Partition]:
        taken, takes = set[tuple[int, Activation]](), []
        for partition in partitions:
            foreign = (
                x for x in inputs_of(partition.nodes, Activation) if self.device_of[self.maker[x]] != partition.device
            )
            takes.append(tuple(x for x in foreign if (partition.device, x) not in taken))
            taken.update((partition.device, x) for x in takes[-1])
        moved = {x for _, x in taken}
        return [
            replace(
                partition, takes=wanted, gives=tuple(x for node in partition.nodes for x in node.outputs if x in moved)
            )
            for partition, wanted in zip(partitions, takes, strict=True)
        ]


def matrices_of(nodes: Iterable[Node], device: Device) -> dict[Weight, Matrix]:
    nodes = list(nodes)
    multiplied = set(inputs_of((node for node in nodes if not isinstance(node.op, Embed | Interpolate)), Weight))
    for weight in inputs_of(nodes, Weight):
        check_description(weight.stored.format)
    return {
        weight: Matrix(rows, columns, device.layout(weight.stored.format, multiplied=weight in multiplied))
        for weight in inputs_of(nodes, Weight)
        for rows, columns in [weight.stored.shape]
    }


def _check_bindable(node: Node, matrices: Mapping[Weight, Matrix], device: Device) -> None:
    binding = device.info.limits.binding
    for weight in inputs_of([node], Weight):
        if matrices[weight].nbytes > binding:
            raise InferError(
                f"{weight.stored.name} takes {format_bytes(matrices[weight].nbytes)}, a buffer of {device.info.name} "
                f"holds {format_bytes(binding)}, and the op {type(node.op).__name__} cannot take it in pieces. "
                "Try --backend cpu."
            )


def rows_that_fit(device: Device, name: str, row_bytes: int) -> int:
    if row_bytes > (binding := device.info.limits.binding):
        raise InferError(
            f"a row of {name} takes {format_bytes(row_bytes)}, and a buffer of {device.info.name} holds "
            f"{format_bytes(binding)}. Try --backend cpu."
        )
    return binding // row_bytes
