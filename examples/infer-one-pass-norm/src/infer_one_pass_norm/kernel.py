"""The portable norm reads a run twice: to sum its squares, and to scale it. This one keeps it in registers."""

from infer.backend import DeviceInfo
from infer.kernels import Candidate, Launch, Site
from infer.lang import Float, Schedule, minimum, sqrt, where
from infer.ops import RmsNorm, RowKernel

WORKGROUP = 128
REGISTERS = 64


def one_pass_norm(site: Site[RmsNorm], schedule: Schedule) -> list[Launch]:
    k = RowKernel("one_pass_norm", schedule)
    x = k.floats(site.inputs.x)
    weight = k.floats(site.inputs.weight)
    out = k.floats(site.outputs.out, writable=True)
    width = site.inputs.x.spec.width
    size = site.inputs.weight.spec.width
    with k.row() as row:
        start = k.group_x * size
        mine = [k.local + first for first in range(0, size, k.workgroup)]  # A Python loop is unrolled.
        values = [where(i < size, x[row, start + minimum(i, size - 1)], 0.0) for i in mine]
        squares: Float = sum(value * value for value in values)
        scale = 1.0 / sqrt(k.reduce("add", squares) / size + site.op.eps)
        for i, value in zip(mine, values, strict=True):
            with k.when(i < size):
                out[row, start + i] = value * scale * weight[i]
    return [k.launch(width // size)]


def candidate(device: DeviceInfo) -> Candidate:
    schedule = Schedule(WORKGROUP, device.subgroup, words_only=True)
    return Candidate(
        "one-pass norm",
        RmsNorm,
        plan=lambda site: one_pass_norm(site, schedule),
        rank=10,
        accepts=lambda site: site.inputs.weight.spec.width <= WORKGROUP * REGISTERS,
    )
