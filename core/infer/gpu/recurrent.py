"""Recurrences over all of a step's tokens, with the state read once and written once.

The columns of a delta net's state do not meet, so a workgroup takes only COLUMNS of one head, and an invocation keeps a
slice of one of them in registers. The limit is the latency from one token to the next. So whatever does not depend on
the state is done for SLICES tokens at once, and both sums over a column are taken before its update, at one barrier:

    S′ᵀq = decay · Sᵀq + (k · q) · delta,    where S′ = decay · S + k ⊗ delta
"""

from __future__ import annotations

from dataclasses import replace

from infer.gpu.matmul import add_dot
from infer.kernels import Launch, Operands, Site
from infer.lang import Array, Float, Int, Schedule, Variable, fma, minimum, sqrt, where
from infer.ops import L2_EPS, Convolve, DeltaNet, RowKernel
from infer.ops.elementwise import sigmoid
from infer.ops.recurrent import ScanKernel, TokenInputs

COLUMNS = 16
SLICES = 8
RUN = 16
"""Tokens that an invocation convolves."""


def fits(site: Site[DeltaNet]) -> bool:
    return site.op.key_dim % (4 * SLICES) == 0 and site.op.key_dim <= 256 and site.op.value_dim % COLUMNS == 0


def delta_net(site: Site[DeltaNet], schedule: Schedule) -> list[Launch]:
    k = ScanKernel("delta_net", replace(schedule, workgroup=COLUMNS * SLICES))
    op = site.op
    per_head = op.value_dim // COLUMNS
    length = op.key_dim // SLICES
    head = k.group_x // per_head
    lane = k.local % COLUMNS
    part = k.local // COLUMNS
    column = k.group_x % per_head * COLUMNS + lane
    arrays = k.bind(site.inputs)
    slots = arrays.state
    out = k.floats(site.outputs.out, writable=True)
    tokens = _StagedTokens(k, site, arrays)
    # Neighbouring tokens use different halves, so none waits for the sums of the last to be read.
    sums = k.shared(2 * 2 * k.workgroup)

    def advance(state: list[Variable], t: Int, row: Int, first: Int) -> None:
        queries, keys = tokens.slices(t, part * length, length)
        at = t % 2 * 2 * k.workgroup
        for n, vector in enumerate((keys, queries)):
            sums[at + n * k.workgroup + k.local] = _dot([cell.value for cell in state], vector)
        k.barrier()

        def column_sum(n: int) -> Float:
            return sum(sums[at + lane + (n * SLICES + each) * COLUMNS] for each in range(SLICES))

        value, decay, beta, k_scale, q_scale, qk = tokens.factors(t)
        delta = beta * k_scale * (value - decay * k_scale * column_sum(0))
        for cell, key in zip(state, keys, strict=True):
            cell.value = fma(key, delta, cell.value * decay)
        with k.when((part == 0) & (row >= first) if op.log else part == 0):
            out[row, head * op.value_dim + column] = fma(qk, delta, decay * column_sum(1)) * q_scale

    corner = (head * op.key_dim + part * length) * op.value_dim + column

    def save(state: list[Variable], slot: Int) -> None:
        for i, cell in enumerate(state):
            slots[slot, corner + i * op.value_dim] = cell.value

    for first, end in k.sequences():
        inputs = TokenInputs(k, site, arrays, first)
        slot = inputs.slot
        fresh = k.step.position(first) == 0
        state = [k.variable(where(fresh, 0.0, slots[slot, corner + i * op.value_dim])) for i in range(length)]
        for start in k.loop(inputs.start, end, SLICES):
            tokens.fill(inputs, minimum(start + part, end - 1), head, column)
            for t in k.loop(0, minimum(end - start, SLICES)):
                advance(state, t, start + t, first)
                if op.log:
                    with k.when(start + t + 1 == inputs.first_drafted):
                        save(state, slot)
            k.barrier()
        if not op.log:
            save(state, slot)
    return [k.scan_launch(op.value_heads * per_head, site.max_rows), *op.log_launches(site, schedule)]


def _dot(left: list[Float], right: list[Float]) -> Float:
    return add_dot(left[0] * right[0], left[1:], right[1:])


class _StagedTokens:
    """A head's inputs for SLICES tokens, in workgroup memory. Each run of COLUMNS invocations brings one token."""

    def __init__(self, k: RowKernel, site: Site[DeltaNet], arrays: Operands[Array]) -> None:
        self._k = k
        self._op = site.op
        self._arrays = arrays
        self._vectors = [k.shared(SLICES * site.op.key_dim) for _ in "qk"]
        self._values = k.shared(SLICES * COLUMNS)
        self._factors = k.shared(SLICES * 8)

    def fill(self, inputs: TokenInputs, row: Int, head: Int, column: Int) -> None:
        k = self._k
        op = self._op
        t = k.local // COLUMNS
        lane = k.local % COLUMNS
        q_at, k_at, v_at = op.starts(head)
        self._values[k.local] = inputs.read("qkv", row, v_at + column)
        decay = op.decay(inputs.read("a", row, head), self._arrays.rates[head], self._arrays.time_biases[head])
        beta = sigmoid(inputs.read("b", row, head))
        totals = [k.variable(0.0) for _ in range(3)]
        for i in k.loop(4 * lane, op.key_dim, 4 * COLUMNS):
            query, key = (inputs.read4("qkv", row, start + i) for start in (q_at, k_at))
            for array, values in zip(self._vectors, (query, key), strict=True):
                for n, value in enumerate(values):
                    array[t * op.key_dim + i + n] = value
            for total, pair in zip(totals, ((query, query), (key, key), (query, key)), strict=True):
                total.value += _dot(*pair)
        q_squares, k_squares, qk = k.sum_lanes([total.value for total in totals], COLUMNS)
        with k.when(lane == 0):
            k_scale = 1.0 / sqrt(k_squares + L2_EPS)
            q_scale = 1.0 / sqrt((q_squares + L2_EPS) * op.key_dim)
            for n, factor in enumerate((decay, beta, k_scale, q_scale, qk)):
                self._factors[8 * t + n] = factor
        k.barrier()

    def slices(self, t: Int, start: Int, length: int) -> list[list[Float]]:
        """A slice of token t's q and one of its k, before either is normalised."""
        at = t * self._op.key_dim + start
        return [[x for i in range(0, length, 4) for x in array.load4(0, at + i)] for array in self._vectors]

    def factors(self, t: Int) -> list[Float]:
        """This column of v, the decay, beta, the scales that normalise k and q, and q · k before that scaling."""
        value = self._values[t * COLUMNS + self._k.local % COLUMNS]
        return [value, *self._factors.load4(0, 8 * t), self._factors[8 * t + 4]]


def convolve(site: Site[Convolve], schedule: Schedule) -> list[Launch]:
    """A convolution looks back only at inputs, so a sequence is cut into runs. Its first alone touches the state."""
    k = RowKernel("convolve", schedule)
    op = site.op
    width = site.inputs.x.spec.width
    x, weights = map(k.floats, (site.inputs.x, site.inputs.taps))
    slots, out = (k.floats(operand, writable=True) for operand in (site.inputs.state, site.outputs.out))
    channel = k.group_x * k.workgroup + k.local
    with k.row() as start, k.when(((start - k.step.first_row(start)) % RUN == 0) & (channel < width)):
        first = k.step.first_row(start)
        end = k.step.last_row(start) + 1
        slot = k.step.slot(start)
        taps = [weights[n * width + channel] for n in range(op.taps)]
        bias = k.floats(site.inputs.bias)[channel] if site.inputs.bias else None
        past = [k.variable(0.0) for _ in range(op.taps - 1)]

        def look_back(row: Int) -> None:
            for n, each in enumerate(past):
                each.value = x[row - len(past) + n, channel]

        with k.when(start > first):
            look_back(start)
        with k.when((start == first) & (k.step.position(first) > 0)):
            oldest = k.step.replayed(first) if op.log else 0
            for n, each in enumerate(past):
                each.value = slots[slot, (oldest + n) * width + channel]
        for row in k.loop(start, minimum(start + RUN, end)):
            window = [*(each.value for each in past), x[row, channel]]
            total = _dot(window, taps) if bias is None else add_dot(bias, window, taps)
            out[row, channel] = op.activation(total) if op.activation else total
            for each, value in zip(past, window[1:], strict=True):
                each.value = value
        with k.when(start == first):
            if op.log:
                op.save_with_log(k, x, slots, first, width, channel)
            else:
                with k.when(end > start + RUN):
                    look_back(end)
                for n, each in enumerate(past):
                    slots[slot, n * width + channel] = each.value
    return [k.launch(-(-width // k.workgroup))]
