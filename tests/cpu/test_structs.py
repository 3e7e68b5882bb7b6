"""Python reads the structures that it shares with C from the C files."""

import ctypes

import pytest

from infer_cpu.compiler import Toolchain
from infer_cpu.isa import PLAIN
from infer_cpu.native import Native
from infer_cpu.structs import c_struct, launch

ATTENTION = Native("attention.c", "", (("HEAD_DIM", 32), ("CACHE_BITS", 16), ("SPLITS", 16)))


@pytest.mark.parametrize(
    ("code", "names"),
    [
        (Native("threads.c", ""), ["Launch"]),
        (Native("experts.c", ""), ["Chunk", "Entry", "Sort", "Scatter", "Stack", "Stage"]),
        (ATTENTION, ["Cache", "Store", "Attend"]),
    ],
    ids=["threads", "experts", "attention"],
)
def test_sizes_and_offsets_are_the_compilers(code, names):
    claims = []
    for name in names:
        kind = c_struct(code.file, name)
        claims.append(f"sizeof({name}) == {ctypes.sizeof(kind)}")
        claims += [f"offsetof({name}, {field}) == {getattr(kind, field).offset}" for field, _ in kind._fields_]
    Toolchain().build(code.source + "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims), PLAIN)


def test_arguments_take_the_order_and_the_types_of_the_structure():
    code = Native("norm.c", "rms_norm")
    arguments = launch(code, (1, 1), eps=1, size=4, width=8, out="out", weight=None, x="x").arguments
    assert arguments == ("x", 0, "out", 8, 4, 1.0)
    assert isinstance(arguments[-1], float)


def test_a_missing_or_misspelt_argument_is_refused_by_name():
    with pytest.raises(TypeError, match="has the fields x, weight, out, width, size, eps, and was given x, wieght"):
        launch(Native("norm.c", "rms_norm"), (1, 1), x="x", wieght="weight")
