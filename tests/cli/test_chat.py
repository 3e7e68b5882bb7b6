import json

import pytest

from infer import InferError, Model
from infer.cli.choice import ModelChoice
from oracle_cases import MODELS


@pytest.fixture
def chat(ask, spy):
    """Types lines to a model that always answers `xx`. Gives the result, and the contents of the last prompt."""
    chats = spy(Model, "stream")

    def chat(lines, *flags):
        result = ask("--logit-bias", "87=1000", "--max-tokens", 2, *flags, typed="\n".join(lines) + "\n")
        assert result.status == 0, result.err
        prompt = chats[-1][1]
        return result, None if isinstance(prompt, str) else [message["content"] for message in prompt]

    return chat


def test_the_model_sees_the_history_and_blank_lines_are_passed_over(chat):
    result, contents = chat(["one", "  ", "two"], "--system", "Be brief.")
    assert contents == ["Be brief.", "one", "xx", "two"]
    assert result.out == "xx\nxx\n" and result.err.count("[prefill") == 2


def test_a_full_context_forgets_the_oldest_exchanges_but_not_the_system_message(chat):
    result, contents = chat("abcdef", "--system", "S", "--context", 64)
    assert contents[0] == "S" and contents[-3:] == ["e", "xx", "f"] and "a" not in contents
    assert result.out == "xx\n" * 6 and "forgets the oldest" in result.err


def test_a_message_that_is_too_long_costs_no_history(chat):
    result, contents = chat(["one", "long " * 100, "two"], "--context", 64)
    assert contents == ["one", "xx", "two"]
    assert "error: the prompt has" in result.err


def test_a_raw_chat_uses_no_template(chat):
    result, contents = chat(["one", "two"], "--raw")
    assert (result.out, contents) == ("xx\nxx\n", None)


def test_lines_between_three_quotes_are_one_message_and_no_command(chat):
    assert chat(['"""', "/clear", "", 'two"""'])[1] == ["/clear\n\ntwo"]
    assert chat(['"""/clear"""'])[1] == ["/clear"]


def test_clear_forgets_all_but_the_system_message(chat):
    assert chat(["/system Be brief.", "one", "/CLEAR", "two"])[1] == ["Be brief.", "two"]
    assert chat(['/system ""', "one"], "--system", "Be brief.")[1] == ["one"]


def test_only_a_command_is_kept_from_the_model(chat):
    result, contents = chat(["/claer", "/usr/bin is full", "//clear", "// a comment", "/bye", "never read"])
    assert contents[::2] == ["/usr/bin is full", "/clear", "// a comment"]
    assert "Did you mean /clear?" in result.err


@pytest.mark.parametrize(
    ("level", "variables"),
    [("off", {"enable_thinking": False}), ("High", {"enable_thinking": True, "reasoning_effort": "high"}), ("x", None)],
)
def test_think_reaches_the_template(ask, spy, level, variables):
    chats = spy(Model, "stream")
    ask("--max-tokens", 1, typed=f"/think {level}\nHi\n")
    assert chats[-1][2].get("template_variables") == variables


def test_a_saved_chat_goes_on_with_what_the_model_had_forgotten_too(chat, tmp_path):
    file = tmp_path / "my chat.json"
    chat([*"abcdef", f"/save {file}", f"/save '{file}'"], "--system", "S", "--context", 64)
    assert chat(["lost", f"/load {file}", "g"])[1] == ["S", *(each for n in "abcdef" for each in (n, "xx")), "g"]


def test_another_file_is_neither_written_over_nor_loaded(chat, tmp_path):
    file = tmp_path / "notes.json"
    file.write_text("{}")
    result, contents = chat(["one", f"/save {file}", f"/load {file}", "/load missing.json", "two"])
    assert file.read_text() == "{}" and contents == ["one", "xx", "two"]
    assert result.err.count("error: ") == 3


def test_a_saved_chat_cannot_name_an_image_file(chat, tmp_path):
    content = [{"type": "image", "image": "secret.png"}, {"type": "text", "text": "Hi"}]
    messages = [{"role": "user", "content": content}, {"role": "assistant", "content": "x"}]
    (tmp_path / "chat.json").write_text(json.dumps({"infer_chat": 1, "messages": messages}))
    assert "not an image in a data URL" in chat([f"/load {tmp_path / 'chat.json'}", "Hi"])[0].err


def test_an_image_goes_with_the_next_message_and_is_saved(run, spy, tmp_path):
    case = MODELS / "qwen3vl"
    chats = spy(Model, "stream")
    flags = "-m", case / "model.gguf", "--backend", "reference", "--max-tokens", 1, "--logit-bias", "87=1000"
    run(*flags, typed=f"one\n/image {case / 'image.png'}\ntwo\nthree\n/save {tmp_path / 'chat.json'}\n")
    assert run(*flags, typed=f"/load {tmp_path / 'chat.json'}\nfour\n").err.count("[prefill") == 1
    assert [isinstance(message["content"], list) for message in chats[-1][1][::2]] == [False, True, False, False]


def test_another_model_goes_on_with_the_history_and_a_wrong_one_changes_nothing(ask, spy):
    chats = spy(Model, "stream")
    typed = f"one\n/model missing.gguf\ntwo\n/model {MODELS / 'qwen3' / 'model.gguf'}\nthree\n"
    result = ask("--logit-bias", "87=1000", "--max-tokens", 1, typed=typed)
    assert [model.arch for model, *_ in chats] == ["llama", "llama", "qwen3"] and len(chats[-1][1]) == 5
    assert result.err.count("error: ") == 1 and not any(model.healthy for model, *_ in chats)


def test_the_earlier_model_comes_back_if_another_fails_to_load(chat, monkeypatch):
    load = ModelChoice.load

    def fail_for_qwen(choice):
        if "qwen3" in choice.source():
            raise InferError("out of memory.")
        return load(choice)

    monkeypatch.setattr(ModelChoice, "load", fail_for_qwen)
    result, contents = chat(["one", f"/model {MODELS / 'qwen3' / 'model.gguf'}", "two"])
    assert "error: out of memory." in result.err and result.out == "xx\nxx\n" and contents == ["one", "xx", "two"]


def test_the_conversation_outlasts_the_loss_of_both_models(chat, monkeypatch, gguf):
    load = ModelChoice.load
    fails = iter([False, True, True, False])

    def load_unless_it_fails(choice):
        if next(fails):
            raise InferError("out of memory.")
        return load(choice)

    monkeypatch.setattr(ModelChoice, "load", load_unless_it_fails)
    result, contents = chat(["one", f"/model {gguf}", "unanswered", f"/model {gguf}", "two"])
    assert result.err.count("error: ") == 2 and contents == ["one", "xx", "two"]


def test_a_path_that_the_system_refuses_does_not_end_the_chat(chat):
    commands = [f"/{name} {path}" for name in ("load", "model", "image") for path in ("~nobody-has-this", "x" * 300)]
    result, contents = chat(["one", *commands, "two"])
    assert result.err.count("error: ") == len(commands) and contents == ["one", "xx", "two"]
