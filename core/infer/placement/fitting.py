"""Opens devices as the planner asks about them, and settles on a placement and a context. No weight is read."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass

from infer.backend import DeviceInfo
from infer.buffers import OutOfMemory
from infer.checkpoints.mapped import unchanged
from infer.compiler.device_map import Placement
from infer.compiler.kernel_selector import KernelSelector
from infer.compiler.lowering import Lowered
from infer.compiler.partitioning import PartitionedGraph
from infer.errors import InferError, format_bytes
from infer.placement.budget import MemoryBudget, Need, context_in_buffers, context_in_memory
from infer.placement.devices import open_device
from infer.placement.planner import Tiers, plan
from infer.placement.portion import portion_of
from infer.placement.request import (
    host_among,
    idle_settings,
    named_devices,
    placement_request,
    settings_on,
    with_helpers,
)
from infer.plugins import Plugins
from infer.runtime.portion import Portion
from infer.runtime.program import Program
from infer.settings import Settings, read_split
from infer.tracing import Traced

log = logging.getLogger("infer")

_USEFUL_CONTEXT = 4096
"""Unless the user sets the context, it shrinks to this before any weights leave the device."""
_SHORT_CONTEXT = 512
"""Unless the user sets the chunk, that shrinks before the context falls below this."""
_SMALLER_CHUNKS = (64, 16)


@dataclass(frozen=True)
class Fit:
    """What was chosen, as plain data."""

    context: int
    portions: Sequence[Portion]
    short_because: str | None = None
    """Why the context is less than the model's own."""
    notes: Sequence[str] = ()

    def announce(self, own_context: int) -> None:
        for note in self.notes:
            log.warning("%s", note)
        if self.short_because:
            log.warning(
                "the context is %d tokens, not the model's %d, because %s.",
                self.context,
                own_context,
                self.short_because,
            )
        elif self.context > own_context:
            log.warning("the model was made for a context of %d tokens, and may write nonsense beyond it.", own_context)


class _Shortage(OutOfMemory):
    """A device cannot hold its part. The message has no advice yet."""

    def __init__(self, problem: str, context: int, *, weights_fit: bool) -> None:
        """`context` is the most that would fit."""
        super().__init__(problem)
        self.context, self.weights_fit = context, weights_fit


class Fitting:
    """It closes whatever devices it has not handed to a program."""

    def __init__(
        self,
        plugins: Plugins,
        traced: Traced,
        first: DeviceInfo,
        settings: Settings,
        auxiliary: Traced | None = None,
        span: range | None = None,
    ) -> None:
        """It leaves room on the first device for a guest's weights. With a `span`, it places only those tiers."""
        self._plugins, self._traced, self._settings, self._guest = plugins, traced, settings, auxiliary
        self._tiers = Tiers.of(traced.graph)
        self._span = span or range(len(self._tiers.sizes))
        self._first = first
        self._infos = self._named = named_devices(plugins, first, settings)
        self._selectors: dict[int, KernelSelector] = {}
        self._rooms: dict[int, MemoryBudget] = {}
        self._reserved = 0
        self._outline: PartitionedGraph | None = None
        self._parts: dict[int, Lowered] = {}

    def room(self) -> int:
        """Bytes on the devices that were named."""
        return sum(self._weight(n) for n in range(len(self._named)) if n != host_among(self._named))

    def start(self, tell: Callable[[Fit], None] | None = None, span: range | None = None) -> tuple[Program, Fit]:
        """`tell` hears of the choice before the weights are loaded."""
        self._span = span or self._span
        parts, fit = self.choose()
        while [part for part in parts if self._selectors[part.number].drops_kernels(part)]:
            self._outline = None
            parts, fit = self.choose()
        if tell:
            tell(fit)
        with ExitStack() as undo:
            with unchanged(self._traced.checkpoint.tensors.values()):
                for part in parts:
                    del self._selectors[part.number]
                program = undo.enter_context(closing(Program(parts)))
            undo.pop_all()
        return program, fit

    def choose(self) -> tuple[list[Lowered], Fit]:
        try:
            return self._choose_chunk()
        except _Shortage as shortage:
            raise OutOfMemory(f"{shortage}. {self._advice(shortage)}.") from None

    def close(self) -> None:
        with ExitStack() as each:
            while self._selectors:
                each.callback(self._selectors.popitem()[1].device.close)

    def _choose_chunk(self) -> tuple[list[Lowered], Fit]:
        """As a last resort, the default number of tokens in a step is lowered."""
        found, chunks = list[tuple[list[Lowered], Fit]](), self._chunks()
        for chunk in chunks:
            try:
                found.append(self._choose_with(chunk))
            except _Shortage as shortage:
                if not found and (chunk == chunks[-1] or not shortage.weights_fit):
                    raise
                continue
            if found[-1][1].context >= min(self._wanted, chunk if self._is_whole else _SHORT_CONTEXT):
                break
        return max(found, key=lambda choice: choice[1].context)

    def _chunks(self) -> list[int]:
        settings, chunk = self._settings, self._settings.prefill_chunk
        if self._is_whole:
            return [chunk] if settings.context else [chunk, *_halves(chunk)]
        may_shrink = "prefill_chunk" not in settings.model_fields_set
        return [chunk, *(n for n in _SMALLER_CHUNKS if may_shrink and n < chunk)]

    def _choose_with(self, chunk: int) -> tuple[list[Lowered], Fit]:
        settings = self._settings.model_copy(update={"prefill_chunk": chunk})
        least = settings.context or min(self._wanted, chunk if self._is_whole else _USEFUL_CONTEXT)
        if self._guest:
            self._reserved = Need.of(self._seat(0).whole(self._guest.graph, settings, vetted=False), 1).total

        def fits(placement: Placement, number: int) -> bool:
            need = Need.of(self._lowered(placement, number, settings), least)
            return self._rooms[number].holds(need.total + self._reserved * (number == 0))

        def planned(devices: Sequence[DeviceInfo], settings: Settings) -> Placement:
            self._infos = list(devices)
            return plan(self._tiers, placement_request(self._tiers, self._span, devices, self._weight, settings), fits)

        # Other devices are not even looked for while the named ones will do.
        as_asked = planned(self._named, settings.model_copy(update={"offload": "off"}))
        placement, short = as_asked, next((number for number in as_asked.devices if not fits(as_asked, number)), None)
        if settings.cpu_experts or short is not None:
            placement = planned(with_helpers(self._plugins, self._named, settings), settings)

        parts = [self._lowered(placement, number, settings) for number in placement.devices]
        context, reason = min((self._context(part) for part in parts), key=lambda found: found[0])
        portions = [portion_of(part, context) for part in parts if part.partitions]
        notes = list(idle_settings(self._tiers, self._named, settings))
        if placement != as_asked or len(portions) > 1:
            is_forced = placement != as_asked and not (settings.cpu_experts and placement.host_experts)
            why = f"{self._rooms[short].reason}, so " if is_forced and short is not None else ""
            notes.append(f"{why}{'; '.join(map(str, portions))}.")
        if chunk != self._settings.prefill_chunk and not self._is_whole:
            notes.append(f"prefill_chunk is {chunk}, because memory is short. Prompts are read more slowly.")
        return parts, Fit(context, portions, reason, notes)

    @property
    def _is_whole(self) -> bool:
        """Whether a text must fit in one step, so that the chunk is the context."""
        return self._traced.graph.needs_whole_sequence

    @property
    def _wanted(self) -> int:
        return self._settings.context or self._traced.config.context

    def _context(self, lowered: Lowered) -> tuple[int, str | None]:
        """The most that a device allows, and why it is no more. One that the user set is never cut."""
        info, context, reason, is_set = lowered.device.info, self._wanted, None, self._settings.context
        if lowered.graph.needs_whole_sequence and context > lowered.body.max_rows:
            context, reason = lowered.body.max_rows, "a text must fit in one step"
            if context == lowered.settings.prefill_chunk < self._settings.prefill_chunk:
                reason += " and memory is short"
            if is_set:
                raise OutOfMemory(f"{reason}, and {info.name} holds {context} tokens in one. Use that context or less.")
        if (state := max((slots.slot_bytes for slots in lowered.states.values()), default=0)) > info.limits.binding:
            raise OutOfMemory(
                f"a layer's state takes {format_bytes(state)}, and a buffer of {info.name} holds "
                f"{format_bytes(info.limits.binding)}. Try --backend cpu."
            )
        if (bound := context_in_buffers(lowered, context)) < context:
            reason = f"a buffer of {info.name} holds {format_bytes(info.limits.binding)}"
            if is_set or not bound:
                advice = f"Use a context of {bound} or less" if bound else "Try --backend cpu"
                raise OutOfMemory(f"a layer's keys for {context} tokens are too large: {reason}. {advice}.")
            context = bound
        room, reserved = self._rooms[lowered.number], self._reserved * (lowered.number == 0)
        if (bound := context_in_memory(lowered, context, room, reserved)) == context:
            return context, reason
        if bound and not is_set:
            return bound, room.reason
        need = Need.of(lowered, is_set or 1)
        subject = f"with a context of {is_set} tokens, the model" if is_set else "the model"
        part = (
            f" for {portion_of(lowered, 1).holds} alone"
            if len(lowered.partitions) < len(lowered.partitioned.partitions)
            else ""
        )
        draft = f", its draft needs {format_bytes(reserved)}" if reserved else ""
        problem = f"{subject} needs {need}{part}{draft}, and {room.reason}"
        raise _Shortage(
            problem, self._most_context(lowered.partitioned), weights_fit=room.holds(need.weights + reserved)
        )

    def _most_context(self, partitioned: PartitionedGraph) -> int:
        parts = (self._lowered(partitioned.placement, number, partitioned.settings) for number in partitioned.devices)
        return min(
            context_in_memory(part, self._wanted, self._rooms[part.number], self._reserved * (part.number == 0))
            for part in parts
        )

    def _advice(self, shortage: _Shortage) -> str:
        """What has been seen to work, if anything has."""
        if shortage.context and not self._is_whole:
            return f"Use a context of {shortage.context} or less"
        for advice, change in self._options(shortage):
            if any(getattr(self._settings, name) != value for name, value in change.items()):
                settings = self._settings.model_copy(update=change)
                auxiliary = None if "speculate" in change else self._guest
                other = Fitting(self._plugins, self._traced, self._first, settings, auxiliary, self._span)
                with closing(other), suppress(InferError):
                    other._choose_chunk()
                    return advice
        if not any(each.is_remote for each in self._named):
            return "Use a smaller model or format"
        return f"Use --backend cpu{' without memory_limit' * bool(self._settings.memory_limit)}, or a smaller model"

    def _options(self, shortage: _Shortage) -> Iterator[tuple[str, dict[str, object]]]:
        settings = self._settings
        if self._is_whole and settings.context and shortage.weights_fit:
            for context in _halves(settings.context):
                yield f"Use a context of {context} or less", {"context": context, "prefill_chunk": context}
        if any(each.is_remote for each in self._named):
            if settings.layer_split and any(share.layers for share in read_split(settings.layer_split)):
                devices = re.sub(r"=[^,]*", "", settings.layer_split)
                yield f"Set layer_split to {devices}, without counts", {"layer_split": devices}
            yield "Leave out expert_cache", {"expert_cache": None}
            yield "Set offload to cpu, to run the rest there", {"offload": "cpu"}
            yield "Set offload to stream, to upload weights as they are needed", {"offload": "stream"}
        if self._guest:
            yield "Turn speculate off", {"speculate": "off"}
        yield "Turn repack off, to read the weights from their file", {"repack": False}
        if shortage.weights_fit and not self._is_whole:
            yield "Set prefill_chunk to 1", {"prefill_chunk": 1}

    def _lowered(self, placement: Placement, number: int, settings: Settings) -> Lowered:
        """The latest outline is kept, which is all that a model that fits at once ever has."""
        if not self._outline or (self._outline.placement, self._outline.settings) != (placement, settings):
            devices = {each: self._seat(each).device for each in placement.devices}
            self._outline, self._parts = PartitionedGraph(self._traced.graph, devices, settings, placement), {}
        if number not in self._parts:
            self._parts[number] = self._seat(number).lower(self._outline, number)
        return self._parts[number]

    def _seat(self, number: int) -> KernelSelector:
        if number not in self._selectors:
            info, settings = self._infos[number], settings_on(self._infos, number, self._settings)
            with ExitStack() as undo:
                device = undo.enter_context(closing(open_device(self._plugins, info, settings)))
                self._rooms[number], self._selectors[number] = (
                    MemoryBudget.on(device),
                    KernelSelector(device, self._plugins.kernels(device.info)),
                )
                undo.pop_all()
        return self._selectors[number]

    def _weight(self, number: int) -> int:
        """A device's room. Those that do not tell count as equals."""
        self._seat(number)
        return self._rooms[number].nbytes or 2**33


def _halves(tokens: int) -> list[int]:
    """The powers of two below, as far as the least chunk."""
    return [n for bits in reversed(range(tokens.bit_length())) if _SMALLER_CHUNKS[-1] <= (n := 1 << bits) < tokens]
