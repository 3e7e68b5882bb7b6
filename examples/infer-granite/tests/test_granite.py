from pathlib import Path

import infer
import numpy as np
import pytest

FIXTURE = Path(__file__).parent / "fixture"


@pytest.mark.conformance(subjects=["arch/granite"])
def test_conformance(conformance_cell):
    assert conformance_cell.status != "fail", conformance_cell.detail


@pytest.mark.parametrize("source", ["hf", "model.gguf"])
def test_the_logits_are_those_of_transformers(conformance_backend, source):
    expected = np.load(FIXTURE / "expected.npz")
    with infer.load(FIXTURE / source, conformance_backend, preset="exact") as model:
        logits = model.logits(expected["ids"].tolist())
    assert np.abs(logits - expected["logits"]).max() < 1e-4 * expected["logits"].std()
