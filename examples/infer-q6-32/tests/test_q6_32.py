import numpy as np
import pytest

from infer_q6_32.format import Q6_32


@pytest.mark.conformance(subjects=["matmul/Q6_32", "embed/Q6_32"])
def test_conformance(conformance_cell):
    assert conformance_cell.status != "fail", conformance_cell.detail


def test_each_weight_comes_back_within_half_a_step():
    weights = np.random.default_rng(0).standard_normal((500, 32), np.float32)
    weights[0] = 0
    decoded = Q6_32().decode(Q6_32().encode(weights)).reshape(weights.shape)
    steps = np.abs(weights).max(axis=1, keepdims=True) / 31
    assert (np.abs(decoded - weights) <= 0.501 * steps).all()
