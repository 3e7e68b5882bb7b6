import weakref

import gguf
import numpy as np
import pytest

from gguf_files import write_gguf
from infer.checkpoints import StoredTensor, computed
from infer.errors import InferError
from infer_quants.floats import F32
from infer_quants.simple import Q8_0


def lazy(name, shape, format, produce):
    return computed(StoredTensor(name, shape, format, b""), shape, produce)


def contents(path):
    reader = gguf.GGUFReader(path)
    fields = {name: field.contents() for name, field in reader.fields.items()}
    return fields, [(t.name, t.shape.tolist(), t.tensor_type, t.data.tobytes()) for t in reader.tensors]


def test_a_model_that_was_read_passes_through(opened, oracle_models, tmp_path):
    source = oracle_models / "llama-kquants" / "model.gguf"
    checkpoint = opened(source)
    write_gguf(tmp_path / "copy.gguf", checkpoint.metadata, checkpoint.tensors.values())
    assert contents(tmp_path / "copy.gguf") == contents(source)


@pytest.mark.parametrize(
    ("value", "types"),
    [
        ("é", "STRING"),
        (True, "BOOL"),
        (7, "UINT32"),
        (-7, "INT32"),
        (2**40, "UINT64"),
        (-(2**40), "INT64"),
        (0.5, "FLOAT32"),
        (np.uint16(3), "UINT16"),
        (np.float64(0.1), "FLOAT64"),
        (["a", ""], "ARRAY STRING"),
        ([1, 3], "ARRAY INT32"),
        ([0.5, 1], "ARRAY FLOAT32"),
        ([True, False], "ARRAY BOOL"),
        (np.arange(6, dtype=np.uint8)[::2], "ARRAY UINT8"),
    ],
)
def test_a_value_gets_its_type(tmp_path, value, types):
    write_gguf(tmp_path / "out.gguf", {"key": value}, [])
    field = gguf.GGUFReader(tmp_path / "out.gguf").fields["key"]
    assert [kind.name for kind in field.types] == types.split()
    np.testing.assert_array_equal(field.contents(), value)


def test_tensors_are_aligned_and_held_one_at_a_time(tmp_path):
    produced = []

    def produce():
        assert all(reference() is None for reference in produced)
        array = np.full((3, 5), len(produced), np.float32)
        produced.append(weakref.ref(array))
        return array.reshape(-1).view(np.uint8)

    tensors = [lazy(name, (3, 5), F32(), produce) for name in "abc"]
    write_gguf(tmp_path / "out.gguf", {"general.alignment": 128}, tensors)
    for number, tensor in enumerate(gguf.GGUFReader(tmp_path / "out.gguf").tensors):
        assert tensor.data_offset % 32 == 0
        np.testing.assert_array_equal(tensor.data, np.full((3, 5), number, np.float32), strict=True)


def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "out.gguf").write_bytes(b"old")
    with pytest.raises(ValueError, match="3 bytes in place of 16"):
        write_gguf(path, {}, [lazy("w", (4,), F32(), lambda: np.zeros(3, np.uint8))])
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


def test_rows_must_be_whole_blocks(tmp_path):
    with pytest.raises(InferError, match=r"'w' \(2, 48\) as Q8_0"):
        write_gguf(tmp_path / "out.gguf", {}, [lazy("w", (2, 48), Q8_0(), bytes)])


def test_a_missing_folder_is_reported(tmp_path):
    with pytest.raises(InferError, match="cannot write"):
        write_gguf(tmp_path / "absent" / "out.gguf", {}, [])
