"""What the command line shows of the cache."""

import sys

import numpy as np
import pytest

from infer.cache import cached_file
from infer.checkpoints.mapped_cache import add_entry, has_entry
from infer.cli.doctor import _cache_usage
from infer.cli.status import status_line


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INFER_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("INFER_CACHE_LIMIT", "8MiB")


def screen(output):
    """The line that a terminal is left with, and its cursor's column."""
    line = [" "] * 80
    column = 0
    for character in output:
        if character != "\b":
            line[column] = character
        column += -1 if character == "\b" else 1
    return "".join(line).rstrip(), column


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_terminal_shows_builds_while_they_last(capsys, monkeypatch, is_terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    outputs = []

    def build(path):
        outputs.append(capsys.readouterr().err)
        path.touch()

    with status_line():
        for name in "aab":
            cached_file("things", name, build, "Compiling kernels")
    during = "".join(outputs)
    if is_terminal:
        assert screen(during) == ("Compiling kernels, only this once: 1 done", 0)
        assert screen(during + capsys.readouterr().err) == ("", 0)
    else:
        assert during + capsys.readouterr().err == ""


def test_doctor_gives_the_caches_size_and_clears_it(run):
    add_entry("weights", "a", np.ones(3 << 20, np.uint8))
    assert _cache_usage().startswith("3.0 MiB of weights, tokenizers and plans (at most 8.0 MiB)")
    result = run("doctor", "--clear-cache")
    assert result.status == 0 and result.out.startswith("Removed 3.0 MiB from ")
    assert not has_entry("weights", "a")
