"""The matrix as pytest tests: `pytest -p infer.conformance.pytest_plugin`, and a test that takes `conformance_cell`.

    @pytest.mark.conformance(subjects=["arch/mine"])
    def test_conformance(conformance_cell):
        assert conformance_cell.status != "fail", conformance_cell.detail

A test that takes only `conformance_backend` runs once for each backend. `--infer-backend` and `--infer-subject` narrow
the run further. What the device cannot run is a skip, but a name that no plugin has is an error.
"""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

import pytest

from infer.backend import Unavailable
from infer.conformance.suite import Cell, Suite
from infer.errors import unknown
from infer.placement.devices import choose_device
from infer.plugins import Plugins


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("infer")
    group.addoption("--infer-backend", action="append", help="a backend to check; default: all that are installed")
    group.addoption("--infer-subject", action="append", help="a pattern of subjects to check, such as 'matmul/*'")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "conformance(backends, subjects): the cells that a test is for, as lists of names or patterns"
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    takes_cell = "conformance_cell" in metafunc.fixturenames
    if not takes_cell and "conformance_backend" not in metafunc.fixturenames:
        return
    plugins = Plugins()
    marker = metafunc.definition.get_closest_marker("conformance")
    wanted = marker.kwargs if marker else {}
    if marker and (marker.args or wanted.keys() - {"backends", "subjects"}):
        pytest.fail("the marker `conformance` takes only the keywords `backends` and `subjects`", pytrace=False)

    def chosen(kind: str, names: Sequence[str]) -> Sequence[str]:
        marked = _matching(kind, names, wanted.get(f"{kind}s"), plugins)
        given = _matching(kind, names, metafunc.config.getoption(f"--infer-{kind}"), plugins)
        return [name for name in marked if name in given]

    if takes_cell:
        metafunc.parametrize("conformance_subject", chosen("subject", Suite(plugins).subjects))
    metafunc.parametrize("conformance_backend", chosen("backend", plugins.backends.names), indirect=not takes_cell)


@pytest.fixture
def conformance_backend(request: pytest.FixtureRequest) -> str:
    """The name of a backend that has a device."""
    try:
        return choose_device(Plugins(), request.param, None).backend
    except Unavailable as error:
        pytest.skip(f"{request.param}: {error}")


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


def _matching(kind: str, names: Sequence[str], patterns: Sequence[str] | str | None, plugins: Plugins) -> list[str]:
    """A pattern that matches nothing is an error. Otherwise a plugin that is broken would pass, with no cell run."""
    patterns = [patterns] if isinstance(patterns, str) else patterns or ["*"]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            broken = "".join(f"The plugin {name!r} failed: {why}.\n" for name, why in plugins.failures.items())
            advice = broken or "If it comes from a plugin, install that: pip install --editable ."
            pytest.fail(f"{unknown(kind, pattern, names)}\n{advice}", pytrace=False)
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]
