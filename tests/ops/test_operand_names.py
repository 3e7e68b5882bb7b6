"""An op's operands are known by name, and still by position."""

import pytest

from infer.conformance.cases import plain_cases
from infer.kernels import Operand, Site
from infer.ops import AddNorm, MatMul, RmsNorm
from infer.settings import Settings
from infer.tensor import Rows

A, B, C = (Operand(name, Rows(8)) for name in "abc")


def test_inputs_have_the_names_of_the_definitions_parameters():
    inputs = Site(AddNorm(1e-6), (A, B, C), (), 1, Settings()).inputs
    assert (inputs.residual, inputs.x, inputs.weight, inputs.x_weight) == (A, B, C, None)
    assert inputs == (A, B, C)
    with pytest.raises(AttributeError, match="no operand named 'bias'"):
        _ = inputs.bias


def test_a_starred_parameter_names_the_remaining_inputs():
    assert Site(MatMul(), (A, B, C), (), 1, Settings()).inputs.weights == (B, C)


def test_a_subclass_keeps_the_names_that_its_parents_kernel_uses():
    class Renamed(RmsNorm):
        def compute(self, step, values, gains):
            return [values * gains]

    assert Renamed.input_names == ("x", "weight")


def test_every_input_of_a_built_in_op_has_a_name():
    for case in plain_cases():
        names = case.op.input_names
        assert len(case.inputs) <= len(names) or names[-1].startswith("*"), case.name
