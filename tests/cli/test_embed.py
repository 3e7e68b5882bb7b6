import json

import numpy as np
import pytest

from oracle_cases import MODELS, description, expected

CASE = "embeddinggemma"
TEXTS = [description(CASE)[key] for key in ("prompt", "short_prompt")]
VECTORS = [expected(CASE)[key] for key in ("embedding", "short_embedding")]


@pytest.fixture
def embed(run):
    start = "embed", "-m", MODELS / CASE / "model.gguf", "--backend", "reference", "--preset", "exact"
    return lambda *arguments, **keywords: run(*start, *arguments, **keywords)


def lines_of(result):
    assert result.status == 0, result.err
    return [json.loads(line) for line in result.out.splitlines()]


def test_each_argument_gets_a_line(embed):
    np.testing.assert_allclose(lines_of(embed(*TEXTS)), VECTORS, atol=1e-4)
    assert embed(*TEXTS, "--json").json == lines_of(embed(*TEXTS))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_line_of_a_file_or_a_pipe_is_a_text(embed, tmp_path, encoding):
    data = f"{TEXTS[0]}\r\n \r\n{TEXTS[1]}\r\n".encode(encoding)
    (tmp_path / "é texts").write_bytes(data)
    for result in (embed(stdin=data), embed("--file", tmp_path / "é texts")):
        np.testing.assert_allclose(lines_of(result), VECTORS, atol=1e-4)


def test_a_text_that_is_too_long_is_named_before_any_is_printed(embed):
    result = embed("--context", 16, stdin=f"a\n\n{TEXTS[0]}".encode())
    assert result.ends_in_error(1, "line 3 of stdin", "16") and result.out == ""


def test_blank_lines_that_move_a_vector_to_another_row_are_named(embed):
    result = embed(stdin=b"\na\n \nb\n\n \n")
    assert "stdin is blank at lines 1, 3. " in result.err and len(lines_of(result)) == 2
    assert embed(stdin=b"a\nb\n\n \n").err == ""


def test_nothing_to_embed_is_wrong_usage(embed):
    assert embed(stdin=b"\n").failed(2, "nothing to embed")


def test_the_wrong_kind_of_model_is_told_apart(run, gguf):
    assert run("embed", "-m", gguf, "--backend", "reference", "Hi").failed(1, "embedding model")
    for command in (["Hi"], ["--raw", "Hi"], ["bench"]):
        assert run("-m", MODELS / CASE / "model.gguf", "--backend", "reference", *command).failed(1, "infer embed")
