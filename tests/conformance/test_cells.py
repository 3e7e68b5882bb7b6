"""The capability matrix, cell by cell."""

import pytest

from devices import usable
from infer.conformance.suite import Suite


@pytest.fixture
def conformance_suite(conformance_backend):
    with usable(conformance_backend):
        suite = Suite()
        # Ours support everything, so `unsupported` must not pass as a skip.
        cell, suite.cell = suite.cell, lambda *place: supported(cell(*place))
        yield suite


def supported(cell):
    assert cell.status != "unsupported", cell.detail
    return cell


def test_cell(conformance_suite, conformance_cell):
    emulated = conformance_suite.device(conformance_cell.backend).kind == "emulated"
    assert conformance_cell.status == ("emulated" if emulated else "pass"), conformance_cell.detail
