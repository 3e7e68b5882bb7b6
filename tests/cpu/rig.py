"""Ways to run a model, an op or a function of `exercises.c` on one instruction set."""

import os
import shutil
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from infer.backend import Part
from infer.cache import fingerprint
from infer.checkpoints import StoredTensor
from infer.compiler.kernel_choice import choose
from infer.hookspecs import hookimpl
from infer.kernels import STEP, Launch, Operand, Site
from infer.model.loading import load_with
from infer.plugins import Plugins
from infer.settings import Settings
from infer.step import Span, body_table
from infer.synthetic import random_weights
from infer.tensor import Matrix, Rows, Vector
from infer_cpu.candidates import candidates
from infer_cpu.isa import ISAS
from infer_cpu.native import Native
from random_models import FORMATS
from tests.cpu.made_up_formats import TILED, UNTILED

ARM = ("neon", "neon-dot", "neon-i8mm")
X86 = tuple(name for name in ISAS if name not in ARM)
# These differ from an earlier set only in their matrix products, which `test_later_isas.py` checks.
_LATER = {"neon-i8mm", "avx-vnni-gfni", "avx512-gfni", "amx", "amx-bf16"}
# These share their header with one set that always runs, and their products with another.
_BETWEEN = {"neon", "avx-vnni"}
ALL_FORMATS = FORMATS | TILED | UNTILED


def usually(*names):
    """Every instruction set as a parameter. Those that are not named run only with --thorough."""
    return [pytest.param(name, marks=() if name in names else pytest.mark.thorough) for name in ISAS]


EACH_ISA = usually(*(ISAS.keys() - _LATER - _BETWEEN))
EACH_ARM = [each for each in EACH_ISA if each.values[0] in ARM]


def need(program):
    if not (path := shutil.which(program)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return path


def exercise(symbol):
    file = Path(__file__).with_name("exercises.c")
    return Native(str(file), symbol, (("CONTENT", f'"{fingerprint(file.read_bytes())}"'),))


class Target:
    """A device of a backend. It is also the plugin that brings the made-up formats, and an emulated backend."""

    def __init__(self, backend, isa):
        self.backend, self.isa = backend, ISAS[isa]
        self.emulated = backend.name == "emulated"
        self.plugins = Plugins({"target": self})

    @hookimpl
    def infer_formats(self):
        return [*TILED.values(), *UNTILED.values()]

    @hookimpl
    def infer_backends(self):
        return [self.backend] if self.emulated else []

    @hookimpl
    def infer_kernels(self, device):
        return candidates(self.isa) if device.backend == "emulated" else []

    def load(self, path, preset="default", **settings):
        return load_with(self.plugins, path, self.backend.name, None, preset, {"device": self.isa.name, **settings})

    def reference(self, path):
        return load_with(self.plugins, path, "reference", None, "exact", {})

    def open(self, **settings):
        (info,) = (info for info in self.backend.devices() if info.id == self.isa.name)
        return self.backend.open(info, Settings(**settings))


def random_matrix(format, rows, columns):
    data = random_weights(format, (rows, columns), columns**-0.5, np.random.default_rng([rows, columns]))
    return StoredTensor(format.name, (rows, columns), format, data.tobytes())


def as_int8(x, *, with_pairs=False):
    """Each run of 32, rounded to 127 levels either side of zero.

    If they must span the sum of each pair too, there may be as few as 124, where that loses less.
    """
    runs = x.reshape(-1, 32)
    spanned = np.hstack([runs, runs[:, ::2] + runs[:, 1::2]]) if with_pairs else runs
    top = np.abs(spanned).max(axis=1, keepdims=True)
    levels = (127, 126, 125, 124) if with_pairs else (127,)
    tries = np.array([np.rint(runs * (level / top)) * top.astype(float) / level for level in levels])
    best = np.square(tries - runs).sum(axis=2).argmin(axis=0)
    return tries[best, np.arange(len(runs))].reshape(x.shape)


class Bench:
    """Runs one op at a time. Every buffer that is written starts as NaN, and must still end in it afterwards."""

    MARGIN = 64

    def __init__(self, device):
        self.device = device

    @classmethod
    @contextmanager
    def on(cls, target, **settings):
        with closing(target.open(**settings)) as device:
            yield cls(device)

    def run(self, op, *inputs, tokens=None, **settings):
        """The op's outputs, for inputs that are rows of floats, vectors or stored matrices."""
        tokens = [0] * len(inputs[0]) if tokens is None else tokens
        site, launches = self.plan(op, *inputs, **settings)
        results = self._launch(launches, dict(zip(site.inputs, inputs, strict=True)), tokens)
        return [results[output].view(np.float32).reshape(len(tokens), -1) for output in site.outputs]

    def rounded(self, x, format):
        """The activations that meet weights of a block format. AVX2 saturates pairs of products of codes above 127."""
        span = np.ptp(format.table or range(2**format.bits))
        return as_int8(x, with_pairs=self.device.info.id == "avx2" and span > 127)

    def plan(self, op, *inputs, **settings):
        operands = tuple(Operand(f"in{i}", self.spec(source)) for i, source in enumerate(inputs))
        widths = op.widths(*(source.shape[0 if isinstance(source, StoredTensor) else -1] for source in inputs))
        outputs = tuple(Operand(f"out{i}", Rows(width)) for i, width in enumerate(widths))
        site = Site(op, operands, outputs, 256, Settings(**settings))
        choice = choose(site, candidates(ISAS[self.device.info.id]), self.device.info)
        self.chosen = choice.candidate
        return site, choice.launches

    def apply(self, symbol, values, dtype):
        """A function of `exercises.c`, on as many values as fill whole vectors."""
        x, out = Operand("x", None), Operand("out", Rows(len(values) * np.dtype(dtype).itemsize // 4))
        return self._launch([Launch(exercise(symbol), (x, out, len(values)))], {x: values}, [0])[out].view(dtype)

    def spec(self, source):
        if isinstance(source, StoredTensor):
            return Matrix(*source.shape, self.device.layout(source.format, multiplied=True))
        return Rows(source.shape[1]) if source.ndim == 2 else Vector(len(source))

    def _launch(self, launches, sources, tokens):
        device, sources = self.device, {STEP: body_table([Span(tokens, 0, np.zeros((1, 0), np.int32))]), **sources}
        matrices = {operand: (s, operand.spec) for operand, s in sources.items() if isinstance(s, StoredTensor)}
        used = {argument for launch in launches for argument in launch.arguments if isinstance(argument, Operand)}
        sizes = {operand: operand.spec.row_bytes * len(tokens) for operand in used - sources.keys()}
        sources |= {operand: np.full(size + self.MARGIN, 255, np.uint8) for operand, size in sizes.items()}
        device.prepare(launches, list(matrices.values()))
        with ExitStack() as undo:
            buffers = dict(zip(matrices, device.store(list(matrices.values())), strict=True))
            for operand in sources.keys() - matrices.keys():
                buffers[operand] = device.pool.acquire(sources[operand].nbytes, operand.name)
                buffers[operand].memory.write(sources[operand])
            for buffer in buffers.values():
                undo.callback(device.pool.release, buffer)
            bound = [replace(each, arguments=tuple(buffers.get(a, a) for a in each.arguments)) for each in launches]
            device.record([Part(bound, buffers[STEP], len(tokens))])()
            results = {operand: buffers[operand].memory.read(sources[operand].nbytes).copy() for operand in sizes}
        assert all((result[-self.MARGIN :] == 255).all() for result in results.values()), "a kernel wrote past its end"
        return {operand: result[: -self.MARGIN] for operand, result in results.items()}


def assert_same_bits(actual, expected):
    """Any NaN stands for any other."""
    unsigned = f"u{actual.itemsize}"
    np.testing.assert_array_equal(*(np.where(np.isnan(x), np.nan, x).view(unsigned) for x in (actual, expected)))
