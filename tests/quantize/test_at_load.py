import numpy as np
import pytest

import infer
from infer.checkpoints import StoredTensor
from infer.graph.ir import Weight, inputs_of
from infer.model.quantize import encoding
from infer.model.quantize.at_load import converted
from infer.tracing import trace
from oracle_cases import MODELS, assert_close, edited_folder, expected, images_of
from random_models import FORMATS, float_tensor


def logits_of(source, case, backend="reference", **settings):
    with infer.load(source, backend, preset="exact", **settings) as model:
        return model.logits(expected(case)["input_ids"].tolist(), images_of(case))


def weights_of(traced):
    return [weight.stored for weight in inputs_of(traced.graph.nodes, Weight)]


@pytest.mark.parametrize(
    ("case", "source", "format"),
    [
        ("llama", "hf", "Q4_0"),
        ("qwen35moe", "hf", "IQ4_NL"),
        ("qwen35", "model.gguf", "Q5_0"),
        ("qwen3vlmoe", "hf", "Q4_1"),
        ("llama-kquants", "model.gguf", "Q2_0"),
        ("bonsai2-tied", "model.gguf", "Q1_0"),
    ],
)
def test_the_model_is_that_of_the_written_file(quantize, out, case, source, format):
    assert quantize(MODELS / case / source, format).status == 0
    at_load = logits_of(MODELS / case / source, case, quantize=format)
    assert_close(at_load, logits_of(out, case))
    assert np.abs(at_load - expected(case)["logits"]).max() > 0.05


@pytest.mark.parametrize("case", ["llama-kquants", "bonsai2-untied"])
def test_a_quantised_file_becomes_floats(plugins, case):
    source = MODELS / case / "model.gguf"
    assert {stored.format.name for stored in weights_of(converted(plugins, trace(plugins, source, None), "F32"))} == {
        "F32"
    }
    assert_close(logits_of(source, case, quantize="F32"), expected(case)["logits"])


def test_a_converted_model_converts_again(plugins):
    once = converted(plugins, trace(plugins, MODELS / "qwen35moe" / "hf", None), "Q4_0")
    twice = converted(plugins, once, "F32")
    for narrow, wide in zip(weights_of(once), weights_of(twice), strict=True):
        assert wide.format.name == "F32" and np.array_equal(wide.decode(), narrow.decode())


def test_a_model_that_gguf_cannot_describe_still_converts(tmp_path):
    scaling = {"rope_type": "llama3", "factor": 4.0, "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    folder = edited_folder("qwen35moe", tmp_path, rope_scaling=scaling)
    assert_close(logits_of(folder, "qwen35moe", quantize="F32"), logits_of(folder, "qwen35moe"))


def test_no_weight_is_read_until_it_is_stored(plugins, monkeypatch):
    traced = trace(plugins, MODELS / "qwen35moe" / "hf", None)
    monkeypatch.setattr(StoredTensor, "data", property(lambda tensor: pytest.fail(f"{tensor.name} was read")))
    assert {stored.format.name for stored in weights_of(converted(plugins, traced, "Q4_0"))} == {"Q4_0", "Q8_0", "F32"}


def test_inspect_shows_the_formats_that_will_be_used(run):
    flags = "inspect", MODELS / "qwen3moe" / "hf", "--backend", "reference", "--json"
    plain, narrow = run(*flags).json, run(*flags, "--quantize", "Q4_0").json
    assert next(iter(narrow["formats"])) == "Q4_0"
    assert narrow["parameters"] == plain["parameters"]
    assert narrow["memory"][0]["total_bytes"] < plain["memory"][0]["total_bytes"]


@pytest.mark.parametrize("threads", [1, 3])
def test_a_matrix_of_many_pieces_is_encoded_as_a_whole(monkeypatch, threads):
    monkeypatch.setattr(encoding, "_IN_CACHE", 3 * 64)
    monkeypatch.setattr(encoding, "_IN_MEMORY", 10 * 64)
    weights, format = np.random.default_rng(0).standard_normal((47, 64), np.float32), FORMATS["Q4_0"]
    matrix, whole = (
        encoding.encoded(float_tensor("w", weights), format, threads),
        format.encode(weights.reshape(-1, 32)),
    )
    assert matrix.data.tobytes() == whole.tobytes()
    assert matrix.rows(5, 29).data.tobytes() == whole[10:58].tobytes()


@pytest.mark.thorough
def test_the_cpu_repacks_what_is_encoded():
    source = MODELS / "qwen35moe" / "hf"
    assert_close(*(logits_of(source, "qwen35moe", backend, quantize="Q4_0") for backend in ("cpu", "reference")))
