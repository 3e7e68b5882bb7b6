import itertools
import json
from types import SimpleNamespace

import pytest

import infer
from code_models import FIRST_MARKER
from random_models import BOS

PREFIX, SUFFIX, MIDDLE, PAD, REPOSITORY, SEPARATOR = range(FIRST_MARKER, FIRST_MARKER + 6)
GAP = {"input_prefix": "def f():\n", "input_suffix": "\nf()\n"}
LLAMA_VIM = GAP | {
    "input_extra": [{"text": "x = 1\n", "time": [12, 34], "filename": "x.py"}],
    "prompt": "  ret",
    "n_predict": 128,
    "n_indent": 2,
    "top_k": 40,
    "top_p": 0.9,
    "stream": False,
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 60_000,
    "response_fields": ["content", "timings/predicted_n", "truncated", "timings/none", "content/none"],
}


def fill(server, body, path="/infill"):
    """The last object of the answer, with the content of all that a stream has."""
    text = server.call(path, body).text
    if not body.get("stream"):
        return json.loads(text)
    events = [json.loads(line.removeprefix("data: ")) for line in text.splitlines() if line]
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]
    return events[-1] | {"content": "".join(event["content"] for event in events)}


def test_a_suffix_gives_what_the_laid_out_prompt_does(coder):
    wanted = coder.model.generate([BOS, PREFIX, *b"a(", SUFFIX, *b")", MIDDLE], max_tokens=4)
    assert coder.model.generate("a(", suffix=")", max_tokens=4) == wanted
    answer = coder.call("/v1/completions", {"prompt": "a(", "suffix": ")", "max_tokens": 4}).json
    assert (answer["choices"][0]["text"], answer["usage"]["prompt_tokens"]) == (wanted.text, 7)


@pytest.mark.parametrize("end", [PREFIX, PAD, SEPARATOR])
def test_a_marker_ends_a_fill_and_no_other_reply(coder, end):
    options = {"logit_bias": {end: 1000}, "max_tokens": 2}
    assert coder.model.generate("a", suffix="", **options).finish_reason == "stop"
    assert fill(coder, GAP | options)["stop_type"] == "eos"
    assert coder.model.generate("a", **options).token_ids == [end, end]


def test_a_suffix_goes_only_with_raw_text_and_a_model_for_code(coder, agent):
    for prompt in ([1, 2], [{"role": "user", "content": "a"}]):
        with pytest.raises(infer.InferError, match="suffix goes with a prompt of raw text"):
            coder.model.stream(prompt, suffix="b")
    assert coder.call("/v1/completions", {"prompt": "a", "suffix": "b", "echo": True}).status == 400
    error = fill(agent, GAP)["error"]
    assert error["code"] == 400 and "agent.gguf has none" in error["message"]


def test_llama_vims_request_gets_its_fields_and_ends_with_the_block(coder, script):
    prompts = script("urn 1\n  # a\n b")
    assert fill(coder, LLAMA_VIM) == {"content": "urn 1\n  # a\n ", "timings/predicted_n": 14, "truncated": False}
    assert prompts == ["||myproject\n|x.py\nx = 1\n|filename\n|def f():\n  ret|\nf()\n|"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "content", "stop_type", "word"),
    [
        ({"n_predict": -1, "seed": -1}, "a\n\tb\n\n\tc", "eos", ""),
        ({"n_predict": 3}, "a\n\t", "limit", ""),
        ({"stop": ["b\n"]}, "a\n\t", "word", "b\n"),
        ({"n_indent": 1}, "a\n\tb\n", "limit", ""),
        ({"t_max_predict_ms": 3500}, "a\n\tb\n", "limit", ""),
    ],
)
def test_a_fill_says_what_ended_it(coder, script, monkeypatch, stream, options, content, stop_type, word):
    script("a\n\tb\n\n\tc")
    monkeypatch.setattr("infer.text.infill_reader.time", SimpleNamespace(monotonic=itertools.count().__next__))
    answer = fill(coder, GAP | options | {"stream": stream})
    assert (answer["content"], answer["stop_type"], answer["stopping_word"]) == (content, stop_type, word)


def test_a_request_for_no_tokens_caches_the_other_files(coder):
    extra = {"input_extra": [{"text": "y = 2\n" * 40}]}
    answer = fill(coder, extra | {"input_prefix": "", "input_suffix": "", "n_predict": 0, "samplers": []})
    assert (answer["content"], answer["tokens_predicted"]) == ("", 0)
    assert fill(coder, GAP | extra | {"n_predict": 1})["timings"]["cache_n"] >= 240


def test_a_file_longer_than_the_context_is_cut_to_leave_room_for_the_fill(coder, script):
    script("ok")
    answer = fill(coder, GAP | {"input_prefix": "x" * 5000, "n_predict": 48})
    assert (answer["content"], answer["truncated"], answer["tokens_evaluated"]) == ("ok", True, 2000)


def test_only_the_listed_samplers_apply(coder):
    def settings(samplers):
        answer = fill(coder, GAP | {"n_predict": 1, "temperature": 0.5, "top_p": 0.25, "samplers": samplers})
        return answer["generation_settings"]["temperature"], answer["generation_settings"]["top_p"]

    assert (settings("edkypmxt"), settings(["top_p"]), settings(["infill"])) == ((0.5, 0.25), (1, 0.25), (0, 1))
    assert fill(coder, GAP | {"samplers": ["adaptive_p"]})["error"]["param"] == "samplers[0]"


def test_a_client_may_lay_out_its_own_prompt(coder, script):
    prompts = script("1;2")
    body = {"prompt": "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>", "stream": True, "n_predict": 9, "stop": [";"]}
    assert fill(coder, body, "/completion")["content"] == "1"
    assert prompts == ["||a|b|"]
