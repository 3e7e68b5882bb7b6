import json

import pytest

import infer

REQUESTS = [
    {"id": "a", "prompt": "Café\u2028?"},
    {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
    {"prompt": [1, 2, 3], "temperature": 1, "seed": 5, "max_tokens": None},
    "Just text",
    "Just text",
]
TEXT = "".join(json.dumps(request, ensure_ascii=False) + "\n" for request in REQUESTS)


@pytest.fixture
def batch(run, gguf):
    return lambda *arguments, **keywords: run(
        "batch", "-m", gguf, "--backend", "cpu", "--max-tokens", 4, *arguments, **keywords
    )


def results(text):
    return [json.loads(line) for line in text.splitlines()]


def tokens(text):
    return [result.get("token_ids") for result in results(text)]


def test_each_line_gets_the_answer_of_the_python_call(batch, gguf):
    result = batch(stdin=TEXT.encode())
    with infer.load(gguf, "cpu") as model:
        wanted = [
            model.generate(REQUESTS[0]["prompt"], max_tokens=4),
            model.chat(REQUESTS[1]["messages"], max_tokens=2),
            model.generate([1, 2, 3], max_tokens=4, temperature=1, seed=5),
            *[model.generate("Just text", max_tokens=4)] * 2,
        ]
    assert (result.status, tokens(result.out)) == (0, [each.token_ids for each in wanted])
    assert results(result.out)[0]["id"] == "a" and "5 of 5 requests" in result.err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_gives_the_same_however_it_was_saved(batch, tmp_path, encoding):
    (tmp_path / "é in").write_bytes(TEXT.replace("\n", "\r\n \r\n").encode(encoding))
    assert tokens(batch(tmp_path / "é in").out) == tokens(batch(stdin=TEXT.encode()).out)


def test_a_bad_line_is_reported_by_number_and_loses_no_other(batch):
    bad = ["{oops", "[1]", "{}", '{"prompt": "a", "max_token": 3}', '{"prompt": 7}', '{"prompt": "a", "self": 1}']
    result = batch(stdin="\n".join(['"first"', *bad, '"last"']).encode())
    assert [ids is not None for ids in tokens(result.out)] == [True, *[False] * 6, True]
    assert result.status == 1 and "6 of 8 requests failed" in result.err
    assert all(f"line {number}: " in result.err for number in range(2, 8))


@pytest.mark.parametrize(
    ("bad", "phrase"),
    [
        ('"café"'.encode("cp1252"), "Save the file as UTF-8"),
        (b'"a\0"', "Save the file as UTF-8"),
        (rb'{"prompt": "C:\Users"}', r"Invalid \escape"),
        (b'{"prompt": "a", "prompt": "b"}', "prompt is set twice"),
        (rb'"\ud800"', "not valid Unicode"),
        (b'{"prompt": ' + b"[" * 100_000, "not valid JSON"),
    ],
    ids=range(6),
)
def test_a_line_that_cannot_be_read_says_why(batch, bad, phrase):
    result = batch(stdin=b'"first"\n\n' + bad + b'\n"last"')
    first, failed, last = results(result.out)
    assert (result.status, failed["line"]) == (1, 3) and phrase in failed["error"]
    assert [first["token_ids"], last["token_ids"]] == tokens(batch(stdin=b'"first"\n"last"').out)


def test_an_unforeseen_failure_costs_only_its_line(batch, monkeypatch):
    monkeypatch.setattr(infer.Model, "chat", lambda *_, **__: 1 / 0)
    result = batch(stdin=TEXT.encode())
    assert [ids is None for ids in tokens(result.out)] == [False, True, False, False, False]
    assert "line 2: unexpected ZeroDivisionError" in result.err


def test_one_json_value_over_many_lines_is_not_taken_for_its_strings(batch, no_loading):
    assert batch(stdin=json.dumps(["a", "b"], indent=1).encode()).failed(2, "stdin is one JSON value over many lines")


def test_replies_that_are_cut_short_of_their_schema_are_named(batch):
    schemas = [{"const": 1}, {"type": "string", "minLength": 50}, None]
    result = batch(stdin="\n".join(json.dumps({"prompt": "a", "json_schema": each}) for each in schemas).encode())
    assert result.status == 0 and "short of its schema or regex at line 2." in result.err
