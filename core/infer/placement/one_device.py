"""Compiles a whole graph for a device that has been chosen already."""

from __future__ import annotations

from infer.backend import Device
from infer.compiler.kernel_selector import KernelSelector
from infer.compiler.lowering import Lowered
from infer.graph.ir import Graph
from infer.plugins import Plugins
from infer.settings import Settings


def compile_on(plugins: Plugins, device: Device, graph: Graph, settings: Settings, *, vetted: bool) -> Lowered:
    """With `vetted`, native kernels that are new to the device's driver are checked first."""
    return KernelSelector(device, plugins.kernels(device.info)).whole(graph, settings, vetted=vetted)
