"""Gives each of a device's nodes a kernel, and plans the memory that the launches need."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from infer.compiler.kernel_choice import KernelChoice, choose
from infer.compiler.memory_plan import LiveRange, plan_memory
from infer.compiler.partitioning import PartitionedGraph
from infer.compiler.segment import BufferRef, LaunchGroup, LoweredNode, Segment
from infer.compiler.weight_splitting import matrices_of, rows_that_fit
from infer.graph.ir import Activation, Constant, ExternalInput, Input, KvCache, Node, State, Weight, inputs_of
from infer.kernels import STEP, Candidate, Launch, Operand, Site
from infer.ops import Copy
from infer.step import SLOTS
from infer.tensor import Pages, Rows, Slots, Spec, Vector

if TYPE_CHECKING:
    from infer.compiler.launch_merging import MergedKernels

_MAX_HEAD_ROWS = 64
"""The most rows of logits that exist at once."""


class LoweredGraph:
    """One device's part of a partitioned graph, as launches and the sizes of their buffers.

    Nothing is allocated, so the placement planner can make one just to see whether it would fit.
    """

    def __init__(
        self,
        partitioned: PartitionedGraph,
        number: int,
        candidates: Sequence[Candidate],
        select: Callable[[Site[Any]], KernelChoice] | None = None,
    ) -> None:
        """`select` may put another kernel, with the same order within a KV page, in the default one's place."""
        self.partitioned = partitioned
        self.graph = partitioned.graph
        self.settings = partitioned.settings
        self.number = number
        self.device = partitioned.devices[number]
        self.partitions = [partition for partition in partitioned.partitions if partition.device == number]
        self.choices: dict[Site[Any], KernelChoice] = {}
        self._candidates = candidates
        self._select = select or partial(choose, candidates=candidates, device=self.device.info)
        self._live: dict[Hashable, LiveRange] = {}
        self._known_sites: dict[Hashable, list[Site[Any]]] = {}
        self.page_orders: dict[KvCache | State, str] = {}
        """The order in which its kernels lay out each cache."""
        self._merged_kernels: MergedKernels = {}

        body = [node for node in partitioned.segments["body"] if partitioned.device_of[node] == number]
        head = [node for node in partitioned.segments["head"] if partitioned.device_of[node] == number]
        self.nodes = [*body, *head]
        self.matrices = matrices_of(self.nodes, self.device)
        kv_dtype = self.settings.kv_dtype
        if self.graph.needs_whole_sequence and kv_dtype != "f32":
            kv_dtype = "f16"  # Such a model keeps nothing between steps, so quantising would save little.
        self.pages = {kv: Pages.of(kv_dtype, kv.width, kv.head_dim) for kv in inputs_of(self.nodes, KvCache)}
        self.states = {state: Slots(state.width) for state in inputs_of(self.nodes, State)}
        self.external_inputs = {each.name: each for each in inputs_of(self.nodes, ExternalInput)}
        self.constants = inputs_of(self.nodes, Constant)

        # What the head reads from the body has the body's number of rows, even if another device wrote it.
        from_body = [
            x for x in inputs_of(head, Activation) if partitioned.producer[x] not in partitioned.segments["head"]
        ]
        widest = max((x.width for x in from_body), default=0)
        self.body = self._lower_segment(body, 0, self.settings.prefill_chunk, widest)
        self.head = self._lower_segment(head, len(body), min(self.body.max_rows, _MAX_HEAD_ROWS))
        self.copies = self._lower_copies()

        self.buffer_sizes, self.buffer_of = self._plan_activations(from_body)
        self.staging_sizes, self.staging_of = self._plan_staging()

    @cached_property
    def unit_bytes(self) -> dict[int, list[int]]:
        """For each kind of KV page, and for state slots, the bytes that one of them takes in each buffer."""
        units: dict[int, list[int]] = {}
        for cache, pages in self.pages.items():
            units.setdefault(cache.kind, []).append(pages.page_bytes)
        return units | ({SLOTS: [slots.slot_bytes for slots in self.states.values()]} if self.states else {})

    @property
    def launches(self) -> list[Launch]:
        """Every distinct launch that a step may submit, so that the device can compile them together."""
        sites: dict[Site[Any], KernelChoice] = {}
        merged: dict[Any, Launch] = {}
        for segment in (self.body, self.head, self.copies):
            for rows, plan in segment.plans.items():
                if rows > 1 or not segment.merged:
                    sites.update({each.site: self.choices[each.site] for each in plan})
                    continue
                for group in segment.runs(segment.nodes, rows):
                    if len(group.nodes) > 1:
                        merged.update({launch.code: launch for launch in group.launches})
                    else:
                        site = segment.planned(group.nodes[0], rows).site
                        sites[site] = self.choices[site]
        return [*(launch for choice in sites.values() for launch in choice.launches), *merged.values()]

    def streamed_weights(self, node: Node) -> list[Weight]:
        streamed = self.partitioned.streamed if self.device.info.is_remote else ()  # The host may share a tied table.
        return [weight for weight in node.inputs if isinstance(weight, Weight) and weight in streamed]

    def _lower_segment(self, nodes: Sequence[Node], start: int, wanted_rows: int, width: int = 0) -> Segment:
        """The segment takes fewer rows than wanted if a grid, a buffer or rows of that `width` would be too large."""
        limits = self.device.info.limits
        saved = dict(self.choices), dict(self._live)
        max_rows = min(wanted_rows, limits.groups)
        # A model that takes whole sequences never decodes, so it needs no small buckets.
        buckets = [max_rows] if self.graph.needs_whole_sequence else self.device.buckets(max_rows)
        by_node = [self._lower(node, time, buckets) for time, node in enumerate(nodes, start)]
        plans = {rows: [lowered[i] for lowered in by_node] for i, rows in enumerate(buckets)}
        largest = max([4 * width * max_rows, *(live.nbytes for live in self._live.values())])
        if largest <= limits.binding:
            return Segment(nodes, plans, self._merge_launches(nodes, plans[1], start) if 1 in plans else {})
        self.choices, self._live = saved
        fewer_rows = rows_that_fit(self.device, "activations", -(-largest // max_rows))
        return self._lower_segment(nodes, start, fewer_rows, width)

    def _lower_copies(self) -> Segment:
        """The launches that copy a KV page or a state slot, when a sequence forks."""
        kinds: dict[Input, int] = {cache: cache.kind for cache in self.pages}
        kinds.update(dict.fromkeys(self.states, SLOTS))
        nodes = [Node(Copy(kind), (cache,), ()) for cache, kind in kinds.items() if not self.graph.has_pooling]
        max_copies = len(self.graph.windows) + 1
        return Segment(nodes, {max_copies: [self._lower(node, 0, [max_copies])[0] for node in nodes]})

    def _lower(self, node: Node, time: int, buckets: Sequence[int]) -> list[LoweredNode]:
        """Choose a node's kernel for each bucket, and mark what it touches as live at `time`, its place in order."""
        sites = self._sites(node, buckets)
        operands = STEP, *sites[0].inputs, *sites[0].outputs
        tensors: dict[Operand[Any], Hashable] = dict(zip(operands, (STEP, *node.inputs, *node.outputs), strict=True))
        lowered_nodes = [LoweredNode(node, site, self._choose(node, site), tensors) for site in sites]
        for lowered in lowered_nodes:
            for operand in lowered.choice.transients:
                key = lowered.key_of(operand)
                first = 0 if isinstance(key, ExternalInput) else time
                self._keep_live(key, operand.spec.row_bytes * lowered.site.max_rows, first, time)
        return lowered_nodes

    def _sites(self, node: Node, buckets: Sequence[int]) -> list[Site[Any]]:
        """A node's site in each bucket. Like nodes get the very same objects, which are quick to look up."""
        input_specs = tuple(map(self._spec, node.inputs))
        output_specs = tuple(map(self._spec, node.outputs))
        sites = self._known_sites.setdefault((node.op, input_specs, output_specs, *buckets), [])
        if not sites:
            inputs = [Operand(f"in{i}", spec) for i, spec in enumerate(input_specs)]
            outputs = [Operand(f"out{i}", spec) for i, spec in enumerate(output_specs)]
            sites += (Site(node.op, inputs, outputs, rows, self.settings) for rows in buckets)
        return sites

    def _choose(self, node: Node, site: Site[Any]) -> KernelChoice:
        choice = self.choices.get(site)
        if choice is None:
            choice = self.choices[site] = self._select(site)
        for cache in [source for source in node.inputs if isinstance(source, (KvCache, State)) and node.outputs]:
            # Every bucket, and every layer that shares the cache, must find its pages as the first has left them.
            page_order = self.page_orders.setdefault(cache, choice.candidate.page_order)
            if page_order != choice.candidate.page_order:
                agreeing = [candidate for candidate in self._candidates if candidate.page_order == page_order]
                choice = self.choices[site] = choose(site, agreeing, self.device.info)
        return choice

    def _spec(self, source: Input) -> Spec:
        match source:
            case Activation() | ExternalInput():
                return Rows(source.width)
            case Constant():
                return Vector(source.width)
            case Weight():
                return self.matrices[source]
            case KvCache():
                return self.pages[source]
            case State():
                return self.states[source]

    def _merge_launches(
        self, nodes: Sequence[Node], one_row: Sequence[LoweredNode], start: int
    ) -> dict[Node, LaunchGroup]:
        if not (self.settings.fuse and self.device.info.is_remote):
            return {}
        from infer.compiler.launch_merging import LaunchMerger

        reads = [source for segment in self.partitioned.segments.values() for node in segment for source in node.inputs]
        lowered_nodes = dict(zip(nodes, one_row, strict=True))
        merger = LaunchMerger(
            self.device.info.limits, lowered_nodes, [*reads, *self.graph.outputs], self._merged_kernels
        )
        times = {node: time for time, node in enumerate(nodes, start)}
        partitions = (partition for partition in self.partitions if partition.nodes[0] in times)
        groups = [group for partition in partitions for group in merger.merge(partition.nodes)]
        # All that a group's launches touch is live at once, so no two of those tensors may share a buffer.
        for group in groups:
            for argument in (argument for launch in group.launches for argument in launch.arguments):
                if isinstance(argument, BufferRef) and argument.key in self._live:
                    self._keep_live(argument.key, first=times[group.nodes[0]], last=times[group.nodes[-1]])
        return {group.nodes[0]: group for group in groups}

    def _keep_live(self, key: Hashable, nbytes: int = 0, first: int = 2**62, last: int = 0) -> None:
        """Widen a tensor's live range to include these bounds."""
        live = self._live.get(key) or LiveRange(0, first, last)
        self._live[key] = LiveRange(max(live.nbytes, nbytes), min(live.first, first), max(live.last, last))

    def _plan_activations(self, from_body: Sequence[Activation]) -> tuple[list[int], dict[Hashable, int]]:
        # What a partition receives is live from its start, and what it sends is live until its end.
        start = 0
        for partition in self.partitions:
            for x in partition.receives:
                self._keep_live(x, first=start)
            start += len(partition.nodes)
            for x in partition.sends:
                self._keep_live(x, last=start - 1)
        # The head may run several times on one body's rows, and its results are read after it.
        for x in from_body:
            self._keep_live(x, nbytes=4 * x.width * self.body.max_rows, last=len(self.nodes))
        for result in self._live.keys() & {*self.graph.outputs, self.partitioned.sampled}:
            self._keep_live(result, last=len(self.nodes))
        return plan_memory(self._live)

    def _plan_staging(self) -> tuple[list[int], dict[Weight, int]]:
        """Streamed weights pass through staging buffers, which hold those of the running node and of the next."""
        live: dict[Weight, LiveRange] = {}
        for time, weights in enumerate(filter(None, map(self.streamed_weights, self.nodes))):
            for weight in weights:
                first = live[weight].first if weight in live else time - 1
                live[weight] = LiveRange(-(-self.matrices[weight].nbytes // 4) * 4, first, time)
        return plan_memory(live)
