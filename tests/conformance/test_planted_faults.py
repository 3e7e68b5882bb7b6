"""Conformance can fail, and a native kernel that is wrong is never used."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

import infer
from devices import GPU_BACKENDS, usable
from infer.cli.matrix import matrix
from infer.conformance.suite import Suite
from infer.kernels import Candidate
from infer.lang import Schedule, sqrt
from infer.model.loading import load_with
from infer.ops import RmsNorm, RowKernel
from infer.plugins import Plugins
from oracle_cases import MODELS, assert_close, expected


def norm_kernel(site, schedule, fault):
    k = RowKernel("planted", schedule)
    (x, weight), out = map(k.floats, site.inputs), k.floats(site.outputs[0], writable=True)
    width, size = (operand.spec.width for operand in site.inputs)
    partial = k.shared(k.workgroup)
    with k.row() as row:
        start, squares = k.group_x * size, k.variable(0.0)
        for i in k.spread(size):
            squares.value += x[row, start + i] * x[row, start + i]
        partial[k.local] = squares.value
        if fault != "missing barrier":
            k.barrier()
        total = sum(partial[n] for n in range(k.workgroup))
        scale = 1.0 / sqrt(total / (size + int(fault == "wrong")) + site.op.eps)
        for i in k.spread(size - int(fault == "unwritten output")):
            out[row, start + i] = x[row, start + i] * scale * weight[i]
        with k.when((row == k.step.rows - 1) & (fault == "stray write")):
            out[row + 1, 0] = 0.0
    return [k.launch(width // size)]


class Planted:
    """Adds a norm kernel to every backend. At rank -1 it is never the chosen one."""

    def __init__(self, fault, **details):
        self.fault, self.details = fault, {"rank": -1} | details

    @infer.hookimpl
    def infer_kernels(self, device):
        def plan(site):
            return norm_kernel(site, Schedule(64, words_only=True) if device.is_remote else Schedule(), self.fault)

        return [Candidate("planted", RmsNorm, plan, **self.details)]


def norm_cell(backend, fault):
    with usable(backend):
        return Suite(Plugins({"planted": Planted(fault)})).cell(backend, "rms_norm")


@pytest.mark.parametrize("backend", ["cpu", "vulkan"])
@pytest.mark.parametrize(
    ("fault", "words"),
    [("wrong", "values are wrong"), ("unwritten output", "is not written"), ("stray write", "is written, in a step")],
)
def test_a_faulty_candidate_fails_its_cell_though_it_is_not_the_chosen_one(backend, fault, words):
    cell = norm_cell(backend, fault)
    assert cell.status == "fail"
    assert cell.detail.startswith("planted, up to 5 rows")
    assert words in cell.detail


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_a_missing_barrier_fails_its_cell(backend):
    with usable(backend) as device:
        if device.kind == "gpu":
            pytest.skip("on a real GPU a race may go either way")
    assert norm_cell(backend, None).status in ("pass", "emulated")
    assert norm_cell(backend, "missing barrier").status == "fail"


def test_the_command_reports_a_failed_cell_in_every_form():
    def run(fault, *flags):
        arguments = ["--backend", "cpu", "--subject", "[ar]*_norm", *flags]
        return CliRunner().invoke(matrix, arguments, obj=Plugins({"planted": Planted(fault)}))

    assert run(None).exit_code == 0
    table, markdown, as_json = run("wrong"), run("wrong", "--markdown"), run("wrong", "--json")
    assert {table.exit_code, markdown.exit_code, as_json.exit_code} == {1}
    assert [line.split() for line in table.stdout.splitlines()[:3]] == [
        ["subject", "cpu"],
        ["add_norm", "pass"],
        ["rms_norm", "fail"],
    ]
    assert "| rms_norm | fail |" in markdown.stdout
    cells = json.loads(as_json.stdout)
    assert [list(cell) for cell in cells] == [["backend", "subject", "status", "detail"]] * 2
    assert "planted" in cells[1]["detail"]


def test_a_backend_with_no_device_is_unsupported_with_its_reason():
    class Absent:
        name = "absent"

        def devices(self):
            raise infer.backend.Unavailable("plug one in")

        @infer.hookimpl
        def infer_backends(self):
            return [self]

    cell = Suite(Plugins({"absent": Absent()})).cell("absent", "rope")
    assert (cell.status, cell.detail) == ("unsupported", "plug one in")

    def run(*flags):
        return CliRunner().invoke(matrix, ["--subject", "rope", *flags], obj=Plugins({"absent": Absent()}))

    assert str(run("--backend", "absent").exception) == "plug one in"


def test_an_architecture_from_a_plugin_is_covered():
    class Twin:
        @infer.hookimpl
        def infer_architectures(self):
            llama = Plugins().architectures["llama"]
            return [replace(llama, name="twin"), replace(llama, name="shy", tiny={})]

    suite = Suite(Plugins({"twin": Twin()}))
    assert "arch/twin" in suite.subjects
    assert [suite.cell("cpu", f"arch/{name}").status for name in ("twin", "shy")] == ["pass", "unsupported"]


@pytest.mark.parametrize("backend", ["cpu", "vulkan"])
@pytest.mark.parametrize("fault", [None, "wrong"])
def test_a_native_kernel_is_checked_once_and_dropped_if_it_is_wrong(backend, fault, caplog, monkeypatch):
    def load():
        caplog.clear()
        plugins = Plugins({"planted": Planted(fault, rank=99, native=True)})
        with load_with(plugins, MODELS / "llama/model.gguf", backend, None, "exact", {}) as model:
            assert_close(model.logits(want["input_ids"]), want["logits"])
            used = {choice.candidate.name for choice in model._engine.program.lowered.choices.values()}
        assert ("planted" in used) == (fault is None)
        assert ("the kernel 'planted' is wrong" in caplog.text) == (fault is not None)

    want = expected("llama")
    with usable(backend):
        load()
        monkeypatch.setattr("infer.compiler.trial.Trial", None)  # The verdict must now come from the cache.
        load()
