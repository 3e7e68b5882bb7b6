import json
from typing import Literal

import pydantic
import pytest

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
TOOLS = [{"type": "function", "name": "add", "parameters": SCHEMA}]
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'

both_ways = pytest.mark.parametrize("stream", [False, True])


def respond(server, stream=False, **options):
    if not stream:
        return server.openai.responses.create(model="tiny", **options)
    with server.openai.responses.stream(model="tiny", **options) as events:
        events = list(events)
    final = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == final.output_text
    assert [event.item.id for event in events if event.type == "response.output_item.done"] == [
        item.id for item in final.output
    ]
    return final


@both_ways
def test_a_reply_is_the_one_that_python_gives(server, stream):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    wanted = server.model.chat(messages, max_tokens=9)
    reply = respond(server, stream, instructions="Be brief.", input="Hello", max_output_tokens=9)
    assert (reply.output_text, reply.status, reply.output[0].status) == (wanted.text, "incomplete", "incomplete")
    assert reply.incomplete_details.reason == "max_output_tokens"
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (wanted.usage.prompt_tokens, 9)


@both_ways
def test_reasoning_text_and_calls_are_items_and_can_be_sent_back(agent, script, stream):
    prompts = script(f"<think>Hm.</think>Adding.{CALL}")
    reply = respond(agent, stream, input="Add", tools=TOOLS)
    thought, _, call = reply.output
    assert (thought.content[0].text, reply.output_text, reply.status) == ("Hm.", "Adding.", "completed")
    assert (call.name, json.loads(call.arguments)) == ("add", {"a": 1})
    assert reply.usage.output_tokens_details.reasoning_tokens == 3

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "3"}
    respond(agent, input=[{"role": "user", "content": "Add"}, *reply.output, result], tools=TOOLS)
    assert f"|user: Add|assistant: <think>Hm.</think>Adding.{CALL}|tool: 3|" in prompts[-1]


def test_instructions_and_the_developers_messages_make_one_system_message(agent, script):
    prompts = script("")
    respond(agent, instructions="A", input=[{"role": "developer", "content": "B"}, {"role": "user", "content": "C"}])
    assert "system: A\n\nB|user: C|" in prompts[-1]


def test_a_format_and_a_tool_choice_are_enforced(server):
    class Answer(pydantic.BaseModel):
        colour: Literal["red", "blue"]

    assert server.openai.responses.parse(model="", input="Hi", text_format=Answer).output_parsed.colour in (
        "red",
        "blue",
    )
    (call,) = respond(server, input="Hi", tools=TOOLS, tool_choice={"type": "function", "name": "add"}).output
    assert json.loads(call.arguments) in ({"a": 1}, {"a": 2})


@both_ways
def test_only_an_allowed_tool_is_called(server, stream):
    tools = [*TOOLS, TOOLS[0] | {"name": "a"}]
    for name in ("a", "add"):
        choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": name}]}
        reply = respond(server, stream, input="Hi", tools=tools, tool_choice=choice, parallel_tool_calls=False)
        assert [call.name for call in reply.output] == [name]


@both_ways
def test_a_tool_in_a_namespace_is_called_and_taken_back_with_it(agent, script, stream):
    tools = [*TOOLS, {"type": "namespace", "name": "maths", "description": "Sums.", "tools": TOOLS}]
    prompts = script(CALL.replace("add", "maths__add") + CALL)
    calls = respond(agent, stream, input="Hi", tools=tools).output
    assert [(call.namespace, call.name) for call in calls] == [("maths", "add"), (None, "add")]
    respond(agent, input=[call.model_dump(exclude_none=True) for call in calls], tools=tools)
    assert "Sums." in prompts[-1] and CALL.replace("add", "maths__add") + CALL in prompts[-1]


@pytest.mark.parametrize("key", ["input", "patch"])
def test_a_custom_tool_gets_its_text(agent, script, key):
    text = 'a "b"\n\\c'
    tools = [
        {"type": "custom", "name": "edit", "format": {"type": "grammar", "syntax": "lark", "definition": "start:"}}
    ]
    prompts = script(f"<tool_call>{json.dumps({'name': 'edit', 'arguments': {key: text}})}</tool_call>")
    (call,) = respond(agent, input="Hi", tools=tools).output
    events = list(agent.openai.responses.create(model="", input="Hi", tools=tools, stream=True))
    streamed = "".join(event.delta for event in events if event.type == "response.custom_tool_call_input.delta")
    assert (call.type, call.input, streamed, events[-1].response.output[0].input) == ("custom_tool_call", *[text] * 3)
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done."}
    respond(agent, input=[call.model_dump(exclude_none=True), result], tools=tools)
    assert "start:" in prompts[-1] and json.dumps({"input": text}) + "}</tool_call>|tool: Done.|" in prompts[-1]


def test_reasoning_comes_back_from_its_encrypted_content_alone(agent, script):
    prompts = script("<think>Hm.</think>Yes.")
    reply = respond(agent, input="Hi", include=["reasoning.encrypted_content"], prompt_cache_key="k")
    assert (reply.temperature, reply.top_p, reply.prompt_cache_key) == (0, 1, "k")
    assert reply.completed_at >= reply.created_at
    thought = {"type": "reasoning", "summary": [], "encrypted_content": reply.output[0].encrypted_content}
    respond(agent, input=[thought, {"role": "user", "content": "So?"}])
    assert "<think>Hm.</think>" in prompts[-1]
