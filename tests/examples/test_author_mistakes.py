"""What conformance tells the author of a plugin that is wrong."""

from types import SimpleNamespace

import numpy as np
import pytest

import infer
from infer.conformance import Suite
from infer.formats import KnownAnswer
from infer.plugins import Plugins
from infer_quants.simple import Q4_0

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
