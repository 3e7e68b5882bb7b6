import pytest

import infer.model.loading
from infer.cli import main


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["--temperature", "-1"], "--temperature cannot be '-1'"),
        (["--top-p", "nan"], "--top-p cannot be 'nan'"),
        (["--max-tokens", "many"], "--max-tokens cannot be 'many'"),
        (["--kv-dtype", "f8"], "'f32'"),
        (["--memory-limit", "lots"], "such as 6GiB"),
        (["--stop", ""], "--stop cannot be ''"),
        (["--logit-bias", "5"], "ID=BIAS"),
        (["--logit-bias", "a=1"], "--logit-bias cannot be 'a'"),
        (["--max-token", "5"], "--max-tokens"),
        (["--seed"], "requires an argument"),
        (["--raw", "--system", "Be brief."], "--raw"),
        (["--repack", "false"], "Give --repack or --no-repack"),
        (["- an item"], "no such option"),
        (["--json-schema", "{type: object}"], "double quotes: column 2"),
        (["--json-schema", '{"maximum": NaN}'], "not valid JSON"),
    ],
)
def test_a_bad_flag_is_refused_before_the_model_loads(ask, no_loading, arguments, phrase):
    assert ask("Hi", *arguments).failed(2, phrase)


@pytest.mark.parametrize(
    ("arguments", "status", "phrase"),
    [
        (["--backend", "cpuu"], 2, "Did you mean 'cpu'?"),
        (["--backend", "CPU"], 2, "Did you mean 'cpu'?"),
        (["--preset", "exactly"], 2, "Did you mean 'exact'?"),
        (["--arch", "lama"], 2, "Did you mean 'llama'?"),
        (["--device", "9"], 2, "unknown device '9'"),
        (["--logit-bias", "99999=1"], 2, "token id 99999"),
        (["--arch", "qwen3"], 1, "is a llama model, not qwen3"),
        (["--context", "4"], 1, "the context holds 4"),
        (["--memory-limit", "1KiB"], 1, "the model needs"),
        (["--file", "absent.txt"], 1, "cannot read absent.txt"),
        (["--image", "cat.png"], 1, "cannot read the image cat.png"),
    ],
)
def test_a_failure_is_one_message(ask, arguments, status, phrase):
    assert ask("Hi", *arguments).failed(status, phrase)


def test_a_missing_model_is_one_message(run):
    assert run("Hi", "-m", "./absent.gguf").failed(1, "no such file or folder: absent.gguf")


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        ("Hi -m a --model=b", "-m/--model"),
        ("-ma bench -mb", "-m/--model"),
        ("batch -f a -f b", "-f/--file"),
        ("batch a -o b -o c", "-o/--output"),
        ("score --file a --file b", "-f/--file"),
        ("quantize a b.gguf --format Q4_0 --file c --file d", "--file"),
        ("Hi --system a --system b", "--system"),
        ("Hi --preset exact --preset strict", "--preset"),
        ("Hi --mmproj a --mmproj b", "--mmproj"),
        ("Hi --json-schema {} --json-schema a.json", "--json-schema"),
        ("probe --ids 1 --ids 2", "--ids"),
        ("diff --against a.npz --against b.npz", "--against"),
    ],
)
def test_a_second_input_never_displaces_the_first(run, line, flag):
    assert run(*line.split()).failed(2, f"{flag} is given 2 times")


def test_the_same_input_may_be_named_twice_and_a_later_number_overrides(ask, gguf):
    flags = ["-m", gguf, "--max-tokens", 9, "--max-tokens", 1, "--stop", "-m", "--json"]
    assert ask(*flags, "--", "-m", "other").json["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize("command", [["Hello there"], [], ["bench"], ["inspect"], ["--", "doctor"]])
def test_with_no_model_there_is_an_example(run, command):
    assert run(*command).failed(2, "no model was given", "-m HuggingFaceTB/")


@pytest.mark.parametrize(("words", "meant"), [(["docter"], "doctor"), (["inspct", "a.gguf"], "inspect")])
def test_a_misspelt_subcommand_gets_a_suggestion(run, words, meant):
    assert run(*words).failed(2, f"Did you mean `infer {meant}`?")


def test_a_value_and_the_words_after_two_dashes_are_taken_as_typed(ask, spy):
    calls = spy(infer.Model, "stream")
    assert ask("--max-tokens", 1, "--system", "- Be brief.", "--fuse", "--", "true", "–raw").status == 0
    assert [message["content"] for message in calls[0][1]] == ["- Be brief.", "true –raw"]


def test_help_is_also_a_word(run):
    assert run("help").out == run("--help").out and run("help", "bench").out == run("bench", "--help").out


def test_an_empty_prompt_is_refused(ask, no_loading):
    assert ask("").failed(2, "the prompt is empty")
    assert ask(stdin=b" \r\n\n").failed(2, "the prompt is empty")


def test_a_chat_has_no_json(ask, no_loading):
    assert ask("--json", typed="Hi\n").failed(2, "--json")


@pytest.mark.parametrize("data", ["café".encode("cp1252"), b"GGUF\3\0\0\0", b"\xff\xfea"])
def test_undecodable_text_is_refused(ask, no_loading, tmp_path, data):
    (tmp_path / "prompt.txt").write_bytes(data)
    assert ask("--file", tmp_path / "prompt.txt").failed(1, "prompt.txt is not text", "Save it as UTF-8")
    assert ask(stdin=data).failed(1, "stdin is not text")


def test_an_undecodable_argument_is_refused(ask):
    assert ask("caf\udce9").failed(2, "the prompt is not valid Unicode")
    assert ask("Hi", "--system", "caf\udce9").failed(2, "--system is not valid Unicode")


@pytest.mark.parametrize("where", ["metadata", "middle", "last tensor"])
def test_a_file_that_is_cut_short_is_called_incomplete(run, gguf, tmp_path, where):
    data, cut = gguf.read_bytes(), tmp_path / "cut.gguf"
    cut.write_bytes(data[: {"metadata": 300, "middle": len(data) // 2, "last tensor": -40}[where]])
    assert run("Hi", "-m", cut, "--backend", "reference").failed(1, "cut.gguf is incomplete")
    assert run("inspect", cut, "--backend", "reference").failed(1, "cut.gguf is incomplete")


@pytest.mark.parametrize(
    ("error", "phrase"),
    [(KeyError("layer"), "unexpected KeyError: 'layer'. Add --debug"), (MemoryError(), "out of memory")],
)
def test_an_unexpected_exception_has_a_traceback_only_with_debug(run, monkeypatch, error, phrase):
    def fail(*_):
        raise error

    monkeypatch.setattr(infer.model.loading, "load_with", fail)
    assert run("Hi", "-m", "a").failed(1, phrase)
    for line in ("--debug Hi -m a", "Hi -m a --debug", "--debug bench -m a", "bench -m a --debug"):
        result = run(*line.split())
        assert result.status == 1 and result.err.startswith("Traceback")


def test_closed_standard_streams_are_taken_as_empty(gguf, monkeypatch):
    monkeypatch.setattr("sys.stdout", None)
    monkeypatch.setattr("sys.stdin", None)
    assert main(["-m", str(gguf), "--max-tokens", "1", "hello"]) == 0
