"""Graph passes from plugins."""

import operator
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import infer
from backends import engine_of
from infer.compiler.fusion import FUSIONS
from infer.compiler.passes import Activation, GraphPass, Node, Replacement, run_passes
from infer.model.loading import load_with
from infer.ops import Concatenate, Elementwise
from infer.plugins import Plugins
from manual import blocks_of, text_of
from random_models import Shape, write_model

PAGE = "docs/plugin-graph-pass.md"
IDS = list(range(5, 25))
NEGATE = Elementwise(operator.neg)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("passes") / "model.gguf", "llama", Shape(layers=3))


@pytest.fixture(scope="module")
def example():
    """The manual's plugin."""
    names = {"__name__": __name__}
    exec(compile(blocks_of(PAGE)[0].code, PAGE, "exec"), names)
    return SimpleNamespace(infer_graph_passes=names["infer_graph_passes"])


def plugin_with(*passes):
    return SimpleNamespace(infer_graph_passes=infer.hookimpl(lambda: passes))


def run(file, plugin, backend="reference", **settings):
    """The names of the ops that run, and the logits."""
    with load_with(Plugins({"mine": plugin}), file, backend, None, "exact", settings) as model:
        return [type(node.op).__name__ for node in engine_of(model).program.lowered.nodes], model.logits(IDS)


def negations(count):
    """An input, and a chain of nodes after it."""
    nodes = [Node.of(NEGATE, Activation(4))]
    while len(nodes) < count:
        nodes.append(Node.of(NEGATE, *nodes[-1].outputs))
    return nodes


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_plugins_pass_fuses_to_its_own_op_and_gives_the_same_logits(file, example, backend):
    ops, logits = run(file, example, backend)
    assert ops.count("Glu") == 3 and "GatedMatMul" not in ops
    _, expected = run(file, plugin_with(), fuse=False)
    np.testing.assert_allclose(logits, expected, atol=1e-4 * expected.std())


def test_a_pass_that_comes_later_sees_what_ours_have_left(file, example):
    (glu,) = example.infer_graph_passes()
    ops, _ = run(file, plugin_with(replace(glu, order=150)))
    assert ops.count("GatedMatMul") == 3 and "Glu" not in ops


def test_turning_fuse_off_turns_a_plugins_pass_off(file, example):
    ops, _ = run(file, example, fuse=False)
    assert "Glu" not in ops


def test_a_name_that_two_plugins_claim_is_refused(file):
    with pytest.raises(infer.InferError, match="graph pass 'add-norm' is claimed by"):
        run(file, plugin_with(GraphPass("add-norm", 1, lambda node, graph: None)))


def test_passes_run_by_order_and_then_by_name():
    calls = []
    listed = [("b", 2), ("c", 1), ("a", 2)]
    passes = [GraphPass(name, order, lambda node, graph, name=name: calls.append(name)) for name, order in listed]
    run_passes(passes, negations(1), [], max_bindings=8)
    assert calls == ["c", "a", "b"]


def test_of_two_matches_that_overlap_the_first_wins():
    def cancel(node, graph):
        inner = graph.absorbable(node.inputs[0], Elementwise)
        return inner and Replacement([Node(Elementwise(operator.pos), inner.inputs, node.outputs)], [inner])

    nodes = negations(3)
    result = run_passes([GraphPass("cancel", 1, cancel)], nodes, nodes[-1].outputs, max_bindings=8)
    assert [node.op.formula for node in result] == [operator.pos, operator.neg]


@pytest.mark.parametrize(
    ("rewrite", "problem"),
    [
        (lambda a, b, c: Replacement([Node.of(NEGATE, *b.inputs)]), "does not write that node's outputs"),
        (lambda a, b, c: Replacement([Node(Concatenate(), b.inputs * 2, b.outputs)]), r"widths \(8,\) for .* \(4,\)"),
        (lambda a, b, c: Replacement([b], [a]), "reads an activation that is absorbed"),
        (lambda a, b, c: Replacement([Node(NEGATE, c.outputs, b.outputs)]), "not yet written"),
        (lambda a, b, c: Replacement([a, b]), "another node has written"),
        (lambda a, b, c: Replacement([b], [c]), "must be kept"),
        (lambda a, b, c: Replacement([Node(Elementwise(operator.add), b.inputs, b.outputs)]), "missing a required"),
        (lambda a, b, c: b, "returned a Node"),
        (lambda a, b, c: b.inputs.missing, "no operand named 'missing'"),
    ],
)
def test_a_faulty_pass_is_refused_by_name(rewrite, problem):
    nodes = negations(3)
    faulty = GraphPass("mine", 1, lambda node, graph: rewrite(*nodes) if node is nodes[1] else None)
    with pytest.raises(infer.InferError, match=f"the graph pass 'mine' failed: .*{problem}"):
        run_passes([faulty], nodes, nodes[-1].outputs, max_bindings=8)


def test_the_manual_lists_our_passes():
    assert all(f"| {each.order} | `{each.name}` |" in text_of(PAGE) for each in FUSIONS)
