import json
import shutil
from pathlib import Path

import infer
import numpy as np
import pytest

FIXTURE = Path(__file__).parent / "fixture"


@pytest.mark.conformance(subjects=["arch/example-bert"])
def test_conformance(conformance_cell):
    assert conformance_cell.status != "fail", conformance_cell.detail


@pytest.mark.parametrize("mode", ["mean_tokens", "cls_token"])
def test_the_embeddings_are_those_of_transformers(conformance_backend, tmp_path, mode):
    folder = shutil.copytree(FIXTURE / "hf", tmp_path / "model")
    (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))
    expected = np.load(FIXTURE / "expected.npz")
    texts = [ids.tolist() for ids in np.split(expected["ids"], expected["lengths"].cumsum()[:-1])]
    with infer.load(folder, conformance_backend, arch="example-bert", preset="exact") as model:
        assert np.abs(model.embed(texts) - expected[mode]).max() < 1e-5
