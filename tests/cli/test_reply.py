import json
import sys

import pytest

SCHEMA = '{\r\n"const": "é"\r\n}\r\n'


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_is_text_or_a_file(ask, tmp_path, encoding):
    file = tmp_path / "schema.json"
    file.write_bytes(SCHEMA.encode(encoding or "utf-8"))
    assert json.loads(ask("Hi", "--json-schema", file if encoding else SCHEMA).out) == "é"


def test_a_wrong_schema_does_not_wait_for_the_model(ask, no_loading):
    assert ask("Hi", "--json-schema", "{oops").failed(2, "--json-schema", "not valid JSON")
    assert ask("Hi", "--json-schema", "missing.json").failed(1, "cannot read missing.json")


def test_regex(ask):
    assert ask("Hi", "--regex", "yes|no").out in ("yes\n", "no\n")
    assert ask("Hi", "--regex", "(").failed(2, "unclosed group")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_reasoning_goes_to_stderr(run, edited, monkeypatch, is_terminal):
    folder = edited(tokenizer_config={"chat_template": "{{ messages[0].content }}<think>"})
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    result = run("Hi", "-m", folder, "--backend", "reference", "--logit-bias", "87=1000", "--max-tokens", 2)
    assert result.out == "\n"
    assert result.err.startswith("\x1b[2mx\x1b[22m" * 2 + "\n" if is_terminal else "xx\n")


LONG_STRING = '{"type": "string", "minLength": 50}'


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        (["--json-schema", LONG_STRING, "--max-tokens", 3], ["its JSON", "--max-tokens"]),
        (["--json-schema", LONG_STRING, "--max-tokens", 3, "--json"], ["its JSON", "--max-tokens"]),
        (["--json-schema", LONG_STRING, "--context", 6], ["its JSON", "--context"]),
        (["--json-schema", '{"const": 123456789}', "--max-tokens", 2], ["its JSON"]),
        (["--regex", "a{50}", "--max-tokens", 3], ["the regex"]),
    ],
)
def test_a_reply_that_is_cut_short_of_its_constraint_is_shown_and_fails(ask, flags, phrases):
    result = ask("--raw", "Hi", *flags)
    assert result.ends_in_error(1, *phrases) and result.out.strip()


def test_json_that_ends_at_the_limit_is_whole(ask):
    flags = ["--raw", "Hi", "--json-schema", '{"const": "yes"}', "--json"]
    record = ask(*flags, "--max-tokens", len(ask(*flags).json["token_ids"])).json
    assert record["text"] == '"yes"'
