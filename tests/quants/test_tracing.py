"""What becomes of a description in a GPU's kernel."""

import numpy as np
import pytest

from infer.formats import Block
from infer.gpu.layout import tuned_layout
from infer.lang import Element, Kernel, Schedule, lookup
from infer.lang.ir import Let, walk
from infer_quants.codebooks import IQ1_S, IQ2_S
from infer_quants.nonlinear import MXFP4


@pytest.mark.parametrize("fmt", [IQ1_S(), IQ2_S()], ids=str)
def test_eight_weights_share_one_read_of_a_codebook_that_lies_in_a_buffer(fmt):
    k = Kernel("test", Schedule(words_only=True))
    data = k.buffer("weights", Element.U8)
    fmt.run(Block(lambda at: data[at]), k.group_x, 8)
    assert [memory.space for memory in k.memories] == ["argument"] * 2
    assert sum(isinstance(each, Let) and each.memory is k.parameters[1] for each in walk(k.body)) == 1


def test_large_tables_share_one_binding():
    k, integers, floats = Kernel("test", Schedule(words_only=True)), range(-50, 50), [n / 4 for n in range(100)]
    for table in (integers, floats, integers):
        lookup(table, k.group_x)
    (tables,) = k.parameters
    assert tables.key.data == np.int32(integers).tobytes() + np.float32(floats).tobytes()


def test_a_byte_of_scale_that_is_repacked_as_a_float_takes_little_more_room():
    assert tuned_layout(MXFP4()).nbytes(1, 2880) <= 1.2 * MXFP4().size_of((2880,))
