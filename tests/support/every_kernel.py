"""Every kernel that the GPU kit traces for a card, for compilers that cannot run them. Nothing is allocated."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from benchmarks.published import SHAPES
from benchmarks.shapes import graph_of
from infer.backend import DeviceInfo
from infer.compiler.kernel_choice import KernelChoice, attempt, matching_candidates
from infer.compiler.lowering import LoweredGraph
from infer.compiler.partitioning import PartitionedGraph
from infer.conformance.suite import ARCHITECTURE, Suite
from infer.gpu import GpuDevice, gpu_candidates
from infer.kernels import Candidate, Launch, Site
from infer.lang import Kernel
from infer.settings import Settings
from infer.tensor import Matrix

PUBLISHED = ["qwen3-8b", "qwen3-30b-a3b", "qwen3.5-35b-a3b", "gemma3-1b", "gemma4-e4b", "gemma4-26b-a4b", "lfm2-350m"]
VARIANTS = "variants"
_LAYERS = 6
"""Enough for each kind of layer in any of these."""

Printed = list[tuple[Kernel, Any]]


@functools.cache
def subjects() -> list[str]:
    """The cells of ops, the published shapes, and the schedules that tuning tries."""
    return [*(each for each in Suite().subjects if not each.startswith(ARCHITECTURE)), *PUBLISHED, VARIANTS]


def kernels_of(subject: str, info: DeviceInfo, source: Callable[[Kernel], Any]) -> Printed:
    """A subject's distinct kernels, each with its source as the driver would get it."""
    driver: Any = _Collector(source)
    device = GpuDevice(info, driver, Settings())
    candidates = gpu_candidates(info)
    if subject == VARIANTS:
        lowered = _lower(PUBLISHED[0], device)
        chosen = ((site, choice.candidate) for site, choice in lowered.choices.items())
        launches = _planned(_one_site_each((site, each) for site, usual in chosen for each in usual.variants), info)
        sites = []
    elif subject in PUBLISHED:
        lowered = _lower(subject, device)
        sites = list(lowered.choices)
        launches = [*lowered.launches, *_planned(_one_site_each(_matches(sites, candidates)), info)]
    else:
        suites = Suite(), Suite(settings={"deterministic": True})
        sites = [site for suite in suites for _, site in suite._sites(device, suite._cases[subject])]
        launches = _planned(_matches(sites, candidates), info)
    matrices: Any = [(None, each.spec) for site in sites for each in site.inputs if isinstance(each.spec, Matrix)]
    device.prepare(launches, matrices)
    return driver.printed


class _Collector:
    """A driver that keeps what it is given to compile."""

    def __init__(self, source: Callable[[Kernel], Any]) -> None:
        self.source = source
        self.printed: Printed = []

    def compile(self, kernels: Printed) -> Printed:
        self.printed += kernels
        return kernels


def _lower(shape: str, device: GpuDevice) -> LoweredGraph:
    published = SHAPES[shape]
    shares_layers = published.keys.get("attention.shared_kv_layers")
    graph = graph_of(published if shares_layers else published.cut(_LAYERS), "Q4_K_M")
    settings = Settings(prefill_chunk=device.info.prefill_chunk)
    return LoweredGraph(PartitionedGraph(graph, {0: device}, settings), 0, gpu_candidates(device.info))


def _matches(sites: Iterable[Site[Any]], candidates: Sequence[Candidate]) -> Iterator[tuple[Site[Any], Candidate]]:
    return ((site, candidate) for site in sites for candidate in matching_candidates(site, candidates))


def _one_site_each(pairs: Iterable[tuple[Site[Any], Candidate]]) -> Iterable[tuple[Site[Any], Candidate]]:
    return {(type(site.op), candidate.name): (site, candidate) for site, candidate in pairs}.values()


def _planned(pairs: Iterable[tuple[Site[Any], Candidate]], info: DeviceInfo) -> list[Launch]:
    attempts = (attempt(site, candidate, info) for site, candidate in pairs)
    return [launch for each in attempts if isinstance(each, KernelChoice) for launch in each.launches]
