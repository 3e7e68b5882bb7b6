"""A quick measurement of how fast a device multiplies quantised weights, to compare a GPU with the CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from time import perf_counter

import numpy as np

from infer.backend import Device, Part
from infer.buffers import Buffer
from infer.checkpoints import StoredTensor
from infer.compiler.kernel_choice import choose
from infer.compiler.segment import bind
from infer.formats import BlockFormat, Format
from infer.kernels import STEP, Operand, Site
from infer.ops import MatMul
from infer.plugins import Plugins
from infer.settings import Settings
from infer.step import HEADER, ROWS
from infer.synthetic import random_weights
from infer.tensor import Matrix, Rows

_WIDTH = 4096
_COPIES = 16
"""Decode reads this many matrices, which together are larger than a processor's caches."""
_PREFILL_ROWS = 64
_PROMPT_TOKENS = 4
"""How many tokens a typical request reads for each one that it writes."""
_SHORT_SECONDS = 0.005
_TRIES = 3


def seconds_per_token(plugins: Plugins, device: Device) -> float:
    """The time that one matrix takes for a token of a reply, together with that token's share of the prompt."""
    format = _typical_format(plugins.formats.all)
    shape = _WIDTH, _WIDTH
    data = random_weights(format, shape, _WIDTH**-0.5, np.random.default_rng(0))
    stored = StoredTensor("weights", shape, format, data.tobytes())
    matrix = Matrix(*shape, device.layout(format, multiplied=True))
    with ExitStack() as held:
        copies = device.store([(stored, matrix)] * _COPIES)
        for buffer in copies:
            held.callback(device.pool.release, buffer)
        decode = _product_timer(plugins, device, matrix, 1, held)
        prefill = _product_timer(plugins, device, matrix, _PREFILL_ROWS, held)
        prefill_seconds = prefill(copies[:1])
        if prefill_seconds < _SHORT_SECONDS:  # That may be mostly the wait, and more is safe from a watchdog.
            prefill_seconds = prefill(copies)
        return decode(copies) + _PROMPT_TOKENS * prefill_seconds / _PREFILL_ROWS


def _typical_format(formats: Sequence[Format]) -> Format:
    """The simplest with codes of four bits, as most local models have. Without one, the smallest."""
    plain = [each for each in formats if isinstance(each, BlockFormat) and each.bits == 4 and each.table is None]
    return min(plain or formats, key=lambda each: (each.weights, each.nbytes, each.name))


def _product_timer(
    plugins: Plugins, device: Device, matrix: Matrix, rows: int, held: ExitStack
) -> Callable[[Sequence[Buffer]], float]:
    """A function that multiplies so many rows by each of some weights, and gives the seconds for one product."""
    x = Operand("x", Rows(_WIDTH))
    weights = Operand("weights", matrix)
    product = Operand("product", Rows(_WIDTH))
    site = Site(MatMul(), (x, weights), (product,), rows, Settings.model_validate({}))
    launches = choose(site, plugins.kernels(device.info), device.info).launches
    device.prepare(launches, [])

    table = np.zeros(HEADER, np.int32)
    table[ROWS] = rows
    used = {argument for launch in launches for argument in launch.arguments if isinstance(argument, Operand)}
    sizes = {operand: rows * operand.spec.row_bytes for operand in used - {STEP, weights}} | {STEP: table.nbytes}
    buffers = {operand: held.enter_context(device.pool.lease(size, operand.name)) for operand, size in sizes.items()}
    buffers[STEP].memory.write(table)
    buffers[x].memory.write(np.random.default_rng(0).standard_normal((rows, _WIDTH), np.float32))

    def seconds(copies: Sequence[Buffer]) -> float:
        bound = [bind(launch, Operand, (buffers | {weights: copy}).get) for copy in copies for launch in launches]
        replay = device.record([Part(bound, buffers[STEP], rows)])
        times = []
        for _ in range(_TRIES):
            started = perf_counter()
            replay()
            buffers[product].memory.read(4)
            times.append(perf_counter() - started)
        return min(times) / len(copies)

    return seconds
