import json

import numpy as np
import pytest

from infer import Model


def test_json_has_the_oracles_greedy_tokens_and_the_promised_keys(run, llama):
    case, expected = json.loads((llama / "case.json").read_bytes()), np.load(llama / "expected.npz")["greedy_ids"]
    flags = ["--raw", "--preset", "exact", "--temperature", 0, "--ignore-eos", "--max-tokens", len(expected), "--json"]
    record = run(case["prompt"], "-m", llama / "model.gguf", *flags).json
    completion = ["text", "token_ids", "finish_reason", "usage", "reasoning", "tool_calls", "logprobs", "stop", "end"]
    assert list(record) == [*completion, "backend", "device", "arch", "timings"]
    assert (record["token_ids"], record["text"]) == (expected.tolist(), case["greedy_text"])
    assert (record["finish_reason"], record["arch"]) == ("length", "llama")
    assert list(record["usage"]) == ["prompt_tokens", "completion_tokens", "cached_tokens"]
    assert list(record["timings"]) == ["load_s", "prefill_tokens_per_s", "decode_tokens_per_s"]
    assert min(record["timings"].values()) > 0


def test_only_the_answer_goes_to_stdout(ask, endless):
    result = ask("Hello", *endless, "--max-tokens", 3)
    assert (result.status, result.out) == (0, "xxx\n")
    assert result.err.startswith("warning: the model was made for a context") and "decode 2 at" in result.err


def test_the_system_message_and_joined_words_go_through_the_template(ask, spy):
    chats = spy(Model, "stream")
    ask("Who", "built", "--system", "Be brief.", r"C:\new?", "--max-tokens", 1)
    assert chats[0][1] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": r"Who built C:\new?"},
    ]


def test_a_base_model_continues_the_prompt_with_a_notice(run, edited):
    flags = ["Hello", "-m", edited(tokenizer_config={"chat_template": None}), "--backend", "reference"]
    result, raw = run(*flags, "--max-tokens", 4), run(*flags, "--max-tokens", 4, "--raw")
    assert result.out == raw.out and result.status == 0
    assert "no chat template" in result.err and "no chat template" not in raw.err
    assert run(*flags, "--system", "Be brief.").failed(1, "no chat template", "--system")


def test_a_reply_that_fills_the_context_says_so(ask):
    assert "the context of 8 tokens is full" in ask("Hi", "--raw", "--ignore-eos", "--context", 8).err


def test_arch_alone_takes_its_default_model(run, install, gguf, tmp_path):
    install(
        "defaults",
        f"""
        from dataclasses import replace
        from infer_architectures.llama import LLAMA

        class Renamed(type(LLAMA)):
            def fits(self, checkpoint):
                return True

        @hookimpl
        def infer_architectures():
            here = Renamed(**vars(LLAMA) | dict(name="here", default_model={str(gguf)!r}))
            gone = replace(here, name="gone", default_model={str(tmp_path / "gone.gguf")!r})
            return [here, gone, replace(here, name="bare", default_model=None)]
        """,
    )
    flags = ["Hi", "--backend", "reference", "--max-tokens", 1, "--json", "--arch"]
    assert run(*flags, "here").json["usage"]["completion_tokens"] == 1
    assert run(*flags, "gone").failed(1, "gone.gguf", "name another with -m")
    assert run(*flags, "bare").failed(2, "no default model", "-m")


@pytest.fixture
def prompt_of(ask, spy):
    streams = spy(Model, "stream")

    def prompt_of(*arguments, **keywords):
        assert ask("--raw", "--max-tokens", 0, *arguments, **keywords).status == 0
        return streams[-1][1]

    return prompt_of


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_text_is_the_same_however_it_was_saved(prompt_of, tmp_path, encoding, line_end):
    text, file = "Le café\n\nC:\\new 🙂", tmp_path / "ma question é.txt"
    bom = "\ufeff" if encoding == "utf-16-be" else ""
    file.write_bytes(f"{bom}{text}\n".replace("\n", line_end).encode(encoding))
    assert prompt_of("--file", file) == prompt_of(stdin=file.read_bytes()) == text


def test_words_files_and_stdin_add_up_in_order(prompt_of, tmp_path):
    (tmp_path / "a").write_text("two\n")
    assert prompt_of("--file", tmp_path / "a", "one", "--file", "-", stdin=b"three") == "one\n\ntwo\n\nthree"


def test_piped_stdin_follows_the_words_and_the_files(prompt_of, tmp_path):
    (tmp_path / "a").write_text("two\n")
    assert prompt_of("one", stdin=b"three\n") == "one\n\nthree"
    assert prompt_of("one", "-f", tmp_path / "a", stdin=b"three") == "one\n\ntwo\n\nthree"
    assert prompt_of("one", "-f", "-", "-f", tmp_path / "a", stdin=b"three") == "one\n\nthree\n\ntwo"


def test_an_empty_pipe_and_a_terminal_add_nothing(prompt_of):
    assert prompt_of("one", stdin=b"\r\n \n") == prompt_of("one", typed="two") == "one"


def test_after_two_dashes_all_is_prompt(prompt_of):
    assert prompt_of("--", "doctor", "--debug") == "doctor --debug"
