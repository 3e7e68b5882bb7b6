"""Faults of a driver's compiler, for an `EmulatedCard`, and a graph that is just large enough to meet them."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from emulated_card import EmulatedCard
from infer.checkpoints import StoredTensor
from infer.compiler.lowering import LoweredGraph
from infer.errors import InferError
from infer.graph.builder import Step
from infer.graph.ir import Constant, ExternalInput, Weight
from infer.lang import Kernel, Scalar
from infer.lang.ir import If, Let, Loop, Statement, walk
from infer.ops import RmsNorm, Select
from infer.placement.one_device import compile_on
from infer.settings import Settings

WIDTH = 64


def uses(kernel: Kernel, op: str) -> bool:
    return any(isinstance(each, Let) and each.op == op for each in walk(kernel.body))


def wrong_sums_after_divergence(kernel: Kernel) -> Kernel:
    """After a branch or a loop, where lanes may have diverged, a subgroup's sum is only the lane's own value."""
    diverged = False

    def miscompile(statements: Sequence[Statement]) -> list[Statement]:
        nonlocal diverged
        result: list[Statement] = []
        for each in statements:
            if isinstance(each, If | Loop):
                result.append(replace(each, body=miscompile(each.body)))
                diverged = True
            elif isinstance(each, Let) and (each.op, each.type) == ("subgroup_add", Scalar.F32) and diverged:
                result.append(replace(each, op="select", args=(True, *each.args, *each.args)))
            else:
                result.append(each)
        return result

    wrong = copy.copy(kernel)
    wrong.body = miscompile(kernel.body)
    return wrong


def refuse(kernel: Kernel) -> Kernel:
    raise InferError(f"cannot compile the kernel {kernel.name}: VK_ERROR_UNKNOWN.")


def lower_norm_and_product(card: EmulatedCard, **settings: object) -> LoweredGraph:
    """Choose and vet the kernels of one row's norm and product, as a load does. On a GPU the two are merged."""
    step = Step()
    x = step.external_input(ExternalInput("x", WIDTH)) * 2.0
    x = x.apply(Select())  # A graph that pools needs no sampler.
    x = x.apply(RmsNorm(1e-6), Constant("scale", WIDTH, lambda: np.ones(WIDTH, np.float32)))
    plugins = card.plugins
    weight = Weight(StoredTensor("weight", (8, WIDTH), plugins.formats["Q8_0"], b""))
    chosen = Settings.model_validate({"prefill_chunk": 1, **settings})
    with closing(card.open(card.info.restricted(chosen), chosen)) as device:
        return compile_on(plugins, device, step.graph(x @ weight), chosen, vetted=True)


def kernel_names(lowered: LoweredGraph) -> dict[str, str]:
    """The chosen candidate, by the name of its op."""
    return {type(site.op).__name__: choice.candidate.name for site, choice in lowered.choices.items()}


def merged_names(lowered: LoweredGraph) -> list[str]:
    groups = [*lowered.body.merged.values(), *lowered.head.merged.values()]
    return [launch.code.name for group in groups for launch in group.launches]
