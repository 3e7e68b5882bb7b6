"""Compiles a whole graph for a device that has been chosen already."""

from __future__ import annotations

from infer.backend import Device
from infer.compiler.kernel_selector import KernelSelector
from infer.compiler.lowering import LoweredGraph
from infer.compiler.partitioning import PartitionedGraph
from infer.compiler.passes import GraphPass
from infer.graph.ir import Graph
from infer.plugins import Plugins
from infer.settings import Settings


def compile_on(plugins: Plugins, device: Device, graph: Graph, settings: Settings, *, vetted: bool) -> LoweredGraph:
    """With `vetted`, native kernels that are new to the device's driver are checked first."""
    selector = KernelSelector(device, plugins.kernels(device.info))
    partitioned = PartitionedGraph(graph, {0: device}, settings, passes=graph_passes(plugins, settings))
    lowered = selector.lower(partitioned, 0)
    while vetted and selector.drop_faulty_kernels(lowered):
        lowered = selector.lower(partitioned, 0)
    return lowered


def graph_passes(plugins: Plugins, settings: Settings) -> list[GraphPass]:
    """Looking each up by name refuses one that two plugins claim, whose order would be undefined."""
    return list(plugins.graph_passes) if settings.fuse else []
