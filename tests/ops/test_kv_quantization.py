"""The quantised KV cache: its rounding, its kernels on awkward values, and whole models."""

from contextlib import closing

import numpy as np
import pytest

import infer
from backends import engine_of, logits_in_steps
from devices import usable
from infer.compiler.kernel_choice import choose
from infer.compiler.trial import FLOAT32, Trial
from infer.conformance.suite import Suite
from infer.engine.engine import BatchEntry
from infer.kernels import Operand, Site
from infer.lang import Value, round_to_int
from infer.ops import Attend
from infer.ops.kv_quantization import decode, encode, hadamard
from infer.plugins import Plugins
from infer.settings import Settings
from infer.tensor import KvQuantization, Pages, Rows
from random_models import Shape, random_ids, write_model

IDS = random_ids(100)


def rounded(bits, values):
    codes = KvQuantization(bits, len(values))
    return decode(codes, encode(codes, np.float32([values])))[0]


def test_the_largest_value_gets_the_lowest_code_and_the_others_the_nearest():
    assert rounded(4, [-16, 15.5, 2.9, 3.1, -0.9, 0]).tolist() == [-16, 14, 2, 4, 0, 0]
    assert rounded(8, [64, -63.9, 0.3, -0.2]).tolist() == [64, -63.5, 0.5, 0]


@pytest.mark.parametrize("bits", [8, 4])
def test_zeros_and_the_largest_floats_survive_and_a_nan_spoils_only_its_run(bits):
    assert not rounded(bits, [0] * 32).any()
    np.testing.assert_allclose(rounded(bits, [3.4e38, -1.7e38]), [3.4e38, -1.7e38], rtol=1e-6)
    assert np.isnan(rounded(bits, [1, np.nan, *[1] * 62])).tolist() == [True] * 32 + [False] * 32


def test_the_transform_is_sylvesters_matrix():
    two = [[1, 1], [1, -1]]
    assert np.array_equal(hadamard(np.eye(8), 4), np.kron(np.eye(2), np.kron(two, two)))


@pytest.mark.parametrize(("kv_dtype", "head_dim", "size"), [("q8", 64, 72), ("q4", 64, 40), ("q4", 80, 44)])
def test_a_head_takes_its_codes_and_a_word_for_each_run(kv_dtype, head_dim, size):
    assert Pages.of(kv_dtype, 3 * head_dim, head_dim).page_bytes == 64 * 3 * size


@pytest.mark.parametrize("backend", ["cpu", "vulkan"])
def test_kernels_keep_huge_values_zeros_and_nans(backend):
    rows, pages = Rows(4 * 64), Pages.of("q4", 4 * 64, 64)
    inputs = tuple(Operand(f"in{i}", spec) for i, spec in enumerate([rows, rows, rows, pages, pages]))
    site = Site(Attend(4, 4, 64, 0.1, None, 0), inputs, (Operand("out", rows),), 1, Settings())
    trial = Trial(site, pages=0)
    for step in trial._steps:
        q, k, v = (step.rows[operand].reshape(4, 64) for operand in inputs[:3])
        q[0], k[0], v[0] = q[0] * 2.0**-100, k[0] * 2.0**100, v[0] * 2.0**100
        k[1] = v[1] = 0
        k[2, 5] = v[3, 5] = v[3, 63] = np.nan
    with usable(backend) as info, closing(Plugins().backends[backend].open(info, site.settings)) as device:
        actual = np.reshape(trial.run(device, choose(site, Plugins().kernels(info), info).launches), (-1, 4, 64))
    expected = np.reshape(trial.definition, actual.shape)
    np.testing.assert_allclose(actual[:, 0] / 2.0**100, expected[:, 0] / 2.0**100, atol=FLOAT32, equal_nan=False)
    assert not actual[:, 1].any()
    assert np.isnan(actual[:, 2:]).all()


def test_a_cell_fails_if_kernels_round_a_hundredth_of_a_step_differently(monkeypatch):
    monkeypatch.setattr(
        "infer.ops.kv_quantization.round_to_int", lambda x: round_to_int(x + 0.01 if isinstance(x, Value) else x)
    )
    assert Suite().cell("cpu", "attention/q8").status == "fail"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "gemma3.gguf", "gemma3", Shape(head_dim=64))


@pytest.fixture(scope="module")
def exact(path):
    with infer.load(path, "reference", preset="exact") as model:
        return model.logits(IDS)


@pytest.mark.parametrize(
    ("backend", "kv_dtype"), [("reference", "q8"), ("reference", "q4"), ("cpu", "q8"), ("cpu", "q4"), ("vulkan", "q4")]
)
def test_logits_stray_as_far_as_the_bits_imply_and_not_with_the_batch(path, exact, backend, kv_dtype):
    settings = {"preset": "exact", "deterministic": True, "prefill_chunk": 128}
    with usable(backend), infer.load(path, backend, kv_dtype=kv_dtype, **settings) as model:
        whole = model.logits(IDS)
        step = 2.0 ** (1 - int(kv_dtype[1]))
        assert step / 2 < (whole - exact).std() / exact.std() < 2 * step
        if backend != "reference":
            assert np.array_equal(logits_in_steps(model, IDS, 61), whole)
            engine = engine_of(model)
            with engine.sequence() as ours, engine.sequence() as theirs:
                batch = [BatchEntry(theirs, IDS[:-8:-1], 0), BatchEntry(ours, IDS, len(IDS))]
                with engine.step(batch) as logits:
                    assert np.array_equal(logits, whole)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_prompt_goes_on_from_a_copy_of_a_quantised_page(path, backend):
    with infer.load(path, backend, preset="exact", kv_dtype="q4") as model:
        expected = model.logits(IDS)[-1].argmax()
        model.generate([*IDS[:90], 0], max_tokens=1)
        reply = model.generate(IDS, max_tokens=1, ignore_eos=True)
        assert (reply.usage.cached_tokens, list(reply.token_ids)) == (90, [expected])
