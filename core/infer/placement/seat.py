"""An open device, with the kernels that may be used on it."""

from __future__ import annotations

from typing import Any

from infer.backend import Device
from infer.conformance.vetting import faulty
from infer.graph.choice import Choice, choose
from infer.graph.ir import Graph
from infer.graph.lowering import Lowered
from infer.graph.outline import Outline
from infer.graph.winners import Winners
from infer.kernels import Site
from infer.plugins import Plugins
from infer.settings import Settings


class Seat:
    def __init__(self, plugins: Plugins, device: Device) -> None:
        self.device, self._candidates, self._winners = device, plugins.kernels(device.info), Winners(device)
        self._chosen: dict[Site[Any], Choice] = {}

    def lower(self, outline: Outline, number: int) -> Lowered:
        return Lowered(outline, number, self._candidates, self._best)

    def whole(self, graph: Graph, settings: Settings, *, vetted: bool) -> Lowered:
        """All of a graph, on this device."""
        outline = Outline(graph, {0: self.device}, settings)
        lowered = self.lower(outline, 0)
        while vetted and self.drops_kernels(lowered):
            lowered = self.lower(outline, 0)
        return lowered

    def drops_kernels(self, lowered: Lowered) -> bool:
        """Whether some of its native kernels prove faulty. They are then not chosen again."""
        if dropped := faulty(lowered.choices, self.device, self._candidates):
            self._candidates = [candidate for candidate in self._candidates if candidate not in dropped]
            self._winners.disregard([candidate.name for candidate in dropped])
            self._chosen.clear()
        return bool(dropped)

    def _best(self, site: Site[Any]) -> Choice:
        if site not in self._chosen:
            usual = choose(site, self._candidates, self.device.info)
            self._chosen[site] = self._winners.prefer(self._candidates, site, usual)
        return self._chosen[site]
