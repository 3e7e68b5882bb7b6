"""The launch of `kernels/gelu.c`."""

from __future__ import annotations

import operator

from infer.kernels import Candidate, Launch, PerRows, Site
from infer.ops import Chain, Elementwise, exact_gelu
from infer.tensor import Rows, Vector
from infer_cpu.native import Native
from infer_cpu.structs import launch

_ALONE = Elementwise(exact_gelu)
_AFTER_BIAS = Elementwise(Chain(_ALONE, 0, Elementwise(operator.add), 2))


def gelu_candidate() -> Candidate:
    return Candidate("vector GELU", Elementwise, _gelu, rank=10, native=True, accepts=_is_gelu)


def _is_gelu(site: Site[Elementwise]) -> bool:
    width = site.outputs.out.spec.width
    specs = tuple(operand.spec for operand in site.inputs)
    return (site.op, specs) in ((_ALONE, (Rows(width),)), (_AFTER_BIAS, (Rows(width), Vector(width))))


def _gelu(site: Site[Elementwise]) -> list[Launch]:
    x = site.inputs[0]
    bias = site.inputs[1] if site.op == _AFTER_BIAS else None
    code = Native("gelu.c", "exact_gelu")
    return [launch(code, (1, PerRows()), x=x, bias=bias, out=site.outputs.out, width=x.spec.width)]
