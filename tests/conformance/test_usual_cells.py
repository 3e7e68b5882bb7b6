"""What `make test` leaves out of the matrix must leave no backend and no kernel untried."""

import pytest

from devices import GPU_BACKENDS
from infer.conformance import Suite
from usual_cells import ASSIGNED, is_usual_cell


@pytest.fixture(scope="module")
def subjects() -> list[str]:
    return [subject for subject in Suite().subjects if not subject.startswith(("arch/", "mtp/"))]  # Whole models.


@pytest.mark.parametrize("backend", GPU_BACKENDS)
@pytest.mark.parametrize("kind", ["attention", "matmul", "embed"])
def test_every_gpu_backend_runs_a_cell_of_each_slow_kind(subjects: list[str], backend: str, kind: str) -> None:
    assert any(is_usual_cell(backend, subject) for subject in subjects if subject.partition("/")[0] == kind)


def test_every_subject_runs_on_some_gpu_backend(subjects: list[str]) -> None:
    assert not [subject for subject in subjects if not any(is_usual_cell(each, subject) for each in GPU_BACKENDS)]


def test_only_subjects_that_exist_are_assigned(subjects: list[str]) -> None:
    assert ASSIGNED.keys() <= set(subjects)
