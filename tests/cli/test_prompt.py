import io
import sys

import pytest

from infer.cli.prompt import read_prompt
from infer.errors import InferError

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
    assert read_prompt([], ["~/à lire (1).txt"]) == read_prompt([], []) == PROMPT


def test_a_byte_that_is_no_text_is_found_by_its_line(tmp_path):
    (tmp_path / "notes").write_bytes("one\r\ntwo\r\ncafé".encode("cp1252"))
    with pytest.raises(InferError, match="see line 3"):
        read_prompt([], [str(tmp_path / "notes")])
