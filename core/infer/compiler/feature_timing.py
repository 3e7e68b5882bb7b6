"""Finds the features that a GPU offers but runs slowly, such as matrix units that its driver only imitates.

Each chosen candidate that needs one is timed once, on one of the model's own sites, against the best that does not.
The verdict is cached, so later loads choose alike. Under `deterministic` nothing is timed, so no bit rests on a clock.
"""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

from infer.backend import Device, DeviceInfo
from infer.buffers import OutOfMemory
from infer.compiler.kernel_choice import KernelChoice, attempt, matching_candidates
from infer.compiler.vetting import Choices, cached_verdict, compile_error, verdict_key
from infer.gpu import Feature
from infer.kernels import Candidate, Site
from infer.tensor import PAGE, Matrix

log = logging.getLogger("infer")

MARGIN = 1.25
"""How many times longer a kernel must take than its rival to be passed over. Noise stays well below this."""
MIN_WORK = 2**22
"""With fewer multiply-adds, a launch measures only its own latency."""
_MAX_WORK = 2**33
"""A weak integrated GPU does so many multiply-adds in about a tenth of a second."""
_MAX_WEIGHT_BYTES = 256 << 20
_PAGES = 16
"""Attention is timed this deep in a context."""
_TILE_ROWS = 64
_ROUNDS = 5
_ROUND_SECONDS = 0.003
_MAX_REPEATS = 32
_NEVER_SLOWER = frozenset({Feature.SUBGROUPS, Feature.F16})


def slow_candidates(choices: Choices, device: Device, candidates: Sequence[Candidate]) -> list[Candidate]:
    """The candidates that a real GPU runs more slowly than others that need fewer features."""
    if device.info.kind != "gpu":
        return []
    sites_by_name: defaultdict[str, list[Site[Any]]] = defaultdict(list)
    for site, choice in choices.items():
        usual = choice.instead_of or choice.candidate
        if usual.needs - _NEVER_SLOWER and not site.settings.deterministic and _is_measurable(site, usual):
            sites_by_name[usual.name].append(site)

    slow = set()
    for name, sites in sites_by_name.items():
        usuals = {site: choices[site].instead_of or choices[site].candidate for site in sites}
        # Rows count twice: with few of them a kernel waits for memory, however fast its arithmetic is.
        site = max(sites, key=lambda site: _rows(site, usuals[site]) ** 2 * _row_work(site))
        key = verdict_key(device.info, "speed", name, device.identify(choices[site].launches))
        try:
            verdict = cached_verdict(key, partial(_verdict, site, usuals[site], device, candidates))
        except OutOfMemory:
            log.info("there is no room on %s to time the kernel %r, so it is used untimed.", device.info.name, name)
            continue
        if verdict:
            log.info("the kernel %r is not used on %s: %s.", name, device.info.name, verdict)
            slow.add(name)
    return [candidate for candidate in candidates if candidate.name in slow]


def _row_work(site: Site[Any]) -> int:
    return int(site.op.work(site, _PAGES * PAGE))


def _rows(site: Site[Any], candidate: Candidate) -> int:
    """The rows to time a site with: a power of two, unless it takes all of the site's own."""
    affordable = _MAX_WORK // max(candidate.slowness * _row_work(site), 1)
    return min(site.max_rows, 1 << affordable.bit_length() >> 1)


def _is_measurable(site: Site[Any], candidate: Candidate) -> bool:
    rows = _rows(site, candidate)
    weight_bytes = sum(operand.spec.nbytes for operand in site.inputs if isinstance(operand.spec, Matrix))
    fills_a_tile = rows >= min(site.max_rows, _TILE_ROWS)
    return fills_a_tile and rows * _row_work(site) >= MIN_WORK and weight_bytes <= _MAX_WEIGHT_BYTES


def _rival(
    site: Site[Any], suspect: Candidate, candidates: Sequence[Candidate], info: DeviceInfo
) -> KernelChoice | None:
    """The best tuned kernel that needs none of the suspect's doubtful features."""
    doubtful = suspect.needs - _NEVER_SLOWER
    others = (each for each in matching_candidates(site, candidates) if each.op and not each.needs & doubtful)
    attempts = (attempt(site, each, info) for each in others)
    return next((each for each in attempts if isinstance(each, KernelChoice)), None)


def _verdict(site: Site[Any], suspect: Candidate, device: Device, candidates: Sequence[Candidate]) -> str:
    """By how much the suspect is slower than its rival, or "" if it is not."""
    from infer.compiler.trial import Trial

    site = replace(site, max_rows=_rows(site, suspect))
    rival = _rival(site, suspect, candidates, device.info)
    launches = suspect.plan(site)
    if rival is None or compile_error(device, [*launches, *rival.launches]):
        return ""
    trial = Trial(site, _PAGES)
    try:
        with (
            trial.stored(device) as weights,
            trial.repeater(device, launches, weights) as repeat_suspect,
            trial.repeater(device, rival.launches, weights) as repeat_rival,
        ):
            ratio = _time_ratio(repeat_suspect, repeat_rival)
    finally:
        device.pool.trim()
    return f"it takes {ratio:.1f} times as long as {rival.candidate.name!r}" if ratio > MARGIN else ""


def _time_ratio(first: Callable[[int], None], second: Callable[[int], None]) -> float:
    """They take turns and the best time of each counts, so that a rising clock or a busy spell favours neither."""

    def seconds(repeat: Callable[[int], None], count: int) -> float:
        started = perf_counter()
        repeat(count)
        return perf_counter() - started

    once = max(seconds(first, 1), seconds(second, 1), _ROUND_SECONDS / _MAX_REPEATS)
    count = math.ceil(_ROUND_SECONDS / once)
    rounds = [(seconds(first, count), seconds(second, count)) for _ in range(_ROUNDS)]
    best_first, best_second = map(min, zip(*rounds, strict=True))
    return float(best_first / best_second)
