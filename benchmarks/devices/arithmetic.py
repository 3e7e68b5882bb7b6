"""How many multiply-adds a GPU does in a second at best, with kernels that touch no memory in their loops.

Their operands come from a buffer, and their results are checked, so no compiler can leave the work out.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from infer.backend import Device, Part
from infer.errors import InferError
from infer.gpu import Feature, schedule_for
from infer.kernels import Launch
from infer.lang import Array, Element, Int, Kernel, dot4, fma, round_to_int, to_float

_CHAINS = 8
"""Sums that do not depend on each other, which hide the latency of each instruction."""
_UNROLLED = 4
_HALF_ONES = 0x3C003C00
_SECONDS = 0.02
_MOST_TRIPS = 1 << 15
_TRIES = 3
_WORKGROUPS_A_CORE = 64
_USUAL_CORES = 128

Body = Callable[[Kernel, Array], tuple[Int, int]]
"""Traces a loop of `given[0]` trips, where `given[1]` is 1. It gives a value that equals the trips if all went right,
and a workgroup's multiply-adds in one trip."""


def multiply_add_ceilings(device: Device) -> dict[str, float]:
    """By the kind of arithmetic: float32, and int8 dot products and f16 matrix units if the device has them."""
    features = device.info.features
    bodies: dict[str, Body] = {"float32": _floats}
    if Feature.INT8_DOT in features:
        bodies["int8"] = _bytes
    if Feature.MATRIX in features and schedule_for(device.info).subgroup:
        bodies["matrix"] = _tiles
    return {name: _measure(device, name, body) for name, body in bodies.items()}


def _floats(k: Kernel, given: Array) -> tuple[Int, int]:
    one = to_float(given[1])
    sums = [k.variable(to_float(k.local + chain)) for chain in range(_CHAINS)]
    for _ in k.loop(0, given[0]):
        for total in sums * _UNROLLED:
            total.value = fma(total.value, one, one)
    gained = sum(round_to_int(total.value) - k.local - chain for chain, total in enumerate(sums))
    return gained // (_CHAINS * _UNROLLED), _CHAINS * _UNROLLED * k.workgroup


def _bytes(k: Kernel, given: Array) -> tuple[Int, int]:
    zero = given[1] - 1
    sums = [k.variable(k.local + chain) for chain in range(_CHAINS)]
    for _ in k.loop(0, given[0]):
        for total in sums * _UNROLLED:
            total.value += dot4(total.value, zero)
    gained = sum(total.value - k.local - chain for chain, total in enumerate(sums))
    return given[0] + gained, 4 * _CHAINS * _UNROLLED * k.workgroup


def _tiles(k: Kernel, given: Array) -> tuple[Int, int]:
    """Two tiles of ones times two others. Each product adds the tile's depth to every sum."""
    assert k.schedule.tile
    rows, columns, depth = k.schedule.tile
    stride = max(depth // 2, 4)
    tile_words = max(rows, columns) * stride
    operands = k.shared(4 * tile_words, Element.I32)
    for at in k.spread(4 * tile_words):
        operands[at] = _HALF_ONES * given[1]
    k.barrier()
    fragments = [k.fragment(role, "f16") for role in ("a", "a", "b", "b")]
    for number, fragment in enumerate(fragments):
        k.move_tile(fragment, operands, number * tile_words, stride)
    products = [(k.fragment("sum"), a, b) for a in fragments[:2] for b in fragments[2:]]
    for _ in k.loop(0, given[0]):
        for product in products * _UNROLLED:
            k.multiply_tiles(*product)

    subgroups = k.workgroup // k.subgroup
    results = k.shared(subgroups * rows * columns)
    own = k.local // k.subgroup * rows * columns
    gained = 0
    for total, _, _ in products:
        k.move_tile(total, results, own, columns)
        k.barrier()
        gained += round_to_int(results[own])
        k.barrier()
    per_subgroup = len(products) * _UNROLLED * depth
    return gained // per_subgroup, subgroups * per_subgroup * rows * columns


def _measure(device: Device, name: str, body: Body) -> float:
    """The trips rise until a launch lasts long enough to time, and no further, so that no watchdog fires."""
    info = device.info
    k = Kernel(f"{name}_ceiling", schedule_for(info, subgroups=body is _tiles))
    given = k.buffer("given", Element.I32)
    out = k.buffer("out", Element.I32, writable=True)
    result, multiply_adds = body(k, given)
    with k.when((k.local == 0) | (result != given[0])):
        out[k.group_x] = result
    workgroups = min(_WORKGROUPS_A_CORE * (info.cores or _USUAL_CORES), info.limits.groups) if info.kind == "gpu" else 8

    with ExitStack() as held:
        inputs, outputs = (held.enter_context(device.pool.lease(n, "a ceiling")) for n in (16, 4 * workgroups))
        replay = device.record([Part([Launch(k, (inputs, outputs), (workgroups, 1))], inputs, 1)])

        def seconds(trips: int) -> float:
            inputs.memory.write(np.array([trips, 1], np.int32))
            outputs.memory.write(np.full(workgroups, -1, np.int32))
            started = time.perf_counter()
            replay()
            results = outputs.memory.read(4 * workgroups).view(np.int32)
            elapsed = time.perf_counter() - started
            if (results != trips).any():
                raise InferError(f"{info.name} gives wrong sums in {name} arithmetic. Run `infer matrix`.")
            return elapsed

        overhead = min(seconds(0) for _ in range(_TRIES))
        trips = 1
        while trips < _MOST_TRIPS and seconds(trips) < _SECONDS + 2 * overhead:
            trips *= 2
        best = min(seconds(trips) for _ in range(_TRIES))
    return math.prod((workgroups, multiply_adds, trips)) / max(best - overhead, best / 2)
