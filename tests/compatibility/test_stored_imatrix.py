"""An importance matrix that `infer imatrix` wrote. The sample is never changed."""

from pathlib import Path

import gguf
import numpy as np

from infer.checkpoints.imatrix import read_imatrix
from infer.cli import main
from oracle_cases import MODELS
from random_models import FORMATS

SAMPLE = Path(__file__).with_name("samples") / "imatrix.gguf"
"""Of the oracle's `mixtral`, on the text and the chunks from which llama-imatrix made the other file."""
FROM_LLAMA_CPP = Path(__file__).parents[1] / "quantize" / "data" / "mixtral.imatrix.gguf"


def test_it_holds_what_llama_cpps_does():
    ours, theirs = (read_imatrix(path, FORMATS["F32"]) for path in (SAMPLE, FROM_LLAMA_CPP))
    for name, entry in theirs.entries.items():
        np.testing.assert_allclose(ours.entries[name].squares, entry.squares, rtol=2e-3)
        assert np.array_equal(ours.entries[name].counts, entry.counts)


def test_it_quantises_its_model(tmp_path):
    source = MODELS / "mixtral" / "model.gguf"
    out = tmp_path / "m.gguf"
    assert main(["quantize", str(source), str(out), "--format", "Q4_0", "--imatrix", str(SAMPLE), "--no-kl"]) == 0
    assert gguf.GGUFReader(out).fields["quantize.imatrix.chunks_count"].contents() == 2
