"""Repacked weights come from the cache on a second load, and only while they are those of the file."""

import os
import sys
import time

import numpy as np
import pytest

import infer
from infer import code_version, host
from infer.checkpoints import StoredTensor, computed, open_checkpoint, weight_cache
from infer.checkpoints.views import reordered, stacked, transposed
from infer.plugins import Plugins
from infer_cpu.device import CpuDevice
from random_models import write_model

IDS = [1, 5, 9]
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="keeps files that are mapped")


@pytest.fixture
def entries(monkeypatch, tmp_path):
    """Lists the cached weights. They have a folder of their own, and the run's kernels are still shared."""
    monkeypatch.delenv("INFER_CACHE_LIMIT", raising=False)
    monkeypatch.setattr(weight_cache, "WORTH_CACHING", 0)
    monkeypatch.setattr(weight_cache, "lacks_huge_pages", lambda _: False)
    for module in ("infer.cache_size", "infer.checkpoints.mapped_cache"):
        monkeypatch.setattr(f"{module}.cache_dir", lambda: tmp_path / "cache")
    # Someone may be editing the checkout while the tests run.
    monkeypatch.setattr(code_version, "_package_version", lambda name: name)
    code_version.code_version.cache_clear()
    yield lambda: sorted(tmp_path.glob("cache/weights/[!.]*/*"))
    code_version.code_version.cache_clear()


@pytest.fixture
def repacked(monkeypatch):
    """The names of the file's tensors that have been repacked."""
    names = []
    repack = CpuDevice._repack

    def noting(self, stored, *rest):
        if stored.name != "weights":  # Those are a kernel check's.
            names.append(stored.name)
        repack(self, stored, *rest)

    monkeypatch.setattr(CpuDevice, "_repack", noting)
    return names


@pytest.fixture
def path(tmp_path):
    return write_model(tmp_path / "model.gguf")


def logits(path, backend="cpu", **settings):
    with infer.load(path, backend, **settings) as model:
        return model.logits(IDS)


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_second_load_repacks_nothing_and_gives_the_same_bits(path, entries, repacked, monkeypatch, is_copied):
    monkeypatch.setattr(weight_cache, "lacks_huge_pages", lambda _: is_copied and sys.platform == "linux")
    first = logits(path)
    assert repacked and len(entries()) == 1
    repacked.clear()
    assert np.array_equal(logits(path), first) and not repacked


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux places memory on nodes")
def test_memory_that_a_backend_has_placed_is_filled_from_the_cache_too(path, entries):
    plugins = Plugins()
    tensor = open_checkpoint(path, plugins.readers.all, plugins.formats.all).tensors["blk.0.attn_q.weight"]
    for repack in (lambda data: data.fill(7), lambda data: data.fill(0)):
        cache = weight_cache.WeightCache()
        placed = np.zeros(5000, np.uint8)
        assert cache.load([(tensor, tensor.format)], 5000, repack, into=placed) is placed
        cache.close()
        assert (placed == 7).all()


def test_a_file_that_is_rewritten_in_place_with_its_old_times_gets_its_new_weights(path, entries, tmp_path):
    logits(path)
    other = write_model(tmp_path / "other.gguf", seed=1)
    status = path.stat()
    with path.open("r+b") as file:
        file.write(other.read_bytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert np.allclose(logits(path), logits(other, "reference"), atol=0.02)


def test_other_code_does_not_get_these_weights(path, entries, monkeypatch):
    logits(path)
    monkeypatch.setattr(code_version, "_package_version", lambda name: name + "2" * (name == "infer_quants"))
    code_version.code_version.cache_clear()
    logits(path)
    assert len(entries()) == 2


def test_a_damaged_entry_is_replaced(path, entries):
    first = logits(path)
    (entry,) = entries()
    sound = entry.read_bytes()
    entry.write_bytes(sound[:5000] + bytes([sound[5000] ^ 64]) + sound[5001:])
    assert np.array_equal(logits(path), first)
    assert entry.read_bytes() == sound


def test_a_model_outlives_its_entrys_eviction_but_refuses_to_run_on_one_that_was_overwritten(path, entries):
    first = logits(path)
    with infer.load(path, "cpu") as model:
        entries()[0].unlink()
        assert np.array_equal(model.logits(IDS), first)
    logits(path)
    with infer.load(path, "cpu") as model:
        entries()[0].write_bytes(b"")
        with pytest.raises(infer.InferError, match="while it was in use"):
            model.logits(IDS)


def test_an_entry_is_written_only_once_the_process_is_idle(path, entries, monkeypatch):
    is_busy = True
    monkeypatch.setattr(weight_cache, "_IDLE_SECONDS", 0.01)
    monkeypatch.setattr(time, "process_time", lambda: time.monotonic() * is_busy)
    with infer.load(path, "cpu") as model:
        model.logits(IDS)
        time.sleep(0.05)
        assert not entries()
        is_busy = False
        deadline = time.monotonic() + 60
        while not entries() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert entries()


def test_nothing_is_written_after_an_interrupt_or_with_a_limit_of_zero(path, entries, monkeypatch):
    monkeypatch.setattr(weight_cache, "_IDLE_SECONDS", 600)
    with pytest.raises(KeyboardInterrupt), infer.load(path, "cpu"):
        raise KeyboardInterrupt
    monkeypatch.setenv("INFER_CACHE_LIMIT", "0")
    logits(path)
    assert not entries()


def test_a_tensor_has_an_identity_only_if_all_that_makes_its_bytes_is_known(path, entries):
    plugins = Plugins()
    tensors = open_checkpoint(path, plugins.readers.all, plugins.formats.all).tensors
    a = tensors["blk.0.attn_q.weight"]
    b = tensors["blk.1.attn_q.weight"]
    order = np.arange(a.shape[0])
    known = [a, b, a.rows(0, 8), a.rows(8, 16), stacked([a, b]), stacked([b, a]), stacked([a, b]).rows(8, 16)]
    known += [transposed(a), reordered(a, 0, order[::-1]), reordered(a, 0, np.roll(order, 1)), reordered(a, 1, order)]
    assert len({tensor.identity for tensor in known} - {None}) == len(known)

    made = computed(a, a.shape, lambda: a.data)
    subclass = type("Changed", (StoredTensor,), {})(a.name, a.shape, a.format, a.source, a.offset)
    in_memory = StoredTensor(a.name, a.shape, a.format, a.data.tobytes())
    assert [tensor.identity for tensor in (made, stacked([a, made]), subclass, in_memory)] == [None] * 4


@pytest.mark.parametrize(
    ("enabled", "kilobytes", "lacks"),
    [
        ("always [madvise] never", 0, True),
        ("[always] madvise never", 8192, False),
        ("always madvise [never]", 0, False),
    ],
)
def test_a_mapping_lacks_huge_pages_only_where_allocated_memory_has_them(tmp_path, enabled, kilobytes, lacks):
    files = {
        "sys/kernel/mm/transparent_hugepage/enabled": enabled,
        "proc/self/smaps_rollup": f"AnonHugePages: 99999 kB\nShmemPmdMapped: 0 kB\nFilePmdMapped:   {kilobytes} kB",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert host.lacks_huge_pages(bytes(9 << 20), tmp_path) == lacks
