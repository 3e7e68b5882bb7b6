"""The short convolution over tokens that hybrid models have."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from infer.kernels import Launch, Site
from infer.lang import Array, Float, Int, Schedule, maximum, minimum, where
from infer.ops.base import Floats, Op, RowKernel
from infer.ops.recurrent import sequences_with_slots
from infer.step import StepTable


@dataclass(frozen=True)
class Convolve(Op):
    """A causal depthwise convolution over the tokens of each sequence.

    The input `taps` is [tap, channel] and a slot of `state` is [taps − 1 + log, channel], both from the oldest token.
    An optional `bias` is added before the activation.
    """

    taps: int
    activation: Callable[[Float], Float] | None = None
    log: int = 0

    def log_entry_width(self, x: int, *others: int) -> int:
        return x

    def options_in_use(self, site: Site[Convolve]) -> set[str]:
        return super().options_in_use(site) | ({"bias"} if site.inputs.bias else set())

    def compute(
        self, step: StepTable, x: Floats, taps: Floats, state: Floats, bias: Floats | None = None
    ) -> list[Floats]:
        out = np.empty_like(x)
        for rows, slot in sequences_with_slots(step, state):
            stored = slot.reshape(-1, x.shape[1])
            inputs = np.concatenate([stored[step.replayed(rows.start) :][: self.taps - 1], x[rows]])
            for n in range(rows.stop - rows.start):
                out[rows.start + n] = (inputs[n : n + self.taps] * taps.reshape(self.taps, -1)).sum(axis=0)
            kept = self.taps - 1 + step.drafted(rows.start)
            stored[:kept] = inputs[len(inputs) - kept :]
        if bias is not None:
            out += bias
        return [self.activation(out) if self.activation else out]

    def launches(self, site: Site[Convolve], schedule: Schedule) -> list[Launch]:
        """Each invocation takes one channel, and keeps its taps and its last inputs in registers."""
        k = RowKernel("convolve", schedule)
        inputs = k.bind(site.inputs)
        out = k.floats(site.outputs.out, writable=True)
        width = site.inputs.x.spec.width
        channel = k.group_x * k.workgroup + k.local
        with k.sequence() as (first, end), k.when(channel < width):
            slot = k.step.slot(first)
            is_new = k.step.position(first) == 0
            taps = [inputs.taps[n * width + channel] for n in range(self.taps)]
            oldest = k.step.replayed(first) if self.log else 0
            stored = (inputs.state[slot, (oldest + n) * width + channel] for n in range(self.taps - 1))
            past = [k.variable(where(is_new, 0.0, value)) for value in stored]
            for row in k.loop(first, end):
                window = [*(each.value for each in past), inputs.x[row, channel]]
                total = sum(value * tap for value, tap in zip(window, taps, strict=True))
                if inputs.bias:
                    total += inputs.bias[channel]
                out[row, channel] = self.activation(total) if self.activation else total
                for each, value in zip(past, window[1:], strict=True):
                    each.value = value
            if self.log:
                self.save_with_log(k, inputs.x, inputs.state, first, width, channel)
            else:
                for n, each in enumerate(past):
                    inputs.state[slot, n * width + channel] = each.value
        return [k.launch(-(-width // k.workgroup))]

    def save_with_log(self, k: RowKernel, x: Array, slots: Array, first: Int, width: int, channel: Int) -> None:
        """Traces the saving of a channel's last inputs and then its draft's, for the sequence at row `first`."""
        slot = k.step.slot(first)
        kept = self.taps - 1 + k.step.drafted(first)
        for n in k.loop(0, kept):  # From the oldest, so that each is moved before it is overwritten.
            offset = k.step.last_row(first) + 1 - kept + n - first
            earlier = slots[slot, (k.step.replayed(first) + self.taps - 1 + minimum(offset, -1)) * width + channel]
            value = where(offset < 0, earlier, x[first + maximum(offset, 0), channel])
            slots[slot, n * width + channel] = where(k.step.position(first) + offset < 0, 0.0, value)
