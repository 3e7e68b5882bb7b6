"""The cache's large entries: never used when damaged, private, and kept within a limit."""

import errno
import importlib
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from infer import cache_size, code_version
from infer.cache import cached_file, fingerprint
from infer.checkpoints import mapped_cache
from infer.checkpoints.mapped_cache import add_entry, has_entry, map_entry
from infer.errors import UsageError

DATA = np.random.default_rng(0).integers(1, 256, 100_003, np.uint8)
needs_permissions = pytest.mark.skipif(sys.platform == "win32", reason="has no modes, and keeps mapped files")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INFER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("INFER_CACHE_LIMIT", raising=False)
    monkeypatch.setattr(mapped_cache, "PIECE_BYTES", 32 << 10)
    return tmp_path / "cache"


def only_file(cache):
    (file,) = cache.glob("weights/*/*")
    return file


def with_free_disk(monkeypatch, nbytes):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=nbytes))


def test_an_entry_gives_back_its_bytes_under_its_own_key_alone():
    add_entry("weights", "a", DATA)
    assert map_entry("weights", "a")[:] == DATA.tobytes()
    assert map_entry("weights", "b") is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data + bytes(4096),
        lambda data: data[:50_000] + bytes([data[50_000] ^ 1]) + data[50_001:],
        lambda data: data[:-1] + bytes([data[-1] ^ 128]),
        lambda data: data[:8192] + bytes(4096) + data[12288:],
        lambda data: data[4096:8192] + data[:4096] + data[8192:],
    ],
    ids=["emptied", "cut", "longer", "one bit", "last bit", "lost page", "swapped pages"],
)
def test_a_damaged_entry_is_not_used_and_can_be_written_again(cache, damage):
    add_entry("weights", "a", DATA)
    only_file(cache).write_bytes(damage(DATA.tobytes()))
    assert map_entry("weights", "a") is None
    add_entry("weights", "a", DATA)
    assert map_entry("weights", "a")[:] == DATA.tobytes()


def test_the_file_of_another_entry_is_not_used(cache):
    add_entry("weights", "a", DATA)
    file = only_file(cache)
    add_entry("weights", "b", DATA[::-1].copy())
    (other,) = set(cache.glob("weights/*/*")) - {file}
    other.unlink()
    file.rename(other.with_name(file.name))
    assert map_entry("weights", "b") is None


@needs_permissions
def test_only_its_owner_can_read_an_entry_and_one_that_others_could_write_is_not_used(cache):
    previous = os.umask(0)
    try:
        add_entry("weights", "a", DATA)
    finally:
        os.umask(previous)
    file = only_file(cache)
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    file.chmod(0o666)
    assert map_entry("weights", "a") is None


@needs_permissions
def test_the_least_recently_used_is_evicted_and_whoever_has_mapped_it_reads_on(monkeypatch):
    monkeypatch.setenv("INFER_CACHE_LIMIT", "250KB")
    add_entry("weights", "a", DATA)
    add_entry("tokenizers", "b", DATA)
    mapped = map_entry("tokenizers", "b")
    time.sleep(0.02)  # A file's times are only so fine.
    map_entry("weights", "a")
    add_entry("weights", "c", DATA)
    assert has_entry("weights", "a") and has_entry("weights", "c") and not has_entry("tokenizers", "b")
    mapped.check()
    assert mapped[:] == DATA.tobytes()


def test_an_entry_that_could_never_fit_evicts_nothing(monkeypatch):
    monkeypatch.setenv("INFER_CACHE_LIMIT", "150KB")
    add_entry("weights", "small", DATA)
    add_entry("weights", "large", np.tile(DATA, 2))
    assert has_entry("weights", "small") and not has_entry("weights", "large")


def test_an_entry_that_is_not_used_for_a_month_goes(cache):
    add_entry("weights", "old", DATA)
    os.utime(only_file(cache).parent, (0, time.time() - 31 * 24 * 3600))
    add_entry("weights", "new", DATA)
    assert has_entry("weights", "new") and not has_entry("weights", "old")


@pytest.mark.parametrize(
    ("chosen", "free", "limit"),
    [("", 8 << 30, 2 << 30), ("", 1 << 40, 32 << 30), ("6GiB", 8 << 30, 6 << 30), ("1TiB", 8 << 30, 7 << 30)],
)
def test_the_limit_minds_the_free_disk(monkeypatch, chosen, free, limit):
    monkeypatch.setenv("INFER_CACHE_LIMIT", chosen)
    with_free_disk(monkeypatch, free)
    assert cache_size.size_limit() == limit


def test_a_limit_that_is_no_size_is_refused(monkeypatch):
    monkeypatch.setenv("INFER_CACHE_LIMIT", "plenty")
    with pytest.raises(UsageError, match="INFER_CACHE_LIMIT cannot be 'plenty'"):
        map_entry("weights", "a")


def test_a_write_that_fails_or_is_called_off_leaves_nothing(cache):
    def fill_the_disk():
        if list(cache.glob("weights/*/*")):
            raise OSError(errno.ENOSPC, "No space left on device")
        return True

    add_entry("weights", "a", DATA, fill_the_disk)
    add_entry("weights", "a", DATA, iter([True, True, False]).__next__)
    assert list((cache / "weights").iterdir()) == []


def test_a_cache_that_cannot_be_written_is_passed_over(cache):
    cache.write_text("not a folder")
    add_entry("weights", "a", DATA)
    assert map_entry("weights", "a") is None


def test_writers_may_race(cache):
    with ThreadPoolExecutor(4) as writers:
        list(writers.map(lambda _: add_entry("weights", "a", DATA), range(8)))
    assert only_file(cache).read_bytes() == map_entry("weights", "a")[:] == DATA.tobytes()


def test_clearing_leaves_tuning_results_and_files_that_are_not_the_caches(cache):
    add_entry("weights", "a", DATA)
    cached_file("cpu", fingerprint("kernel") + ".so", lambda path: path.write_bytes(bytes(7)))
    kept = {cache / "tuning" / f"{fingerprint('device')}.json", cache / "weights" / "mine" / "notes.txt"}
    kept |= {cache / section / fingerprint("another program's run") / "log.txt" for section in ("runs", "weights")}
    for file in kept:
        file.parent.mkdir(parents=True)
        file.write_text("{}")
    assert cache_size.clear() == DATA.nbytes + 7
    assert {path for path in cache.rglob("*") if path.is_file()} == kept


def test_the_version_of_code_changes_with_any_file_of_its_package(tmp_path, monkeypatch):
    package = tmp_path / "versioned"
    package.mkdir()
    (package / "__init__.py").write_text("class Thing: ...")
    monkeypatch.syspath_prepend(tmp_path)
    kind = importlib.import_module("versioned").Thing

    def in_a_process_that_started(when):
        monkeypatch.setattr(code_version, "_IMPORTED_NS", when)
        monkeypatch.setattr(code_version, "_package_version", inspect_package)
        return code_version.code_version.__wrapped__(kind)

    inspect_package = code_version._package_version.__wrapped__
    started = time.time_ns()
    first = in_a_process_that_started(started)
    assert first and first == in_a_process_that_started(time.time_ns())
    time.sleep(0.02)
    (package / "table.bin").write_bytes(b"new")
    assert in_a_process_that_started(started) is None  # Its code in memory may be the old.
    assert in_a_process_that_started(time.time_ns()) not in (None, first)


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid() != 0, reason="only root can give a file away")
def test_the_entries_of_another_user_are_not_used(cache):
    add_entry("weights", "a", DATA)
    kernel = cached_file("cpu", "kernel", lambda path: path.write_text("theirs"))
    for file in (only_file(cache), kernel):
        os.chown(file, 12345, 12345)
    assert map_entry("weights", "a") is None
    assert cached_file("cpu", "kernel", lambda path: path.write_text("ours")).read_text() == "ours"
