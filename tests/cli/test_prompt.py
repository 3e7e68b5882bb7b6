import io
import os
import sys

import pytest

import infer.cli.prompt
from infer.cli.prompt import read_prompt
from infer.errors import InferError
from infer.user_files import tracking_inputs

PROMPT = "  Résumé of C:\\new\\table.txt\n\n\\n stays, as does this space: "


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_prompt_is_the_same_however_it_was_saved(tmp_path, monkeypatch, encoding, newline):
    bom = "\ufeff" if "16" in encoding else ""
    data = f"{bom}\n \t\n{PROMPT}\n \n\n".replace("\n", newline).encode(encoding)
    (tmp_path / "à lire (1).txt").write_bytes(data)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    for home in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(home, str(tmp_path))
    assert read_prompt([], []) == PROMPT
    assert read_prompt([], ["~/à lire (1).txt"]) == PROMPT


@pytest.mark.parametrize("flags", [os.O_RDONLY, os.O_WRONLY], ids=["empty", "as nohup leaves it"])
def test_the_null_device_adds_nothing(monkeypatch, flags):
    with open(os.open(os.devnull, flags)) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert read_prompt(["one"], []) == "one"


def test_a_file_on_stdin_that_is_also_named_is_not_added_again(tmp_path, monkeypatch):
    path = tmp_path / "notes"
    path.write_text("two")
    with path.open() as stdin, tracking_inputs():
        monkeypatch.setattr(sys, "stdin", stdin)
        assert read_prompt(["one"], [], images=[str(path)]) == "one"
        assert read_prompt(["one"], [str(path)]) == "one\n\ntwo"


def test_a_pipe_that_stays_open_is_waited_for_with_a_reminder(monkeypatch):
    reading, writing = os.pipe()
    notes = []

    def end_the_pipe(text):
        notes.append(text)
        os.write(writing, b"late")
        os.close(writing)

    monkeypatch.setattr(infer.cli.prompt, "_PATIENCE_S", 0)
    monkeypatch.setattr(infer.cli.prompt, "note", end_the_pipe)
    with open(reading) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert read_prompt(["one"], []) == "one\n\nlate"
    assert "</dev/null" in notes[0]


def test_a_pipe_past_the_limit_is_not_read_to_its_end(monkeypatch):
    monkeypatch.setattr(infer.cli.prompt, "MAX_PROMPT_BYTES", 1024)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"y\n" * 10_000)))
    with pytest.raises(InferError, match=r"more than 1\.0 KiB"):
        read_prompt(["one"], [])
    assert sys.stdin.buffer.tell() < 2048


def test_a_byte_that_is_no_text_is_found_by_its_line(tmp_path):
    (tmp_path / "notes").write_bytes("one\r\ntwo\r\ncafé".encode("cp1252"))
    with pytest.raises(InferError, match="see line 3"):
        read_prompt([], [str(tmp_path / "notes")])
