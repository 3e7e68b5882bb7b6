"""The results as Markdown."""

from __future__ import annotations

import platform
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import Any

from benchmarks.devices.plan import FORMAT, SIZES, Check, Device
from benchmarks.devices.results import FIND_DEVICE, Results
from benchmarks.report import markdown

_NOT_HARDWARE = {"software": "software driver", "emulated": "emulated"}
_ARITHMETIC = {"float32": "float32", "int8": "int8 dot products", "matrix": "f16 matrix units"}
_MISSING = "–"


def render(results: Results) -> str:
    state = results.ending or "It is still running, or it was killed"
    running = "; ".join(f"{backend}, {check}" for backend, check in results.running)
    machine = f"{platform.system()} {platform.machine()}"
    sections = [
        "# Device report",
        f"Made by `make report` with infer {version('infer-framework')} on {machine}, in "
        f"{results.seconds:.0f} s. {state}{f' during: {running}' if running else ''}.",
        _devices(results),
        *_problems(results),
        *_headlines(results),
        *(section for device in results.devices for section in _Details(results, device).sections()),
        *_not_reached(results),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _name(device: Device) -> str:
    return f"{device.backend} ({_NOT_HARDWARE[device.kind]})" if device.kind in _NOT_HARDWARE else device.backend


def _number(value: float | None, unit: str = "") -> str:
    if value is None:
        return _MISSING
    return f"{value:,.0f}{unit}" if value >= 100 else f"{value:.3g}{unit}"


def _share(value: float | None, whole: float | None) -> str:
    return f"{value / whole:.0%}" if value is not None and whole else _MISSING


def _ratio(value: float | None, other: float | None) -> str:
    return f"{value / other:.2f}×" if value and other else _MISSING


def _devices(results: Results) -> str:
    rows = []
    for device in results.devices:
        outcomes = (results.outcomes.get((device.backend, Check("cell", (each,)))) for each in device.subjects)
        counts = Counter(each.values.get("status", each.status) if each else "not reached" for each in outcomes)
        cells = ", ".join(f"{count} {status}" for status, count in counts.most_common())
        row = {"Backend": device.backend, "Device": device.description, "Features": ", ".join(device.features)}
        rows.append(row | {"Cells of the matrix": cells})
    return markdown(rows) if rows else "No backend has found a device."


def _problems(results: Results) -> Iterator[str]:
    def line(backend: str, text: str) -> str:
        return f"- {backend}: {' '.join(text.split())}"

    troubles = {key: outcome for key, outcome in results.outcomes.items() if outcome.status == "failed"}
    absent = [line(backend, each.detail) for (backend, check), each in troubles.items() if check == FIND_DEVICE]
    failures = [line(b, f"{check}: {each.detail}") for (b, check), each in troubles.items() if check != FIND_DEVICE]
    warnings = [line(backend, message) for backend, message in results.warnings]
    for title, lines in (("Failures", failures), ("Warnings", warnings), ("Backends without a device", absent)):
        if lines:
            yield from (f"## {title}", "\n".join(lines))


def _headlines(results: Results) -> Iterator[str]:
    """A table for each model, with a column for each backend."""
    for name in dict.fromkeys(device.sizes for device in results.devices):
        devices = [device for device in results.devices if device.sizes == name]
        cuda = next((_Details(results, device) for device in devices if device.backend == "cuda"), None)
        columns = {_name(device): _Details(results, device).headline(cuda) for device in devices}
        figures = next(iter(columns.values()))
        yield f"## Speed on {SIZES[name].label}"
        caveat = " A software or emulated device says nothing of a GPU's speed."
        yield f"Random weights in {FORMAT}." + caveat * any(device.kind in _NOT_HARDWARE for device in devices)
        yield markdown([{"": row} | {title: cells[row] for title, cells in columns.items()} for row in figures])


def _not_reached(results: Results) -> Iterator[str]:
    lines = [
        f"- {backend}: {check} was {outcome.status}: {outcome.detail}"
        for (backend, check), outcome in results.outcomes.items()
        if outcome.status in ("cut off", "too large")
    ]
    for backend in results.planned:
        checks = results.not_reached(backend)
        lines += [f"- {backend}: {'; '.join(map(str, checks))}"] if checks else []
    if lines:
        yield from ("## Not reached", "\n".join(lines))


class _Details:
    """Lays out one device's results."""

    def __init__(self, results: Results, device: Device) -> None:
        self._results = results
        self._device = device
        self._sizes = SIZES[device.sizes]
        self._bandwidth = self._value(Check("bandwidth"), "bytes_per_s")
        self._ceilings = results.values(device.backend, Check("arithmetic"))
        self._arithmetic = max(self._ceilings.values(), default=None)

    def headline(self, cuda: _Details | None) -> dict[str, str]:
        sizes = self._sizes
        cells = {"Bandwidth, GB/s": _number(self._bandwidth and self._bandwidth / 1e9)}
        for kind, title in _ARITHMETIC.items():
            cells[f"G multiply-adds/s, {title}"] = _number(
                self._ceilings[kind] / 1e9 if kind in self._ceilings else None
            )
        cells["Load, s"] = _number(self._value(Check("load"), "seconds"))
        cells["One stream, tokens/s"] = _number(self._speed(sizes.one_stream))
        cells["One stream, share of bandwidth"] = _share(self._value(sizes.one_stream, "bytes_per_s"), self._bandwidth)
        if cuda:
            cells["One stream, over CUDA's"] = _ratio(self._speed(sizes.one_stream), cuda._speed(sizes.one_stream))
        streams, depth = sizes.under_load.arguments
        cells[f"{streams} streams at depth {depth:,}, tokens/s"] = _number(self._speed(sizes.under_load))
        for check in sizes.prefills:
            title = f"Prefill of {check.arguments[0]:,}"
            cells[f"{title}, tokens/s"] = _number(self._speed(check))
            share = _share(self._value(check, "multiply_adds_per_s"), self._arithmetic)
            cells[f"{title}, share of the best arithmetic"] = share
        differences = self._results.values(self._device.backend, Check("agreement"))
        cells["Decode's logits against prefill's, in standard deviations"] = _number(
            max(differences.values(), default=None)
        )
        return cells

    def sections(self) -> Iterator[str]:
        sizes = self._sizes
        sections = [*self._sweep("Streams", 0, sizes.by_streams), *self._sweep("Depth", 1, sizes.by_depth)]
        sections += [*self._fusion(), *(section for check in sizes.profiles for section in self._profile(check))]
        if sections:
            yield from (f"## {_name(self._device)}", *sections)

    def _sweep(self, axis: str, argument: int, checks: Sequence[Check]) -> Iterator[str]:
        rows = []
        best = 0.0
        for check in checks:
            speed = self._speed(check)
            if speed:
                has_fallen = axis == "Streams" and speed < best
                best = max(best, speed)
                rows.append(
                    {
                        axis: f"{check.arguments[argument]:,}",
                        "Tokens/s": _number(speed) + " (less than with fewer)" * has_fallen,
                        "Share of bandwidth": _share(self._value(check, "bytes_per_s"), self._bandwidth),
                        "Host, ms a step": _number(self._value(check, "host_ms")),
                    }
                )
        if rows:
            yield f"Decode at depth {checks[0].arguments[1]:,}:" if axis == "Streams" else "Decode of one stream:"
            yield markdown(rows)

    def _fusion(self) -> Iterator[str]:
        rows = [
            {
                "Tokens/s": str(fused),
                "Fused": _number(self._speed(fused)),
                "Unfused": _number(self._speed(unfused)),
                "Ratio": _ratio(self._speed(fused), self._speed(unfused)),
            }
            for fused, unfused in self._sizes.unfused.items()
            if self._speed(unfused)
        ]
        if rows:
            yield markdown(rows)

    def _profile(self, check: Check) -> Iterator[str]:
        profile = self._results.values(self._device.backend, check)
        if profile:
            streams, tokens, depth = check.arguments
            step = f"decode of {streams} at depth {depth:,}" if tokens == 1 else f"prefill of {profile['rows']}"
            milliseconds = _number(1000 * profile["seconds"])
            yield f"The slowest launches in {step}. All {profile['launches']} take {milliseconds} ms."
            yield markdown([self._launch_row(each, profile["seconds"]) for each in profile["slowest"]])

    def _launch_row(self, launch: Mapping[str, Any], step_seconds: float) -> dict[str, str]:
        least_seconds = {
            "bandwidth": launch["bytes"] / self._bandwidth if self._bandwidth else 0,
            "arithmetic": launch["multiply_adds"] / self._arithmetic if self._arithmetic else 0,
        }
        bound = max(least_seconds, key=least_seconds.__getitem__)
        ceiling = f"{_share(least_seconds[bound], launch['seconds'])} of {bound}" if least_seconds[bound] else _MISSING
        return {
            "Role": launch["role"],
            "Kernel": launch["kernel"],
            "Launches": str(launch["count"]),
            "Each, µs": _number(1e6 * launch["seconds"]),
            "Of the step": _share(launch["count"] * launch["seconds"], step_seconds),
            "Of its ceiling": ceiling,
        }

    def _speed(self, check: Check) -> float | None:
        return self._value(check, "tokens_per_s")

    def _value(self, check: Check, name: str) -> float | None:
        return self._results.values(self._device.backend, check).get(name)
