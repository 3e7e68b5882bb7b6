import json

import pytest

import infer
from infer.cli.journal import Journal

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
        (rb'{"prompt": "C:\Users"}', "write each backslash twice"),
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


def test_results_that_an_editor_has_saved_again_are_kept(batch, tmp_path, request):
    output = tmp_path / "out.jsonl"
    batch("-o", output, stdin=TEXT.encode())
    before = output.read_text()
    output.write_text(before, "utf-16", newline="\r\n")
    request.getfixturevalue("no_loading")
    assert batch("-o", output, stdin=TEXT.encode()).status == 0 and output.read_text() == before


def test_a_batch_with_no_result_leaves_no_file(batch, tmp_path):
    assert batch("-o", tmp_path / "out.jsonl", "-m", "absent.gguf", stdin=b'"a"').failed(1, "absent.gguf")
    assert not list(tmp_path.iterdir())


def test_a_stopped_run_goes_on_where_it_was(batch, tmp_path, spy, monkeypatch):
    output, add = tmp_path / "out.jsonl", Journal.add

    def stop_after_two(journal, result):
        add(journal, result)
        if len(journal.results) == 2:
            with output.open("a") as file:
                file.write('{"line": 4, "text": "ha')
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "add", stop_after_two)
        assert batch("-o", output, stdin=TEXT.encode()).status == 130
    calls = spy(infer.Model, "generate"), spy(infer.Model, "chat")
    result = batch("-o", output, stdin=TEXT.encode())
    assert (result.status, result.out, sum(map(len, calls))) == (0, "", 3)
    assert tokens(output.read_text()) == tokens(batch(stdin=TEXT.encode()).out)


def test_a_mended_line_is_run_again_and_a_finished_batch_loads_nothing(batch, tmp_path, request):
    output = tmp_path / "out.jsonl"
    assert batch("-o", output, stdin=b'"a"\n{"b"\n"c"').status == 1
    assert "2 of 3 requests are answered" in batch("-o", output, stdin=b'"a"\n"b"\n"c"').err
    assert [(each["line"], "error" in each) for each in results(output.read_text())] == [
        (1, False),
        (2, False),
        (3, False),
    ]
    request.getfixturevalue("no_loading")
    assert batch("-o", output, stdin=b'"a"\n"b"\n"c"').status == 0


def test_a_file_with_anything_else_in_it_is_left_alone(batch, tmp_path):
    output, notes = tmp_path / "out.jsonl", tmp_path / "notes"
    batch("-o", output, stdin=b'"a"')
    notes.write_text('{"request": "GET /a", "error": "500"}\n')
    for file, flags, stdin in [(output, [], b'"b"'), (output, ["--preset", "exact"], b'"a"'), (notes, [notes], b"")]:
        before = file.read_bytes()
        assert batch("-o", file, *flags, stdin=stdin).failed(1, "another file")
        assert file.read_bytes() == before
