"""A kernel or a fusion is applied only to the op, the options and the format that it was written for."""

import operator
from dataclasses import dataclass, fields, replace

import numpy as np
import pytest

import infer
from infer.defaults import Defaults
from infer.graph.ir import Node
from infer.kernels import Candidate, Operand, Site
from infer.lang import Schedule, where
from infer.model.loading import assemble, prepared, start_engine
from infer.ops import (
    AddNorm,
    Attend,
    Elementwise,
    Embed,
    Experts,
    MatMul,
    Op,
    RmsNorm,
    Rotary,
    Rotate,
    Route,
    RowKernel,
)
from infer.packing import packable
from infer.plugins import Plugins
from infer.settings import Settings
from infer.tensor import Rows
from infer_quants.floats import F16, F32
from infer_quants.simple import Q4_0
from oracle_cases import MODELS
from random_models import write_model

SHIFT = 0.25
IDS = list(range(5, 25))


def shifted(op):
    """The same op as an instance of a subclass, which adds a constant to the result."""

    @dataclass(frozen=True)
    class Shifted(type(op)):
        def compute(self, step, *inputs):
            return [super().compute(step, *inputs)[0] + SHIFT]

        def launches(self, site, schedule):
            k, width = RowKernel("shift", schedule), site.outputs[0].spec.width
            out = k.floats(site.outputs[0], writable=True)
            with k.row() as row:
                for i in k.spread(width):
                    out[row, i] = out[row, i] + SHIFT
            return [*super().launches(site, schedule), k.launch()]

    return Shifted(**{field.name: getattr(op, field.name) for field in fields(op)})


def by_subclass(node):
    return [replace(node, op=shifted(node.op))]


def by_addition(node):
    before = replace(node.outputs[0])
    return [replace(node, outputs=(before,)), Node(Elementwise(operator.add, (SHIFT,)), (before,), node.outputs)]


def logits_with(path, kind, rewrite, backend, **given):
    """Of a model whose every op of this kind is rewritten."""
    plugins = Plugins()
    traced, info, settings = prepared(plugins, path, backend, None, "exact", given)
    nodes = [new for node in traced.graph.nodes for new in (rewrite(node) if type(node.op) is kind else [node])]
    traced = replace(traced, graph=replace(traced.graph, nodes=tuple(nodes)))
    with assemble(
        plugins, path, traced, settings, lambda _: start_engine(plugins, traced, info, settings), Defaults()
    ) as model:
        return model.logits(IDS)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("exact") / "model.gguf", "qwen3")


@pytest.mark.parametrize(
    "backend", ["reference", "cpu", *(pytest.param(name, marks=pytest.mark.thorough) for name in ("vulkan", "opencl"))]
)
@pytest.mark.parametrize("kind", [RmsNorm, MatMul, Rotate, Attend, Elementwise, Embed, Experts])
def test_a_subclass_computes_its_own_result(file, kind, backend):
    path = MODELS / "qwen3moe" / "model.gguf" if kind is Experts else file
    expected = logits_with(path, kind, by_addition, "reference", fuse=False)
    assert np.abs(expected - logits_with(path, None, None, "reference")).max() > 0.01
    np.testing.assert_allclose(logits_with(path, kind, by_subclass, backend), expected, atol=1e-3 * expected.std())


@dataclass(frozen=True)
class Halved(RmsNorm):
    def compute(self, step, *inputs):
        return [super().compute(step, *inputs)[0] / 2]


def test_a_subclass_with_a_new_definition_and_no_kernel_is_refused_by_name(file):
    def halve(node):
        return [replace(node, op=Halved(node.op.eps))]

    assert np.isfinite(logits_with(file, RmsNorm, halve, "reference")).all()
    with pytest.raises(infer.InferError, match=r"Halved .* no kernel of its own"):
        logits_with(file, RmsNorm, halve, "cpu")


def test_an_abstract_base_may_bring_the_kernel_for_its_subclasses():
    class Base(Op):
        def launches(self, site, schedule):
            return ["the shared kernel"]

    class Identity(Base):
        def widths(self, *inputs):
            return inputs

        def compute(self, step, *inputs):
            return inputs

    assert Identity().launches(None, Schedule()) == ["the shared kernel"]


@pytest.mark.parametrize("kind", [MatMul, Embed])
def test_a_subclass_is_not_cut_into_pieces_as_its_parent_would_be(file, kind):
    with pytest.raises(infer.InferError, match="the op Shifted cannot take it in pieces"):
        logits_with(file, kind, by_subclass, "cpu", limits="binding=16KiB")


def site_of(op, inputs):
    operands = tuple(Operand(f"in{i}", Rows(8)) for i in range(inputs))
    return Site(op, operands, (), 1, Settings())


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        (Attend(2, 2, 8, 1.0, None, 0, cap=30.0), 5, {"cap"}),
        (Attend(2, 2, 8, 1.0, None, 0, Rotary(Rotate(8, True)), causal=False), 6, {"rotary", "causal"}),
        (Route(2, sigmoid=True), 2, {"sigmoid", "bias"}),
        (AddNorm(1e-6), 4, {"first_norm"}),
    ],
)
def test_a_kernel_gets_only_the_options_that_it_names(op, inputs, options):
    def is_offered(handled):
        candidate = Candidate("mine", type(op), lambda site: [], options=frozenset(handled))
        return candidate.is_written_for(site_of(op, inputs))

    assert is_offered(options)
    assert not any(is_offered(options - {option}) for option in options)


def test_no_tuned_attention_takes_a_subclass_of_the_rotation():
    op = Attend(2, 2, 8, 1.0, None, 0, Rotary(shifted(Rotate(8, True))))
    assert not Candidate("mine", Attend, lambda site: [], options={"rotary"}).is_written_for(site_of(op, 6))


@pytest.mark.parametrize("backend", ["cpu", "vulkan"])
def test_every_built_in_kernel_for_an_op_still_meets_its_options(backend):
    """A misspelt option would only make a model slower."""
    plugins = Plugins()
    device = replace(plugins.backends["cpu"].devices()[0], backend=backend)
    # A kernel for `Elementwise` is for one formula, and not for the options of the others.
    candidates = [each for each in plugins.kernels(device) if each.op not in (None, Elementwise)]
    for case in plugins.cases():
        site = site_of(case.op, len(case.inputs))
        assert all(each.is_written_for(site) for each in candidates if each.op is type(case.op)), case.name


class WiderCodes(Q4_0):
    """Its codes have five bits, and it inherits a `bits` of four."""

    def code(self, block, i):
        return 2 * super().code(block, i)


class OtherDecode(Q4_0):
    def decode(self, data):
        return -super().decode(data)


def test_a_format_whose_codes_outgrow_its_inherited_bits_is_not_repacked():
    assert packable(Q4_0())
    assert not packable(WiderCodes())


@pytest.mark.parametrize("parent", [F16, F32])
def test_a_float_format_that_differs_in_one_value_gets_no_float_kernel(parent):
    class Sentinel(parent):
        def value(self, block, i):
            weight = super().value(block, i)
            return where(weight == 1.5, 0.0, weight)

    assert parent().float_kind
    assert Sentinel().float_kind is None


def test_a_format_that_changes_only_decode_is_refused_by_name(tmp_path):
    def retyped(node):
        x, weight = node.inputs
        is_q4 = weight.stored.format.name == "Q4_0"
        stored = replace(weight.stored, format=OtherDecode()) if is_q4 else weight.stored
        return [replace(node, inputs=(x, replace(weight, stored=stored)))]

    with pytest.raises(infer.InferError, match="OtherDecode has a `decode` that disagrees"):
        logits_with(write_model(tmp_path / "m.gguf", formats={"*": "Q4_0"}), MatMul, retyped, "cpu")
