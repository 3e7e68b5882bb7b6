import json
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest

from oracle_cases import log_softmax

HELLO = [{"role": "user", "content": "Hello there"}]
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]
CALL = '<tool_call>{"name": "add", "arguments": {"a": %d}}</tool_call>'

both_ways = pytest.mark.parametrize("stream", [False, True])


def chat(server, stream=False, messages=HELLO, **options):
    """A stream is put together by the client."""
    if not stream:
        return server.openai.chat.completions.create(model="tiny", messages=messages, **options)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    options |= {"stream": True, "stream_options": {"include_usage": True}}
    for chunk in server.openai.chat.completions.create(model="tiny", messages=messages, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@both_ways
def test_a_reply_is_the_one_that_python_gives(server, stream):
    wanted, reply = server.model.chat(HELLO, max_tokens=12), chat(server, stream, max_completion_tokens=12)
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", wanted.text, "length")
    read = wanted.usage.prompt_tokens
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (read, 12, read + 12)


@both_ways
def test_choices_differ_and_a_seed_repeats_them(server, stream):
    first, again = (chat(server, stream, n=3, seed=7, temperature=1, max_tokens=8) for _ in range(2))
    texts = [choice.message.content for choice in first.choices]
    assert len(set(texts)) == 3 and texts == [choice.message.content for choice in again.choices]
    assert first.usage.prompt_tokens == len(server.model.tokenizer.encode_chat(HELLO))


@both_ways
def test_a_stop_string_ends_the_reply(agent, script, stream):
    script("one twö three")
    (choice,) = chat(agent, stream, stop=" th").choices
    assert (choice.message.content, choice.finish_reason) == ("one twö", "stop")


def test_a_second_turn_says_how_much_was_cached(server):
    messages = [{"role": "user", "content": "a long story, " * 30}]
    first = chat(server, messages=messages, max_tokens=2)
    second = chat(server, messages=[*messages, first.choices[0].message, *HELLO], max_tokens=2)
    assert first.usage.prompt_tokens_details.cached_tokens < 32
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 32


@both_ways
def test_log_probabilities_are_those_of_the_logits(server, stream):
    content = chat(server, stream, logprobs=True, top_logprobs=3, max_tokens=6).choices[0].logprobs.content
    wanted = log_softmax(server.model.logits(server.model.tokenizer.encode_chat(HELLO))[-1])
    assert len(content) == 6 and content[0].logprob == content[0].top_logprobs[0].logprob
    np.testing.assert_allclose([each.logprob for each in content[0].top_logprobs], np.sort(wanted)[:-4:-1], atol=1e-4)


def test_the_bytes_of_tokens_join_into_characters(agent, script):
    script("é")
    content = chat(agent, logprobs=True).choices[0].logprobs.content
    assert [(each.token, each.bytes) for each in content] == [("bytes:\\xc3", [0xC3]), ("bytes:\\xa9", [0xA9])]


def test_a_response_format_is_enforced(agent):
    class Answer(pydantic.BaseModel):
        colour: Literal["red", "blue"]

    reply = agent.openai.chat.completions.parse(
        model="", messages=HELLO, response_format=Answer, reasoning_effort="none"
    )
    assert reply.choices[0].message.parsed.colour in ("red", "blue")
    reply = chat(agent, response_format={"type": "json_object"}, reasoning_effort="none", max_tokens=4)
    assert reply.choices[0].message.content.startswith("{")
    reply = chat(agent, extra_body={"regex": "yes|no"}, reasoning_effort="none")
    assert reply.choices[0].message.content in ("yes", "no")


@both_ways
def test_reasoning_text_and_calls_are_told_apart_and_can_be_sent_back(agent, script, stream):
    prompts = script("<think>Hm.</think>Adding." + CALL % 1 + CALL % 2)
    (choice,) = chat(agent, stream, tools=TOOLS).choices
    message, calls = choice.message, choice.message.tool_calls
    assert (message.reasoning_content, message.content, choice.finish_reason) == ("Hm.", "Adding.", "tool_calls")
    assert [json.loads(call.function.arguments) for call in calls] == [{"a": 1}, {"a": 2}]
    assert calls[0].id != calls[1].id

    results = [{"role": "tool", "tool_call_id": call.id, "content": "3"} for call in calls]
    chat(agent, messages=[*HELLO, message.model_dump(), *results], tools=TOOLS, max_tokens=1)
    assert f"assistant: <think>Hm.</think>Adding.{CALL % 1}{CALL % 2}|tool: 3|tool: 3|" in prompts[-1]


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "add"}}])
def test_a_forced_call_fits_its_schema(server, choice):
    (call,) = chat(server, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False).choices[0].message.tool_calls
    assert call.function.name == "add" and json.loads(call.function.arguments) in ({"a": 1}, {"a": 2})


def test_only_an_allowed_tool_is_called(server):
    other = {"type": "function", "function": {"name": "a", "parameters": SCHEMA}}
    for tool in (other, *TOOLS):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool]}}
        reply = chat(server, tools=[other, *TOOLS], tool_choice=choice, parallel_tool_calls=False)
        assert [call.function.name for call in reply.choices[0].message.tool_calls] == [tool["function"]["name"]]


@pytest.mark.parametrize("said", [{"refusal": "No."}, {"content": [{"type": "refusal", "refusal": "No."}]}])
def test_a_refusal_is_what_the_assistant_said(agent, script, said):
    prompts = script("")
    chat(agent, messages=[*HELLO, {"role": "assistant", **said}, *HELLO])
    assert "|assistant: No.|user:" in prompts[-1]


def test_a_last_message_is_continued_only_if_it_is_a_prefix(agent, script):
    prompts = script("")
    for prefix in (True, False):
        chat(agent, messages=[*HELLO, {"role": "assistant", "content": "The", "prefix": prefix}])
    assert prompts[0].endswith("|assistant: The") and prompts[1].endswith("|assistant: The|assistant: ")


def test_with_usage_every_chunk_but_the_last_has_a_null_one(server):
    options = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 2}
    *chunks, last = server.openai.chat.completions.create(model="tiny", messages=HELLO, **options)
    assert {chunk.to_dict()["usage"] for chunk in chunks} == {None} and last.usage.completion_tokens == 2


def test_a_pydantic_tool_is_parsed_after_free_text(agent, script):
    class Add(pydantic.BaseModel):
        a: int

    script('Adding.<tool_call>\n{"name": "Add", "arguments": {"a": 1}}\n</tool_call>')
    reply = agent.openai.chat.completions.parse(model="", messages=HELLO, tools=[openai.pydantic_function_tool(Add)])
    message = reply.choices[0].message
    assert (message.content, message.tool_calls[0].function.parsed_arguments) == ("Adding.", Add(a=1))


@pytest.mark.parametrize("way", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}])
def test_thinking_can_be_turned_off(agent, script, way):
    prompts = script("")
    chat(agent, extra_body=way)
    assert prompts[-1].endswith("<think></think>")


def test_the_only_model_answers_to_any_name_and_gives_its_own(server):
    assert [model.id for model in server.openai.models.list()] == ["tiny"]
    assert [model.id for model in server.anthropic.models.list()] == ["tiny"]
    assert (
        server.openai.models.retrieve("tiny").context == server.anthropic.models.retrieve("a").max_input_tokens == 2048
    )
    assert server.openai.chat.completions.create(model="gpt-4o", messages=HELLO, max_tokens=1).model == "tiny"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 3}, {"repetition_penalty": 3}),
        ({"max_tokens": None, "n_predict": 2}, {"max_tokens": 2}),
        ({"logit_bias": [[5, 100], [6, False]]}, {"logit_bias": {"5": 100}}),
        ({"guided_choice": ["a.b"]}, {"regex": r"a\.b"}),
        ({"structured_outputs": {"json": {"const": 1}}}, {"json_schema": {"const": 1}}),
        ({"response_format": {"type": "json_object", "schema": {"const": 1}}}, {"json_schema": {"const": 1}}),
        ({"think": False}, {"reasoning_effort": "none"}),
    ],
)
def test_another_engines_name_for_an_option_is_that_option(agent, theirs, ours):
    def answer(options):
        request = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 12} | options
        reply = agent.call("/v1/chat/completions", request).json
        return reply["choices"], reply["usage"]["total_tokens"]

    assert answer(theirs) == answer(ours) != answer({})


def test_an_unknown_field_is_logged_once_and_passed_over(agent, caplog):
    request = {"messages": [{"role": "user", "content": "Hi", "mood": 1}], "max_tokens": 1, "temprature": 1}
    assert [agent.call("/v1/chat/completions", request).status for _ in range(2)] == [200, 200]
    assert caplog.text.count("'temprature'") == caplog.text.count("'mood'") == 1


def test_half_a_character_is_a_replacement_character(agent, script):
    prompts = script("")
    for half in ("\ud83c", "\ufffd"):
        assert agent.call("/v1/completions", {"prompt": f"a{half}", "stop": half, "user": half}).status == 200
    assert prompts[0] == prompts[1]


@pytest.mark.parametrize("stream", [False, True])
def test_functions_are_answered_in_their_own_form(agent, script, stream):
    prompts = script('<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>')
    earlier = {"role": "assistant", "function_call": {"name": "f", "arguments": '{"a": '}}
    request = {"model": "", "messages": [earlier, {"role": "function", "name": "f", "content": "No."}]}
    reply = agent.openai.chat.completions.create(**request, functions=[{"name": "f"}], stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    calls = filter(None, ((each.delta if stream else each.message).function_call for each in choices))
    assert ("".join(call.arguments for call in calls), choices[-1].finish_reason) == ('{"a": 1}', "function_call")
    assert '{"arguments": "{\\"a\\": "}}</tool_call>|tool: No.|' in prompts[-1]
