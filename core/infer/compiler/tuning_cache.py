"""The kernels that `infer tune` found faster than the default choice, kept in the cache for each device and driver."""

from __future__ import annotations

import json
import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from infer.backend import Device, DeviceInfo
from infer.cache import cache_dir, fingerprint
from infer.compiler.kernel_choice import KernelChoice, attempt, matching_candidates
from infer.kernels import Candidate, Site
from infer.tensor import Matrix, Spec
from infer.user_files import replacing

log = logging.getLogger("infer")


def rivals(site: Site[Any], default: Candidate, candidates: Iterable[Candidate], device: DeviceInfo) -> list[Candidate]:
    """The other candidates that tuning may choose. A generic kernel never replaces one written for this op."""
    if _must_keep_bits(site, device):
        return []
    others = (each for each in matching_candidates(site, candidates) if each.name != default.name)
    return [each for each in others if each.page_order == default.page_order and (each.op or not default.op)]


def variants(site: Site[Any], candidate: Candidate, device: DeviceInfo) -> list[Candidate]:
    return [each for each in candidate.variants if each.same_bits or not _must_keep_bits(site, device)]


def _must_keep_bits(site: Site[Any], device: DeviceInfo) -> bool:
    """Whether tuning must leave the results bit-identical. The CPU is deterministic whatever the settings."""
    return site.settings.deterministic or not device.is_remote


def plan_for_tuning(site: Site[Any], candidate: Candidate, device: DeviceInfo) -> KernelChoice | None:
    """Plan a candidate for tuning. Conformance runs no variants, so it is marked native and will be vetted."""
    outcome = attempt(site, replace(candidate, native=True), device)
    return outcome if isinstance(outcome, KernelChoice) else None


class TuningCache:
    """The file that names the fastest kernel for each tuned site, on one device and driver."""

    def __init__(self, device: Device) -> None:
        self._device = device
        info = device.info
        name = fingerprint(info.backend, info.name, info.driver, repr(sorted(info.features)), repr(info.limits))
        self.path = cache_dir() / "tuning" / f"{name}.json"
        self._names = self._read()

    def prefer(self, candidates: Collection[Candidate], site: Site[Any], default: KernelChoice) -> KernelChoice:
        """The tuned kernel for a site if it is still allowed, or else the default."""
        name = self._names.get(self._key(site, default)) if self._names and site.settings.tuned else None
        if not name:
            return default
        info = self._device.info
        allowed = [default.candidate, *rivals(site, default.candidate, candidates, info)]
        allowed += [variant for each in allowed for variant in variants(site, each, info)]
        choice = next((plan_for_tuning(site, each, info) for each in allowed if each.name == name), None)
        return replace(choice, instead_of=default.candidate) if choice else default

    def disregard(self, names: Collection[str]) -> None:
        self._names = {key: name for key, name in self._names.items() if name not in names}

    def save(self, defaults: Mapping[Site[Any], KernelChoice], winners: Mapping[Site[Any], Candidate]) -> None:
        """Save the winners. The other sites given go back to their default kernels, and other models' sites stay."""
        keys = {site: self._key(site, choice) for site, choice in defaults.items()}
        self._names = {key: name for key, name in self._read().items() if key not in keys.values()}
        self._names |= {keys[site]: candidate.name for site, candidate in winners.items()}
        with replacing(self.path, make_folder=True) as file:
            file.write(json.dumps(self._names, indent=1).encode())

    def _key(self, site: Site[Any], default: KernelChoice) -> str:
        sizes = [_sizes(operand.spec) for operand in (*site.inputs, *site.outputs)]
        code = self._device.identify(default.launches)
        settings = site.settings.threads, site.settings.activations, _must_keep_bits(site, self._device.info)
        return fingerprint(default.candidate.name, code, repr((sizes, site.max_rows, settings)))

    def _read(self) -> dict[str, str]:
        try:
            return dict(json.loads(self.path.read_bytes()).items())
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError, AttributeError):
            log.warning("cannot read %s, so the usual kernels are used. Run `infer tune` again.", self.path)
            return {}


def _sizes(spec: Spec) -> object:
    return (spec.layout.format.name, spec.rows, spec.columns) if isinstance(spec, Matrix) else getattr(spec, "width", 0)
