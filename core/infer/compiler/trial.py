"""Runs one site on a device, on random inputs and poisoned outputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infer.backend import Device, Part
from infer.buffers import Buffer
from infer.checkpoints import StoredTensor
from infer.compiler.segment import bind
from infer.gpu import Feature
from infer.kernels import STEP, Candidate, Launch, Operand, Site
from infer.lang import Element
from infer.ops import Floats, LatentAttend, Op, Sample, Select
from infer.ops.kv_quantization import encode
from infer.ops.sample import example_requests
from infer.ops.sampling_table import with_sampling
from infer.packing import CHUNK
from infer.step import Span, StepTable, body_table, head_table
from infer.synthetic import random_weights
from infer.tensor import PAGE, KvQuantization, Matrix, Pages, Rows, Scratch, Slots, Vector, pages_for

POISON = 0x7FC0FFFF
"""Fills memory that must be written or left alone. It is a NaN as a float32, and so is either of its halves."""

# How far a result may be from the expected one, as a share of its size plus the root mean square of all.
FLOAT32 = 2e-4
HALF_CACHE = 5e-3
NARROW_ACTIVATIONS = 3e-2

_PAGE_TABLES = 2
_SLOTS = 3
_IMAGES = range(1, 5), range(40, PAGE + 3), range(PAGE + 3, PAGE + 20)
"""Where each sequence has images. One goes on in a second page, and another follows it at once."""
_DISTINCT_ROWS = 1021
"""A larger matrix repeats its rows, which is quicker than drawing them. No tile's size is a multiple of this."""
_NOISE = 4e-6
"""A bound on how far backends' keys differ before they are quantised, as a share of the largest in a block."""

Buffers = dict[Operand[Any], Buffer]
Results = list[list[Floats]]
"""The outputs of each step."""


class Mismatch(Exception):
    """A kernel's results are wrong."""


@dataclass(frozen=True)
class _Step:
    """The step table and the input activations of one step."""

    table: NDArray[np.int32]
    rows: dict[Operand[Any], Floats]


class Trial:
    """Random inputs and a few steps for one site, on which a kernel is compared with another or with NumPy."""

    def __init__(self, site: Site[Any], pages: int = 1, merged: Sequence[Op] = ()) -> None:
        """An op that keeps state is run until a sequence has more than so many `pages`.

        If the site stands for a merged launch, `merged` lists the ops in it.
        """
        self.site = site
        self._ops = merged or [site.op]
        self._rng = np.random.default_rng(0)
        self.matrices = {o: self._matrix(o.spec) for o in site.inputs if isinstance(o.spec, Matrix)}
        self._vectors = {o: self._normal(o.spec.width) / 3 + 1 for o in site.inputs if isinstance(o.spec, Vector)}
        self._caches = [operand for operand in site.inputs if isinstance(operand.spec, Pages)]
        self._states = [operand for operand in site.inputs if isinstance(operand.spec, Slots)]
        self._depths = pages * PAGE + 7 + site.max_rows, 3
        self._page_count = sum(map(pages_for, self._depths))

    @functools.cached_property
    def _steps(self) -> list[_Step]:
        tables = self._sequences() if self._caches or self._states else self._separate_steps()
        steps = [_Step(table, self._activations()) for table in tables]
        if self._caches and isinstance(self._caches[0].spec.element, KvQuantization):
            for step in steps:
                self._avoid_ties(step, self._caches[0].spec.element)
        return steps

    def tolerance(self, candidate: Candidate | None = None) -> float:
        if self.matrices and any(step.rows for step in self._steps) and self.site.settings.activations != "f32":
            return NARROW_ACTIVATIONS
        if any(cache.spec.element is Element.F16 for cache in self._caches):
            return HALF_CACHE
        # Matrix units narrow the queries, the weights, and the keys and values of a quantised cache too.
        return NARROW_ACTIVATIONS if self._caches and candidate and Feature.MATRIX in candidate.needs else FLOAT32

    @functools.cached_property
    def definition(self) -> Results:
        """The results of the op's NumPy definition."""
        fixed: dict[Operand[Any], Floats] = {o: stored.decode() for o, stored in self.matrices.items()} | self._vectors
        for cache in self._caches:
            fixed[cache] = np.zeros((self._page_count, PAGE), cache.spec.token)
        fixed |= {state: np.full((_SLOTS, state.spec.width), np.nan, np.float32) for state in self._states}
        results = []
        for step in self._steps:
            table = StepTable(step.table)
            count = None if isinstance(self.site.op, Select) else table.rows
            inputs = (fixed[o] if o in fixed else step.rows[o][:count] for o in self.site.inputs)
            results.append(list(self.site.op.compute(table, *inputs)))
        return results

    @contextmanager
    def stored(self, device: Device) -> Iterator[Buffers]:
        """The matrices on the device, for several runs to share."""
        buffers = device.store([(tensor, operand.spec) for operand, tensor in self.matrices.items()])
        with ExitStack() as held:
            for buffer in buffers:
                held.callback(device.pool.release, buffer)
            yield dict(zip(self.matrices, buffers, strict=True))

    def run(self, device: Device, launches: Sequence[Launch], weights: Buffers | None = None) -> Results:
        with ExitStack() as held:
            weights = held.enter_context(self.stored(device)) if weights is None else weights
            buffers = self._buffers(device, launches, weights, held)
            replay = self._record(device, launches, buffers)
            results = []
            for step in self._steps:
                _write_step(step, buffers)
                replay()
                results.append([_written(buffers[o], o, StepTable(step.table).rows) for o in self.site.outputs])
            return results

    @contextmanager
    def repeater(self, device: Device, launches: Sequence[Launch], weights: Buffers) -> Iterator[Callable[[int], None]]:
        """A function that runs the last full step so many times in one submission, and waits for it."""
        with ExitStack() as held:
            buffers = self._buffers(device, launches, weights, held)
            recording = functools.cache(lambda count: self._record(device, list(launches) * count, buffers))

            def repeat(count: int) -> None:
                recording(count)()
                buffers[STEP].memory.read(4)

            full = [n for n, step in enumerate(self._steps) if StepTable(step.table).rows == self.site.max_rows]
            for step in self._steps[: full[-1] + 1]:
                _write_step(step, buffers)
                repeat(1)
            yield repeat

    def check(self, actual: Results, expected: Results, candidate: Candidate | None = None) -> None:
        for step, outputs in enumerate(zip(actual, expected, strict=True)):
            for operand, got, wanted in zip(self.site.outputs, *outputs, strict=True):
                size = np.abs(wanted.astype(np.float64))
                # A sampled token's id must be exact.
                spread = 0 if isinstance(self.site.op, Sample) else np.sqrt(np.mean(size**2))
                allowed = self.tolerance(candidate) * (size + spread) if spread else 1e-6 * np.maximum(size, 1)
                wrong = np.argwhere(~(np.abs(got - wanted.astype(np.float64)) <= allowed))
                if wrong.size:
                    place = tuple(wrong[0].tolist())
                    raise Mismatch(
                        f"{operand.name}{list(place)} of step {step} is {got[place]:.6g}, not {wanted[place]:.6g} "
                        f"({len(wrong)} of {got.size} values are wrong)"
                    )

    def _record(self, device: Device, launches: Sequence[Launch], buffers: Buffers) -> Callable[[], None]:
        bound = [bind(launch, Operand, buffers.__getitem__) for launch in launches]
        return device.record([Part(bound, buffers[STEP], self.site.max_rows)])

    def _buffers(self, device: Device, launches: Sequence[Launch], weights: Buffers, held: ExitStack) -> Buffers:
        buffers = dict(weights)
        used = (argument for each in launches for argument in each.arguments if isinstance(argument, Operand))
        for operand in dict.fromkeys([STEP, *self.site.outputs, *used]):
            if operand not in buffers:
                buffers[operand] = buffer = held.enter_context(device.pool.lease(self._size(operand), operand.name))
                _poison(buffer)
                if operand in self._vectors:
                    buffer.memory.write(self._vectors[operand])
        return buffers

    def _size(self, operand: Operand[Any]) -> int:
        match operand.spec:
            case Rows() | Scratch() as spec:
                return spec.row_bytes * (self.site.max_rows + 1)  # The last row is a marker that nothing may touch.
            case Vector(width):
                return 4 * width
            case Pages() as spec:
                return self._page_count * spec.page_bytes
            case Slots() as spec:
                return _SLOTS * spec.slot_bytes
        return max(step.table.nbytes for step in self._steps)

    def _normal(self, *shape: int) -> Floats:
        return self._rng.standard_normal(shape, np.float32)

    def _matrix(self, spec: Matrix) -> StoredTensor:
        format = spec.layout.format
        rows = min(spec.rows, _DISTINCT_ROWS)
        data = random_weights(format, (rows, spec.columns), spec.columns**-0.5, self._rng).tobytes()
        repeats, rest = divmod(spec.rows, rows)
        data = b"".join([*[data] * repeats, data[: len(data) // rows * rest]])
        return StoredTensor("weights", (spec.rows, spec.columns), format, data)

    def _activations(self) -> dict[Operand[Any], Floats]:
        # Wide-ranging values find overflows, but would turn a softmax into a step.
        scale = 1 if self._caches else 6.0 ** int(self._rng.integers(-1, 3))
        values = {}
        for index, operand in enumerate(self.site.inputs):
            if isinstance(operand.spec, Rows):
                x = self._normal(self.site.max_rows, operand.spec.width) * scale
                values[operand] = self.site.op.legal(index, _exact_in_int8(x) if self.matrices else x)
        return values

    def _avoid_ties(self, step: _Step, codes: KvQuantization) -> None:
        """Draw heads again until all backends must give them the same codes. No tolerance then has to cover a flip."""
        values = {cache: np.empty(0, codes.dtype) for cache in self._caches} | self._vectors | step.rows
        inputs = [values[operand] for operand in self.site.inputs]
        while True:
            ties = {name: _near_a_tie(codes, x) for name, x in _to_cache(self.site.op, step, inputs).items()}
            if not any(tied.any() for tied in ties.values()):
                return
            for name, tied in ties.items():
                x = values[getattr(self.site.inputs, name)]
                x.reshape(-1, codes.head_dim)[tied] = self._normal(int(tied.sum()), codes.head_dim)

    def _separate_steps(self) -> Iterator[NDArray[np.int32]]:
        """A full step, a short one, and a single row."""
        max_rows = self.site.max_rows
        rng = self._rng
        for rows in (max_rows, max(max_rows - 3, 1), 1):
            if any(isinstance(op, Select | Sample) for op in self._ops):
                sources = rng.integers(0, max_rows, rows)
                table = head_table(sources.tolist(), (rng.integers(0, sources + 1) + 1).tolist())
                yield with_sampling(table, example_requests(rows, self.site.inputs[0].spec.width, rng))
            else:
                vocab = min((operand.spec.rows for operand in self.matrices), default=1)
                tokens = [vocab - 1, *rng.integers(0, vocab, rows - 1).tolist()]
                start = int(rng.integers(0, 40_000))
                coordinates = rng.integers(0, 40_000, (rows, 3), np.int32)
                pages = np.zeros((0, _PAGE_TABLES), np.int32)
                external = [range(start + 1, start + 3)]
                span = Span(tokens, start, pages, coordinates=coordinates, external=external, second_text=start + 2)
                yield body_table([span])

    def _sequences(self) -> Iterator[NDArray[np.int32]]:
        """Two sequences on shuffled pages, which share some steps."""
        shuffled = self._rng.permutation(self._page_count).astype(np.int32)[:, None].repeat(_PAGE_TABLES, axis=1)
        pages = np.split(shuffled, [pages_for(self._depths[0])])
        lengths = [0, 0]
        while lengths != list(self._depths):
            spans = []
            free = self.site.max_rows
            for which, limit in ((1, min(free - 1, 2) if lengths[0] < self._depths[0] else free), (0, free)):
                count = min(limit, free, self._depths[which] - lengths[which])
                if count > 0:
                    spans.append(Span([0] * count, lengths[which], pages[which], slot=2 - which, external=_IMAGES))
                    lengths[which] += count
                    free -= count
            yield body_table(spans)


def _exact_in_int8(x: Floats) -> Floats:
    """Values that lose nothing when they are quantised, so that no rounding noise can hide a fault or pass for one."""
    if x.shape[1] % CHUNK:
        return x
    # A kernel may also fit the sum of each pair of values into its range. With these signs, none is the largest.
    pairs = x.reshape(-1, CHUNK // 2, 2).copy()
    is_too_large = np.abs(pairs.sum(axis=2)) > 0.99 * np.abs(pairs).max(axis=(1, 2))[:, None]
    pairs[is_too_large & (pairs.prod(axis=2) > 0), 1] *= -1
    chunks = pairs.reshape(-1, CHUNK)
    scales = np.abs(chunks).max(axis=1, keepdims=True) / 127
    exact: Floats = np.round(chunks / scales) * scales
    return exact.reshape(x.shape)


def _to_cache(op: Any, step: _Step, inputs: Sequence[Floats]) -> dict[str, Floats]:
    """What an op stores in its caches, before it is rounded, by the name of the input that it is made from."""
    table = StepTable(step.table)
    if isinstance(op, LatentAttend):
        return {"kv": op.prepare(table, *inputs)[1]}
    return {"k": op.prepare(table, *inputs)[1], "v": op.prepare_values(*inputs)}


def _near_a_tie(codes: KvQuantization, x: Floats) -> Floats:
    """For each head: whether a value lies halfway between codes, or two of opposite signs vie to set a scale."""
    steps = x.reshape(-1, codes.run) / encode(codes, x)["scale"].reshape(-1, 1)
    distance = np.minimum(np.abs(steps % 1 - 0.5), np.abs(steps + codes.lowest))
    return np.asarray((distance < _NOISE * -codes.lowest).reshape(-1, codes.head_dim).any(axis=1))


def _write_step(step: _Step, buffers: Buffers) -> None:
    for operand, buffer in buffers.items():
        if operand in step.rows:
            buffer.memory.write(step.rows[operand])
        elif isinstance(operand.spec, Rows | Scratch):
            _poison(buffer)
    buffers[STEP].memory.write(step.table)


def _poison(buffer: Buffer) -> None:
    buffer.memory.write(np.full(buffer.nbytes // 4, POISON, np.uint32))


def _written(buffer: Buffer, operand: Operand[Rows], rows: int) -> Floats:
    words = buffer.memory.read(buffer.nbytes).view(np.uint32).reshape(-1, operand.spec.width)
    missed = np.argwhere(words[:rows] == POISON)
    if missed.size:
        raise Mismatch(f"{operand.name}{missed[0].tolist()} is not written, or comes from memory that was not")
    stray = np.argwhere(words[rows:] != POISON)
    if stray.size:
        raise Mismatch(f"row {rows + stray[0, 0]} of {operand.name} is written, in a step of {rows} rows")
    return words[:rows].view(np.float32).copy()
