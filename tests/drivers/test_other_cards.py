"""The shared kernels with the subgroups and matrix tiles of cards that no software driver has."""

import pytest

from cuda_sites import product
from emulated_card import EmulatedCard
from infer import ops
from infer.conformance.suite import Suite

SHAPES = {
    "Intel Xe": (16, (8, 8, 16)),
    "Intel Xe2": (16, (8, 16, 16)),
    "NVIDIA": (32, (16, 16, 16)),
    "AMD": (64, (16, 16, 16)),
    "Adreno": (128, None),
}
SUBJECTS = ["matmul/Q4_K", "matmul/gated", "experts", "attention", "attention/window"]


def test_a_product_on_tiles_that_are_not_square_meets_the_definition():
    EmulatedCard(16, (8, 16, 16)).check(product(ops.MatMul(), 96, 13, (70, "F16")), "matrix units, f16")


@pytest.mark.thorough
@pytest.mark.parametrize("subject", SUBJECTS)
@pytest.mark.parametrize("card", SHAPES)
def test_every_candidate_meets_the_definition(card, subject):
    cell = Suite(EmulatedCard(*SHAPES[card]).plugins).cell("card", subject)
    assert cell.status == "emulated", cell.detail
