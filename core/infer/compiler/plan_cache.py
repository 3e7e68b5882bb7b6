"""Keeps the kernels that were traced for a model on a GPU, since tracing those of every bucket takes seconds.

An entry holds what `Candidate.plan` returned for each site, with each kernel's source. The choice among candidates,
their vetting and the placement are made anew at each load, because they follow tuning results and free memory.
The entry is a pickle, which `infer.checkpoints.mapped_cache` gives only to the user who wrote it.
"""

from __future__ import annotations

import copyreg
import io
import logging
import pickle
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from infer.backend import Device
from infer.cache import fingerprint
from infer.cache_size import chosen_limit
from infer.checkpoints.mapped_cache import add_entry, map_entry, remove_entry
from infer.code_version import identity_of
from infer.graph.ir import Graph, Weight, inputs_of
from infer.kernels import STEP, Candidate, Launch, Operand, Site
from infer.lang import Kernel
from infer.settings import Settings

log = logging.getLogger("infer")

WORTH_CACHING = 16 << 20
"""Bytes of weights. A smaller model is a test's or an experiment's."""
_SECTION = "plans"


@runtime_checkable
class PrintsKernels(Protocol):
    """A device that turns traced kernels into source, and can be given back the source from an earlier load."""

    @property
    def printer(self) -> object: ...

    def printed(self, kernel: Kernel) -> str | bytes: ...

    def remember_printed(self, kernel: Kernel, source: str | bytes) -> None: ...


class _StoredLaunch(NamedTuple):
    """A launch's pickles. That of the kernel lies apart, since several buckets often have the same."""

    kernel: bytes
    arguments_and_grid: bytes
    source: str | bytes | None


class PlanCache:
    """One model's entry for one device. `plan` stands in for `Candidate.plan`, and `save` writes what is new."""

    def __init__(self, key: str, device: Device) -> None:
        self._key = key
        self._printing = device if isinstance(device, PrintsKernels) else None
        mapped = map_entry(_SECTION, key)
        self._stored: dict[str, list[_StoredLaunch]] = {}
        if mapped is not None:
            content = mapped[:]
            mapped.check()
            self._stored = pickle.loads(content)
        self._used: dict[str, list[_StoredLaunch]] = {}
        self._distinct: dict[object, tuple[bytes, str | bytes | None]] = {}
        self._kernels: dict[object, Kernel] = {}

    @classmethod
    def of(cls, device: Device, graph: Graph, settings: Settings) -> PlanCache | None:
        """None for a model that is small or in no file, or if the cache is turned off."""
        if chosen_limit() == 0:
            return None
        tensors = [weight.stored for weight in inputs_of(graph.nodes, Weight)]
        in_files = (part for tensor in tensors for part in tensor.origins if part.identity)
        printer = device.printer if isinstance(device, PrintsKernels) else type(device)
        identity = identity_of((replace(device.info, memory=None), printer))
        if sum(part.nbytes for part in in_files) < WORTH_CACHING or identity is None:
            return None
        # Models of one shape share an entry. What is in it goes by each site's own key.
        shapes = sorted({f"{tensor.format.name} {tensor.shape}" for tensor in tensors})
        return cls(fingerprint(sys.version, np.__version__, identity, settings.model_dump_json(), *shapes), device)

    def plan(self, candidate: Candidate, site: Site[Any]) -> Sequence[Launch]:
        key = identity_of((candidate.name, candidate.plan, site.op, site.inputs, site.outputs, site.max_rows))
        if key is None:
            return candidate.plan(site)
        key = fingerprint(key, site.settings.model_dump_json())
        if key in self._stored:
            try:
                launches: Sequence[Launch] = [self._restored(each, site) for each in self._stored[key]]
            except Exception as error:  # It names a class that a library no longer has.
                log.info("a cached plan of the kernel %r cannot be read: %r", candidate.name, error)
                del self._stored[key]
            else:
                self._used[key] = self._stored[key]
                return launches
        launches = candidate.plan(site)
        if all(isinstance(launch.code, Kernel) for launch in launches):
            try:
                self._used[key] = [self._to_store(launch, site) for launch in launches]
            except Exception as error:  # A plugin's kernel may hold anything.
                log.info("the plan of the kernel %r cannot be cached: %r", candidate.name, error)
        return launches

    def save(self) -> None:
        """If anything had to be planned, replace the entry with the plans that this load has used."""
        if self._used.keys() - self._stored.keys():
            remove_entry(_SECTION, self._key)
            add_entry(_SECTION, self._key, np.frombuffer(pickle.dumps(self._used), np.uint8))
            self._stored |= self._used

    def _to_store(self, launch: Launch, site: Site[Any]) -> _StoredLaunch:
        pickled = _dumps(launch.code, site)
        source = self._printing.printed(launch.code) if self._printing else None
        # Pickle writes an object once, however often it is referred to.
        pickled, source = self._distinct.setdefault((pickled, source), (pickled, source))
        return _StoredLaunch(pickled, _dumps((launch.arguments, launch.grid), site), source)

    def _restored(self, stored: _StoredLaunch, site: Site[Any]) -> Launch:
        same = stored.kernel, site.inputs, site.outputs
        if same not in self._kernels:
            self._kernels[same] = _loads(stored.kernel, site)
            if self._printing and stored.source is not None:
                self._printing.remember_printed(self._kernels[same], stored.source)
        return Launch(self._kernels[same], *_loads(stored.arguments_and_grid, site))


def _operands_of(site: Site[Any]) -> list[Operand[Any]]:
    return [STEP, *site.inputs, *site.outputs]


def _dumps(value: object, site: Site[Any]) -> bytes:
    """The site's own operands are stored as their numbers, since a copy of a weight format would equal no other."""
    numbers = {operand: number for number, operand in enumerate(_operands_of(site))}

    class Pickler(pickle.Pickler):
        def persistent_id(self, obj: object) -> int | None:
            return numbers.get(obj) if type(obj) is Operand else None

        def reducer_override(self, obj: object) -> Any:
            if isinstance(obj, Kernel):
                return vars(copyreg)["__newobj__"], (type(obj),), obj.finished_state()
            return NotImplemented

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def _loads(data: bytes, site: Site[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Operand[Any]:
            return _operands_of(site)[number]

    return Unpickler(io.BytesIO(data)).load()
