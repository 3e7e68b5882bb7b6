"""What the tutorials say of ops and kernels from a plugin, with no more than the public names."""

from dataclasses import dataclass
from types import SimpleNamespace

import infer
from infer.conformance import Case, Suite, Weights
from infer.kernels import Candidate
from infer.lang import Schedule
from infer.ops import Op, RowKernel
from infer.plugins import Plugins
from infer.tensor import Rows


@dataclass(frozen=True)
class TimesFirstRow(Op):
    def widths(self, *inputs):
        return inputs[:1]

    def compute(self, step, x, matrix):
        return [x * matrix[0]]

    def launches(self, site, schedule):
        k = RowKernel("times_first_row", schedule)
        x, weight, out = k.floats(site.inputs[0]), k.matrix(site.inputs[1]), k.floats(site.outputs[0], writable=True)
        with k.row() as row:
            for i in k.spread(site.inputs[0].spec.width):
                out[row, i] = x[row, i] * weight(0, i)
        return [k.launch()]


def test_a_new_op_gets_a_cell_and_the_cpu_takes_a_kernel_for_it():
    @infer.hookimpl
    def infer_ops(formats):
        q8 = next(format for format in formats if format.name == "Q8_0")
        return [Case("first_row", TimesFirstRow(), (Rows(64), Weights(3, 64, q8)))]

    @infer.hookimpl
    def infer_kernels(device):
        return [Candidate("mine", TimesFirstRow, lambda site: site.op.launches(site, Schedule()), rank=1)]

    plugin = SimpleNamespace(infer_ops=infer_ops, infer_kernels=infer_kernels)
    cell = Suite(Plugins({"mine": plugin})).cell("cpu", "first_row")
    assert (cell.status, cell.detail) == ("pass", "mine")
