import numpy as np
import pytest

from infer.synthetic import random_weights
from infer_quants import infer_formats


@pytest.mark.parametrize("fmt", infer_formats(), ids=str)
def test_random_weights_are_centred_and_of_the_wanted_size(fmt):
    weights = fmt.decode(random_weights(fmt, (64, 512), 0.02, np.random.default_rng(0)))
    assert abs(weights.mean()) < 0.002
    assert weights.std() == pytest.approx(0.02, rel=0.2)
