"""The checks themselves, as a worker makes them on one backend."""

from __future__ import annotations

import time
from contextlib import closing
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import infer
from benchmarks.ceilings import Machine
from benchmarks.devices import speed
from benchmarks.devices.arithmetic import multiply_add_ceilings
from benchmarks.devices.launches import slowest_launches
from benchmarks.devices.plan import FORMAT, SIZES, Device
from benchmarks.shapes import write_shape
from benchmarks.work import Work
from infer.conformance.suite import Suite
from infer.errors import InferError
from infer.host import core_count
from infer.placement.devices import open_device
from infer.plugins import Plugins
from infer.settings import Settings
from infer.tools.bandwidth import read_ceiling

Values = dict[str, Any]

_BYTES_TO_READ = {"gpu": 1 << 30, "cpu": 1 << 29}
"""Far more than a cache holds. A software device reads little, since its ceiling says nothing of any hardware."""
_FEW_BYTES = 4 << 20


class Session:
    """Has a method for each kind of check, which returns its values. The model stays loaded from one to the next."""

    def __init__(self, backend: str, sizes: str, models: Path) -> None:
        self._backend = backend
        self._shape = SIZES[sizes].shape
        self._path = models / f"{self._shape.width}x{self._shape.layers}.gguf"
        self._plugins = Plugins()
        self._settings = Settings.model_validate({})
        self._suite = Suite(self._plugins)
        self._model: infer.Model | None = None

    def device(self) -> Values:
        info = self._suite.device(self._backend)
        description = self._suite.describe(self._backend)
        features = sorted(info.features)
        subjects = self._suite.subjects
        return asdict(Device(self._backend, info.kind, info.priority, description, features, info.memory, subjects))

    def cell(self, subject: str) -> Values:
        cell = self._suite.cell(self._backend, subject)
        if cell.status == "fail":
            raise InferError(cell.detail)
        return {"status": cell.status}

    def weights(self) -> Values:
        if not self._path.exists():
            write_shape(self._path, self._shape, FORMAT, quick=True)
        return {"bytes": self._path.stat().st_size}

    def bandwidth(self) -> Values:
        info = self._suite.device(self._backend)
        nbytes = min(_BYTES_TO_READ.get(info.kind, _FEW_BYTES), (info.memory or 2**62) // 4)
        with closing(open_device(self._plugins, info, self._settings)) as device:
            return {"bytes_per_s": read_ceiling(device, self._plugins.kernels(info), self._settings, nbytes)}

    def arithmetic(self) -> Values:
        info = self._suite.device(self._backend)
        if not info.is_remote:
            return {"int8": Machine(core_count(), _FEW_BYTES).ceilings().multiply_adds_per_s}
        with closing(open_device(self._plugins, info, self._settings)) as device:
            return multiply_add_ceilings(device)

    def load(self) -> Values:
        self.weights()
        started = time.perf_counter()
        model = self._loaded()
        return {"seconds": time.perf_counter() - started, "chunk": model._engine.chunk}

    def agreement(self) -> Values:
        return speed.disagreement(self._loaded()._engine)

    def decode(self, streams: int, depth: int, *, fuse: bool = True) -> Values:
        timing = speed.decode(self._loaded(fuse=fuse)._batcher, streams, depth)
        step_bytes = self._work.weight_bytes + streams * self._work.kv_bytes(round(timing.depth))
        return asdict(timing) | {"bytes_per_s": step_bytes * timing.tokens_per_s / streams}

    def prefill(self, tokens: int, *, fuse: bool = True) -> Values:
        tokens_per_s = speed.prefill(self._loaded(fuse=fuse)._batcher, tokens)
        shape = self._shape
        attention = shape.layers * shape.heads * shape.head_dim * (tokens + 1)
        per_token = self._work.multiply_adds + attention
        return {"tokens_per_s": tokens_per_s, "multiply_adds_per_s": per_token * tokens_per_s}

    def unfused_decode(self, streams: int, depth: int) -> Values:
        return self.decode(streams, depth, fuse=False)

    def unfused_prefill(self, tokens: int) -> Values:
        return self.prefill(tokens, fuse=False)

    def launches(self, streams: int, tokens: int, depth: int) -> Values:
        return asdict(slowest_launches(self._loaded()._engine, streams, tokens, depth))

    @cached_property
    def _work(self) -> Work:
        return Work.of(self._path)

    def _loaded(self, *, fuse: bool = True) -> infer.Model:
        """Wholly on the device, with default settings. Only one model is held at a time."""
        if self._model and self._model.settings.fuse != fuse:
            self._model.close()
            self._model = None
        if not self._model:
            self.weights()
            self._model = infer.load(self._path, self._backend, offload="off", fuse=fuse)
        return self._model
