"""Without an importance matrix, a channel that the weights show to be an outlier must still be encoded with care."""

import gguf
import numpy as np
import pytest

from infer.graph.ir import Weight, inputs_of
from infer.model.quantize.at_load import converted
from infer.tracing import trace
from random_models import SMALL, float_tensor, model_tensors, write_model

CHANNEL = 5


def model_with(path, scaled):
    """A random model, in which the part `index` of each named tensor of the first layer is times `factor`."""
    tensors = model_tensors("llama", SMALL)
    for kind, (index, factor) in scaled.items():
        name = f"blk.0.{kind}.weight"
        values = tensors[name].decode().copy()
        values[index] *= factor
        tensors[name] = float_tensor(name, values)
    return write_model(path, tensors=tensors)


def matrix_in(path, kind):
    tensor = next(each for each in gguf.GGUFReader(path).tensors if each.name == f"blk.0.{kind}.weight")
    return gguf.dequantize(tensor.data, tensor.tensor_type)


@pytest.mark.parametrize(
    ("scaled", "reader"),
    [
        pytest.param({"attn_norm": (CHANNEL, 30)}, "attn_q", id="a large weight in the norm"),
        pytest.param({"ffn_gate": (CHANNEL, 6), "ffn_up": (CHANNEL, 6)}, "ffn_down", id="large rows of gate and up"),
        pytest.param({"ffn_up": (np.s_[:, CHANNEL], 0.2)}, "ffn_gate", id="a small column in another reader"),
        pytest.param({"ffn_up": (np.s_[:, CHANNEL], 5)}, "ffn_gate", id="a large column in another reader"),
    ],
)
def test_the_column_that_reads_an_outlier_loses_less_than_with_ggmls_rounding(quantize, out, tmp_path, scaled, reader):
    source = model_with(tmp_path / "source.gguf", scaled)
    assert quantize(source, "Q5_0", "--pure").status == 0
    exact = matrix_in(source, reader)
    kind = gguf.GGMLQuantizationType.Q5_0
    theirs = np.square(gguf.dequantize(gguf.quantize(exact, kind), kind) - exact)
    ours = np.square(matrix_in(out, reader) - exact)
    assert ours[:, CHANNEL].mean() < 0.25 * theirs[:, CHANNEL].mean()
    assert ours.mean() < 1.5 * theirs.mean()


@pytest.mark.filterwarnings("error")
def test_zeros_in_one_tensor_do_not_spoil_the_others(quantize, out, tmp_path):
    zeroed = {"ffn_norm": (np.s_[:], 0), "ffn_up": (np.s_[:], 0), "attn_q": (np.s_[:, CHANNEL], 0)}
    source = model_with(tmp_path / "source.gguf", zeroed)
    assert quantize(source, "Q5_0", "--pure").status == 0
    for kind in ("ffn_gate", "ffn_down", "attn_q", "attn_k"):
        exact = matrix_in(source, kind)
        assert np.linalg.norm(matrix_in(out, kind) - exact) < 0.06 * np.linalg.norm(exact)


def test_what_is_encoded_at_load_can_be_cached(plugins, tmp_path):
    def identities():
        model = converted(plugins, trace(plugins, source, None), "Q4_0")
        return [weight.stored.identity for weight in inputs_of(model.graph.nodes, Weight)]

    source = write_model(tmp_path / "source.gguf")
    assert all(identities())
    assert identities() == identities()
