"""The launches of an attention site."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from infer.backend import DeviceInfo
from infer.gpu.attention.decode import FixedSplits, decode_shape, listed_decode
from infer.gpu.attention.join import join
from infer.gpu.attention.pages import RUN
from infer.gpu.attention.prepare import prepare, store
from infer.gpu.attention.softmax import ceil_power_of_two
from infer.gpu.attention.tile import STATISTICS, AttentionKernel, AttentionProblem
from infer.gpu.attention.tiled import tiled_attention, tiled_bytes
from infer.gpu.attention.work import TileShape, WorkList
from infer.kernels import Launch, Site
from infer.lang import Int, Schedule, where
from infer.ops import Attend, RowKernel
from infer.tensor import PAGE

FEW_TOKENS = 8
"""A sequence with no more tokens in a step, such as one that verifies a draft, takes the kernel for one token."""
_MAX_SPLITS = 128
_MAX_PARALLEL_ROWS = 64
"""Under `deterministic`, a step of more rows fills the device without splitting them."""
_MAX_PARTIAL_BYTES = 64 << 20
_UNKNOWN_CORES = 128
_SOFTWARE_CORES = 2


def fits(site: Site[Attend], schedule: Schedule) -> bool:
    dim = site.op.head_dim
    return dim % RUN == 0 and dim <= min(512, RUN * schedule.workgroup) and schedule.workgroup >= 32


@dataclass(frozen=True)
class AttentionPlanner:
    """Plans a site on a device. With `fuse`, the launch that prepares the queries also appends to the cache.

    Tuning tries other values of `oversubscription`, which multiplies the workgroups that are taken to fill the device,
    and of `decode_queries`, the most heads in a tile of one token.
    """

    site: Site[Attend]
    device: DeviceInfo
    schedule: Schedule
    fuse: bool = True
    oversubscription: float = 1.0
    decode_queries: int = 8

    @property
    def is_software(self) -> bool:
        """A software driver takes long to compile a large kernel, and gains nothing by it."""
        return self.device.kind == "software"

    @property
    def token_schedule(self) -> Schedule:
        """The schedule of the kernels whose workgroups have one token."""
        if not self.is_software:
            return self.schedule
        workgroup = max(ceil_power_of_two(self.site.op.head_dim // RUN), self.schedule.subgroup, 32)
        return replace(self.schedule, workgroup=workgroup)

    def decode_kernel(self) -> AttentionKernel:
        loads = 1 if self.is_software else 4
        # The queries may take half of the workgroup memory.
        queries = min(self.decode_queries, max(self.device.limits.shared // (8 * self.site.op.head_dim), 1))
        shape = decode_shape(self.site.op, self.token_schedule.workgroup, queries, loads)
        return AttentionKernel(partial(listed_decode, schedule=self.token_schedule), shape, 8)

    def tiled_kernel(self, queries: int) -> AttentionKernel:
        """The kernel for many tokens that needs no feature, with as many of `queries` as memory and registers allow."""
        op = self.site.op
        workgroup = self.schedule.workgroup
        keys = PAGE // 2 if self.is_software else PAGE
        queries = min(queries, workgroup)
        least = max(workgroup // keys, 1)
        limit = self.device.limits.shared
        while queries > least and (
            queries * op.head_dim > 64 * workgroup or tiled_bytes(op, workgroup, queries, keys) > limit
        ):
            queries //= 2
        trace = partial(tiled_attention, schedule=self.schedule, queries=queries)
        return AttentionKernel(trace, TileShape.of(op, queries, keys), 4)

    def launches(self, few: AttentionKernel, many: AttentionKernel, few_tokens: int = FEW_TOKENS) -> list[Launch]:
        """`few` takes the sequences that have up to `few_tokens` in a step, and `many` takes the others."""
        site = self.site
        if site.op.causal and (site.max_rows == 1 or site.settings.deterministic):
            return self._with_fixed_splits()
        kernels = [few, many] if site.max_rows > few_tokens else [few]
        work = self._work_list(kernels, few_tokens)
        heads = self.decode_kernel().shape.heads
        launches = [] if self.fuse or not site.op.stores else [store(site, self.token_schedule, heads)]
        launches.append(prepare(work, self.token_schedule, heads, stores=self.fuse and site.op.stores))
        launches += [kernel.trace(AttentionProblem(work, n)) for n, kernel in enumerate(kernels)]

        def splits_of(k: RowKernel, row: Int) -> tuple[Int, Int, Int]:
            slot, stride, splits = work.read_row(work.bind(k), row)
            return slot, stride, where(splits > 1, splits, 0)  # A tile's only split has written the output itself.

        if work.max_splits > 1:
            launches.append(join(site, self.schedule, work.max_slots, self._join_lanes(), splits_of))
        return launches

    def _with_fixed_splits(self) -> list[Launch]:
        site = self.site
        deterministic = site.settings.deterministic
        shape = self.decode_kernel().shape
        # One wave: a core has registers for three workgroups of up to four heads, or for two of more.
        max_splits = min(self._items(shape, 3 if shape.heads <= 4 else 2), _MAX_SPLITS)
        if deterministic:  # Every row has slots for all its splits, so it gets fewer.
            max_splits = min(self._items(shape, 2), _MAX_SPLITS // 2)
        max_splits = max(min(max_splits, self._max_slots), 1)
        too_large = site.max_rows * max_splits > self._max_slots
        splits = FixedSplits(site, shape, max_splits, site.max_rows > _MAX_PARALLEL_ROWS or too_large)
        stores = self.fuse and site.max_rows == 1 and shape.heads == site.op.heads // site.op.kv_heads
        launches = [] if stores or not site.op.stores else [store(site, self.token_schedule, shape.heads)]
        launches.append(splits.launch(self.token_schedule, stores=stores and site.op.stores))
        lanes = 1 if deterministic else self._join_lanes()
        return [*launches, join(site, self.schedule, splits.slots, lanes, splits.splits_of)]

    def _work_list(self, kernels: Sequence[AttentionKernel], few_tokens: int) -> WorkList:
        site = self.site
        shapes = tuple(kernel.shape for kernel in kernels)
        items = tuple(self._items(kernel.shape, kernel.workgroups) for kernel in kernels)
        # How a tile is split depends on the other tiles of its step.
        work = WorkList(site, shapes, items, few_tokens, 1 if site.settings.deterministic else _MAX_SPLITS)
        while work.max_slots > self._max_slots and max(work.items) > 1:
            work = replace(work, items=tuple(-(-items // 2) for items in work.items))
        return work

    @property
    def _max_slots(self) -> int:
        """The slots of partial results that there is memory for."""
        op = self.site.op
        return min(_MAX_PARTIAL_BYTES, self.device.limits.binding // 2) // (4 * op.heads * (op.head_dim + STATISTICS))

    def _items(self, shape: TileShape, workgroups_per_core: int) -> int:
        """How many splits of tiles fill the device."""
        cores = _SOFTWARE_CORES if self.is_software else self.device.cores or _UNKNOWN_CORES
        workgroups = int(cores * workgroups_per_core * self.oversubscription)
        return max(workgroups * shape.heads // self.site.op.heads, 2)

    def _join_lanes(self) -> int:
        """Few rows have many splits each."""
        return 8 if self.site.max_rows <= FEW_TOKENS else 1
