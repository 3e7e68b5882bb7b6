"""Ollama's chat and generate, through its own client. The model's tokens are bytes, and `|` in a prompt is a marker."""

import json

import numpy as np
import ollama
import pytest
from pydantic import BaseModel

from infer.backend import DeviceLost
from random_models import BOS

HELLO = [{"role": "user", "content": "Hello"}]
CALLS = (
    '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call>'
    '<tool_call>{"name": "add", "arguments": {"a": 3, "b": 4}}</tool_call>'
)


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@pytest.fixture(scope="module")
def client(agent):
    with ollama.Client(agent.url, trust_env=False, timeout=60) as client:
        yield client


def generated(client, **options):
    return client.generate("tiny", "abab", raw=True, options={"num_predict": 12} | options).response


def test_a_chat_streams_lines_by_default_whatever_its_content_type(agent, script):
    script("<think>Hm</think>Hi")
    connection = agent.send("/api/chat", {"model": "Tiny:latest", "messages": HELLO})
    response = connection.getresponse()
    *pieces, last = map(json.loads, response.read().splitlines())
    connection.close()
    assert response.headers["content-type"] == "application/x-ndjson"
    assert "".join(each["message"].get("thinking", "") for each in pieces) == "Hm"
    assert "".join(each["message"]["content"] for each in pieces) == "Hi"
    assert not any(each["done"] for each in pieces)
    assert (last["model"], last["done"], last["done_reason"]) == ("Tiny:latest", True, "stop")
    assert last["message"] == {"role": "assistant", "content": ""}
    assert (last["prompt_eval_count"], last["eval_count"]) == (
        len("|user: Hello|assistant: "),
        len("<think>Hm</think>Hi"),
    )
    parts = [last[f"{name}_duration"] for name in ("load", "prompt_eval", "eval")]
    assert min(parts) > 1000 and sum(parts) <= last["total_duration"]


@pytest.mark.parametrize("stream", [False, True])
def test_tool_calls_have_objects_for_arguments_and_can_be_sent_back(client, script, stream):
    script(CALLS)
    response = client.chat("tiny", HELLO, tools=[add], stream=stream)
    pieces = list(response) if stream else [response]
    calls = [call for each in pieces for call in each.message.tool_calls or ()]
    assert [(call.function.name, call.function.arguments) for call in calls] == [
        ("add", {"a": 1, "b": 2}),
        ("add", {"a": 3, "b": 4}),
    ]
    assert pieces[-1].done_reason == "stop"

    prompts = script("3")
    called = ollama.Message(role="assistant", thinking="So", tool_calls=calls[:1])
    client.chat("tiny", [*HELLO, called, {"role": "Tool", "tool_name": "add", "content": "3"}], tools=[add])
    assert "Add two numbers." in prompts[0]
    call = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call>'
    assert prompts[0].endswith(f"assistant: <think>So</think>{call}|tool: 3|assistant: ")


def test_tools_are_taken_as_clients_in_go_and_python_write_them(agent, client, script):
    prompts = script("")
    unset = {"type": "", "function": {"name": "now", "parameters": {"type": "", "properties": None, "required": None}}}
    assert agent.call("/api/chat", {"messages": HELLO, "tools": [unset], "stream": False}).status == 200
    assert '"name": "now", "description": "", "parameters": {"type": "object", "properties": {}}' in prompts[0]
    schema = {"type": "object", "$defs": {"Unit": {"enum": ["C"]}}, "properties": {"unit": {"$ref": "#/$defs/Unit"}}}
    client.chat("tiny", HELLO, tools=[{"type": "function", "function": {"name": "heat", "parameters": schema}}])
    assert '"$defs": {"Unit"' in prompts[1]


@pytest.mark.parametrize(("think", "ending"), [(False, "<think></think>"), (True, ""), ("low", ""), (None, "")])
def test_think_reaches_the_template(client, script, think, ending):
    prompts = script("")
    client.chat("tiny", HELLO, think=think)
    client.generate("tiny", "Hello", think=think)
    assert prompts == [f"|user: Hello|assistant: {ending}"] * 2


def test_a_last_reply_is_continued(client, script):
    prompts = script(" you")
    assert client.chat("tiny", [*HELLO, {"role": "assistant", "content": "Hello to"}]).message.content == " you"
    assert prompts == ["|user: Hello|assistant: Hello to"]


def test_format_is_json_or_a_schema(client):
    class Answer(BaseModel, extra="forbid"):
        yes: bool

    reply = client.chat("tiny", HELLO, format=Answer.model_json_schema(), think=False, options={"num_predict": 99})
    Answer.model_validate_json(reply.message.content)
    assert client.generate("tiny", "Hi", format="json", think=False, options={"num_predict": 1}).response == "{"


def test_a_long_chat_is_refused_unless_it_may_be_truncated(agent, script):
    prompts = script("")
    turns = [
        {"role": role, "content": letter * 450}
        for role, letter in zip(("user", "assistant") * 3, "abcdef", strict=True)
    ]
    body = {"messages": [{"role": "system", "content": "Rules"}, *turns, *HELLO], "stream": False}
    refused = agent.call("/api/chat", body)
    assert refused.status == 400 and "2048" in refused.json["error"]
    assert agent.call("/api/chat", body | {"truncate": True}).status == 200
    assert prompts == [f"|system: Rules|user: {'e' * 450}|assistant: {'f' * 450}|user: Hello|assistant: "]


def test_generate_goes_on_from_its_context(client, script):
    prompts = script("<think>Hm</think>Hi")
    first = client.generate("tiny", "Hello", system="Rules")
    assert (first.thinking, first.response) == ("Hm", "Hi")
    assert first.context[0] == BOS and len(first.context) == first.prompt_eval_count + first.eval_count
    *pieces, last = client.generate("tiny", "More", context=first.context, stream=True)
    assert prompts[1] == "|system: Rules|user: Hello|assistant: <think>Hm</think>Hi|user: More|assistant: "
    assert "".join(each.thinking or "" for each in pieces) == "Hm"
    assert len(last.context) == last.prompt_eval_count + last.eval_count


def test_a_raw_prompt_skips_the_template(client, script):
    prompts = script("")
    assert client.generate("tiny", "Once", raw=True).context is None
    client.generate("tiny", "Once", template="{{ .Prompt }}", system="Rules")
    assert prompts == ["|Once", "|Rules\n\nOnce"]


def test_logprobs_are_those_of_the_logits(agent, client):
    reply = client.generate("tiny", "ab", raw=True, logprobs=True, top_logprobs=2, options={"num_predict": 1})
    logits = agent.model.logits([BOS, *b"ab"])[-1].astype(np.float64)
    expected = np.sort(logits - np.log(np.exp(logits).sum()))[::-1]
    (entry,) = reply.logprobs
    assert [each.logprob for each in (entry, *entry.top_logprobs)] == pytest.approx(expected[[0, 0, 1]], abs=1e-4)


def test_options_sample_as_in_python(agent, client):
    shared = {"temperature": 1.5, "top_k": 50, "top_p": 0.95, "min_p": 0.001, "seed": 0, "presence_penalty": 0.5}
    expected = agent.model.generate("abab", max_tokens=12, repetition_penalty=1.3, **shared).text
    harmless = {"num_ctx": 1 << 20, "num_gpu": 0, "num_keep": 4, "use_mmap": False, "mirostat": 0, "typical_p": 1.0}
    assert generated(client, repeat_penalty=1.3, **shared, **harmless) == expected
    assert generated(client, temperature=99, seed=-1) != generated(client, temperature=99, seed=-1)


@pytest.mark.parametrize(("limit", "text", "reason"), [(2, "ab", "length"), *((n, "abc", "stop") for n in (-1, -2, 0))])
def test_num_predict_below_one_is_no_limit(client, script, limit, text, reason):
    script("abcde")
    reply = client.generate("tiny", "Hi", options={"num_predict": limit, "stop": ["d"]})
    assert (reply.response, reply.done_reason) == (text, reason)


@pytest.mark.parametrize("window", [0, 2])
def test_the_repetition_penalty_looks_back_so_many_tokens(agent, client, window):
    ids = [BOS, *b"abab"]
    for _ in range(12):
        logits = agent.model.logits(ids)[-1]
        for token in set(ids[len(ids) - window :]):
            logits[token] *= 50 if logits[token] > 0 else 0.02
        ids.append(int(logits.argmax()))
    options = {"num_predict": 12, "repeat_penalty": 0.02, "repeat_last_n": window}
    assert client.generate("tiny", "abab", template="{{ .Prompt }}", options=options).context == ids


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"options": {"mirostat": 2}}, "mirostat"),
        ({"options": {"typical_p": 0.7}}, "typical_p"),
        ({"options": {"num_predict": "many"}}, "num_predict"),
        ({"options": {"repeat_last_n": -5}}, "repeat_last_n"),
        ({"options": {"repeat_last_n": 5, "repeat_penalty": -1}}, "repeat_penalty"),
        ({"options": []}, "options"),
        ({"format": "yaml"}, "format"),
        ({"think": "deeply"}, "think"),
        ({"keep_alive": "soon"}, "keep_alive"),
        ({"template": "[INST] {{ .Prompt }}"}, "template"),
        ({"raw": True, "system": "Rules"}, "system"),
        ({"context": [9999]}, "9999"),
        ({"images": [__file__]}, "image"),
        ({"suffix": "end"}, "fill"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(agent, fields, named):
    refused = agent.call("/api/generate", {"prompt": "Hi", **fields})
    assert refused.status == 400 and named in refused.json["error"]


def test_a_late_failure_is_a_line_of_the_stream(agent_file, serve, steps):
    served = serve(agent_file)
    steps.error = DeviceLost("the device is gone.")
    with ollama.Client(served.url, trust_env=False) as client, pytest.raises(ollama.ResponseError) as failure:
        list(client.chat("tiny", HELLO, stream=True))
    assert "the device is gone" in failure.value.error and failure.value.status_code == -1
