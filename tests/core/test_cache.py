import errno
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import infer
from infer.cache import cached_file, fingerprint
from random_models import write_model


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INFER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def entry(cache):
    """Asks for one entry, and counts how often it is built."""

    def entry():
        def build(path):
            entry.builds += 1
            path.write_text("content")

        path = cached_file("things", "name.txt", build)
        assert path.read_text() == "content"
        return path

    entry.builds = 0
    return entry


def test_an_entry_is_built_once(entry, cache):
    assert entry() == entry()
    assert entry.builds == 1
    assert entry().is_relative_to(cache)


def test_a_fingerprint_knows_where_its_parts_end():
    assert fingerprint("ab", "c") != fingerprint("a", "bc")


@pytest.mark.parametrize("damage", ["emptied", "changed", "removed"])
def test_a_damaged_entry_is_built_again_once(entry, damage):
    path = entry()
    path.unlink()
    if damage != "removed":
        path.write_text("" if damage == "emptied" else "CONTENT")
    assert entry() == entry()
    assert entry.builds == 2


def test_a_failed_build_leaves_nothing(cache):
    def build(path):
        path.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached_file("things", "name", build)
    assert not list((cache / "things").iterdir())


def test_builders_may_race(cache):
    together = threading.Barrier(4, timeout=60)

    def build(path):
        path.write_text("content")
        together.wait()

    with ThreadPoolExecutor(4) as workers:
        assert set(workers.map(lambda _: cached_file("things", "name", build).read_text(), range(4))) == {"content"}


def test_a_cache_that_cannot_be_made_gives_one_warning(entry, cache, caplog):
    cache.touch()
    assert entry() == entry()
    assert entry.builds == 1
    assert caplog.text.count("INFER_CACHE_DIR") == 1


def test_a_read_only_cache_is_read_and_left_alone(entry, cache, monkeypatch, caplog):
    def mkdir(path, *arguments, real=os.mkdir):  # Permissions would not stop root.
        if Path(path).is_relative_to(cache):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        real(path, *arguments)

    stored = entry()
    monkeypatch.setattr(os, "mkdir", mkdir)
    assert entry() == stored
    assert not caplog.text
    assert not cached_file("things", "new", Path.touch).is_relative_to(cache)


def test_a_model_loads_over_a_cache_of_truncated_files(tmp_path, monkeypatch):
    def reply(cache):
        monkeypatch.setenv("INFER_CACHE_DIR", str(cache))
        with infer.load(path, "cpu") as model:
            return model.generate("Hi", max_tokens=4)

    path = write_model(tmp_path / "m.gguf")
    shared = Path(os.environ["INFER_CACHE_DIR"])
    wanted = reply(shared)
    # A copy, since the originals are mapped into this process.
    for file in shutil.copytree(shared, tmp_path / "cache", ignore=shutil.ignore_patterns("zig", ".*")).rglob("*.*"):
        if file.is_file():
            os.truncate(file, file.stat().st_size // 2)
    assert reply(tmp_path / "cache") == wanted


@pytest.fixture
def full(cache, monkeypatch):
    """Folders can be made in the cache, and no byte written."""

    def open_unless_there(path, mode="r", *arguments, real=Path.open, **keywords):
        if "w" in mode and path.is_relative_to(cache):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(path, mode, *arguments, **keywords)

    monkeypatch.setattr(Path, "open", open_unless_there)


def test_a_full_cache_gives_one_warning_and_keeps_no_draft(entry, cache, full, caplog):
    assert entry() == entry() and not entry().is_relative_to(cache)
    assert caplog.text.count("No space left") == 1
    assert not list((cache / "things").iterdir())


def test_with_no_room_anywhere_the_error_says_so(entry, cache, full, monkeypatch):
    cache.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(cache))
    with pytest.raises(infer.InferError, match=r"nor to a temporary folder \(No space"):
        entry()


def test_a_build_that_is_itself_at_fault_runs_once(cache, caplog):
    with pytest.raises(FileNotFoundError):
        cached_file("things", "name", Path.read_bytes)
    assert not caplog.text
