"""The matrix as pytest tests: `pytest -p infer.conformance.pytest_plugin`, and a test that takes `conformance_cell`.

    def test_conformance(conformance_cell):
        assert conformance_cell.status != "fail", conformance_cell.detail

A cell that is unsupported is a skip. `--infer-backend` and `--infer-subject` narrow the run.
"""

from __future__ import annotations

from fnmatch import fnmatchcase

import pytest

from infer.conformance.suite import Cell, Suite
from infer.plugins import Plugins


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("infer")
    group.addoption("--infer-backend", action="append", help="a backend to check; default: all that are installed")
    group.addoption("--infer-subject", action="append", help="a pattern of subjects to check, such as 'matmul/*'")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "conformance_cell" in metafunc.fixturenames:
        plugins, option = Plugins(), metafunc.config.getoption
        patterns = option("--infer-subject") or ["*"]
        subjects = [each for each in Suite(plugins).subjects if any(fnmatchcase(each, p) for p in patterns)]
        metafunc.parametrize("conformance_subject", subjects)
        metafunc.parametrize("conformance_backend", option("--infer-backend") or plugins.backends.names)


@pytest.fixture
def conformance_suite(conformance_backend: str) -> Suite:
    """Override it to give other plugins or settings."""
    return Suite()


@pytest.fixture
def conformance_cell(conformance_suite: Suite, conformance_backend: str, conformance_subject: str) -> Cell:
    cell = conformance_suite.cell(conformance_backend, conformance_subject)
    if cell.status == "unsupported":
        pytest.skip(f"{cell.backend}: {cell.detail}")
    return cell
