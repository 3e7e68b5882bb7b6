"""What the author of a plugin that is wrong is told."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import infer
from infer import layers as nn
from infer.conformance import Suite
from infer.formats import KnownAnswer
from infer.model.loading import load_with
from infer.plugins import Plugins
from infer_quants.simple import Q4_0
from oracle_cases import MODELS

pytest_plugins = ["pytester"]


def cell_with(**changes):
    format = type("Mine", (Q4_0,), changes)()
    plugin = SimpleNamespace(infer_formats=infer.hookimpl(lambda: [format]))
    return Suite(Plugins({"mine": plugin})).cell("reference", "embed/Mine")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"zero": 7}, "has the total"),
        ({"code": lambda self, block, i: Q4_0.code(self, block, 31 - i)}, "has the moment"),
        ({"code": lambda self, block, i: block.u9(i)}, "test_author_mistakes, line"),
        ({"known": None}, "needs a `known` answer"),
        ({"known": KnownAnswer(b"short", 0, 0)}, "whose block has 18 bytes"),
        ({"encode": lambda self, weights: Q4_0.encode(self, weights[:, ::-1])}, "comes back with an error"),
        ({"encode": lambda self, weights: np.zeros((len(weights), 17), np.uint8)}, "not uint8 [64, 18]"),
    ],
)
def test_a_format_is_not_only_compared_with_itself(changes, words):
    assert cell_with().status == "pass"
    cell = cell_with(**changes)
    assert cell.status == "fail"
    assert words in cell.detail


def logits_with(change):
    """Of the tiny Llama, whose width is 64, with the head taking `change(embedding, first layer, config)`."""
    llama = Plugins().architectures["llama"]

    def forward(w, config, step):
        llama.forward(w, config, step)
        return change(nn.embed(step, w.embed), w.at(0), config) @ w.head

    mine = replace(llama, name="mine", forward=forward)
    plugin = SimpleNamespace(infer_architectures=infer.hookimpl(lambda: [mine]))
    source = MODELS / "llama" / "hf"
    with load_with(Plugins({"mine": plugin}), source, "reference", "mine", "exact", {}) as model:
        return model.logits([5, 6])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x, w, config: nn.columns(x, 32, 64), "no columns 32 to 95"),
        (lambda x, w, config: nn.split(w.q, 3), "not 3 equal parts"),
        (lambda x, w, config: nn.rope(x, config.rope), "Use `heads` first"),
        (lambda x, w, config: nn.attend(x, x, x), "Use `heads` first"),
        (lambda x, w, config: nn.layer_norm(nn.heads(x, 16), None, None, 0.1), "not heads"),
        (lambda x, w, config: nn.layer_norm(x @ w.up, None, w.mlp_norm, 0.1), "has 64 values"),
        (lambda x, w, config: nn.convolve(x @ w.up, w.mlp_norm), "no whole taps"),
    ],
)
def test_a_shape_that_a_kernel_would_misread_is_refused(change, words):
    with pytest.raises(ValueError, match=words):
        logits_with(change)


def test_a_layer_norm_needs_no_weight_or_bias():
    seen = {}

    def normed(x, w, config):
        seen.update(embed=w.embed.stored.decode().reshape(-1, 64), head=w.head.stored.decode().reshape(-1, 64))
        return nn.layer_norm(x, None, None, 0.1)

    logits, x = logits_with(normed), seen["embed"][5:7]
    expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.1) @ seen["head"].T
    np.testing.assert_allclose(logits, expected, atol=1e-4)


@pytest.fixture
def run(pytester):
    def run(marker, *flags, fixture="conformance_cell"):
        pytester.makepyfile(f"import pytest\n@pytest.mark.conformance({marker})\ndef test({fixture}): assert {fixture}")
        return pytester.runpytest("-p", "infer.conformance.pytest_plugin", "--strict-markers", *flags)

    return run


def test_the_marker_and_the_flags_both_narrow_the_run(run):
    marker = "backends=['reference'], subjects=['*_norm']"
    run(marker).assert_outcomes(passed=3)
    run(marker, "--infer-subject=r*").assert_outcomes(passed=1)
    run("backends=['reference', 'cpu']", fixture="conformance_backend").assert_outcomes(passed=2)


@pytest.mark.parametrize(
    ("marker", "words"),
    [("subjects=['arch/mine']", "pip install"), ("backends=['cpv']", "Did you mean 'cpu'"), ("arch=1", "takes only")],
)
def test_a_plugin_that_is_not_there_does_not_pass(run, marker, words):
    result = run(marker)
    result.assert_outcomes(errors=1)
    assert words in result.stdout.str()
