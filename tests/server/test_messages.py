import json

import anthropic
import pytest

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
TOOLS = [{"name": "add", "input_schema": SCHEMA}]
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'

both_ways = pytest.mark.parametrize("stream", [False, True])


def create(server, stream=False, **options):
    options = {"model": "tiny", "messages": HELLO, "max_tokens": 200} | options
    if not stream:
        return server.anthropic.messages.create(**options)
    with server.anthropic.messages.stream(**options) as events:
        return events.get_final_message()


@both_ways
def test_a_reply_is_the_one_that_python_gives(server, stream):
    system = "Be brief. " * 10
    wanted = server.model.chat([{"role": "system", "content": system}, *HELLO], max_tokens=9)
    create(server, system=system, max_tokens=1)  # Python's calls share no cached prefix with the server's.
    reply = create(server, stream, system=system, max_tokens=9)
    assert (reply.content[0].text, reply.stop_reason, reply.usage.output_tokens) == (wanted.text, "max_tokens", 9)
    counted = server.anthropic.messages.count_tokens(model="tiny", system=system, messages=HELLO).input_tokens
    assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == counted == wanted.usage.prompt_tokens
    assert reply.usage.cache_read_input_tokens


def test_more_tokens_can_be_counted_than_the_context_holds(agent):
    counted = agent.anthropic.messages.count_tokens(model="tiny", messages=[{"role": "user", "content": "a" * 3000}])
    assert counted.input_tokens == 3000 + len("^user: |assistant: <think></think>")


@both_ways
def test_the_reason_to_stop_is_given(agent, script, stream):
    script("one two")
    ended, stopped = create(agent, stream), create(agent, stream, stop_sequences=["x", " t"])
    assert (ended.content[0].text, ended.stop_reason, ended.stop_sequence) == ("one two", "end_turn", None)
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("one", "stop_sequence", " t")


@both_ways
def test_thinking_text_and_tool_use_are_blocks_and_can_be_sent_back(agent, script, stream):
    prompts = script(f"<think>Hm.</think>Adding.{CALL}")
    reply = create(agent, stream, tools=TOOLS, thinking={"type": "enabled", "budget_tokens": 100})
    thought, text, use = reply.content
    assert (thought.thinking, text.text, use.name, use.input) == ("Hm.", "Adding.", "add", {"a": 1})
    assert reply.stop_reason == "tool_use"

    blocks = [{"type": "tool_result", "tool_use_id": use.id, "content": "3"}, {"type": "text", "text": "And?"}]
    turns = [*HELLO, {"role": "assistant", "content": reply.content}, {"role": "user", "content": blocks}]
    create(agent, messages=turns, tools=TOOLS)
    assert prompts[-1].endswith(f"<think>Hm.</think>Adding.{CALL}|tool: 3|user: And?|assistant: <think></think>")


@both_ways
def test_a_last_message_of_the_assistants_is_continued(agent, script, stream):
    prompts, messages = script(" sky."), [*HELLO, {"role": "assistant", "content": "The"}]
    assert create(agent, stream, messages=messages).content[0].text == " sky."
    assert prompts[-1].endswith("user: Hello|assistant: <think></think>The")
    assert agent.anthropic.messages.count_tokens(model="tiny", messages=messages).input_tokens == len(prompts[-1])


def test_messages_of_one_role_in_a_row_are_one_turn(agent, script):
    prompts, roles = script(""), ["system", "user", "user", "assistant", "assistant", "user"]
    create(agent, system="S", messages=[{"role": role, "content": str(n)} for n, role in enumerate(roles)])
    assert "system: S\n\n0|user: 1\n\n2|assistant: 3\n\n4|user: 5|" in prompts[-1]


def test_redacted_thinking_is_dropped_and_a_failed_call_says_so(agent, script):
    said = [
        {"type": "redacted_thinking", "data": "x"},
        {"type": "tool_use", "id": "1", "name": "add", "input": {"a": 1}},
    ]
    result = [{"type": "tool_result", "tool_use_id": "1", "content": "No.", "status": "failed"}]
    prompts = script("")
    create(agent, messages=[*HELLO, {"role": "assistant", "content": said}, {"role": "user", "content": result}])
    assert f"|assistant: {CALL}|tool: Error: No.|" in prompts[-1]


@both_ways
def test_thinking_that_is_omitted_still_comes_back_to_the_model(agent, script, stream):
    prompts = script("<think>Hm.</think>Yes.")
    reply = create(agent, stream, thinking={"type": "adaptive", "display": "omitted"})
    thought, said = reply.content
    assert (thought.thinking, said.text, reply.usage.output_tokens_details.thinking_tokens) == ("", "Yes.", 3)
    create(agent, messages=[*HELLO, {"role": "assistant", "content": reply.content}, *HELLO])
    assert "|assistant: <think>Hm.</think>Yes.|" in prompts[-1]


def test_old_thinking_is_cleared_on_request(agent, script):
    prompts = script("")
    messages = [*HELLO]
    for thought in ("One.", "Two."):
        messages += [{"role": "assistant", "content": [{"type": "thinking", "thinking": thought}]}, *HELLO]
    edit = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}}
    request = {"model": "", "messages": messages, "max_tokens": 1}
    (applied,) = agent.anthropic.beta.messages.create(
        **request, context_management={"edits": [edit]}
    ).context_management.applied_edits
    assert (applied.cleared_thinking_turns, applied.cleared_input_tokens) == (1, 4)
    assert "One." not in prompts[-1] and "Two." in prompts[-1]


def test_every_block_with_text_reaches_the_model(agent, script):
    prompts = script("")
    document = {"type": "document", "title": "T1", "source": {"type": "text", "media_type": "text/plain", "data": "T2"}}
    found = {"type": "search_result", "title": "T3", "source": "T4", "content": [{"type": "text", "text": "T5"}]}
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "T6"}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "tool_reference", "tool_name": "T7"}]}
    added = {"type": "tool_definition", "definition": {"name": "T8", "input_schema": {}, "input_examples": [{"T9": 1}]}}
    changes = [
        {"type": "tool_addition", "tool": added},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "add"}},
    ]
    messages = [
        {"role": "user", "content": [document, found]},
        {"role": "system", "content": "Passing.", "clear_at": "next_user_message"},
        {"role": "assistant", "content": [search]},
        {"role": "user", "content": [result]},
        {"role": "system", "content": [{"type": "text", "text": "T0"}, *changes], "output_config": {"effort": "low"}},
    ]
    create(agent, messages=messages, tools=TOOLS)
    assert all(f"T{n}" in prompts[-1] for n in range(10))
    assert "Passing." not in prompts[-1] and '"add"' not in prompts[-1]


def test_a_format_and_a_tool_choice_are_enforced(server):
    (block,) = create(server, output_config={"format": {"type": "json_schema", "schema": SCHEMA}}).content
    assert json.loads(block.text) in ({"a": 1}, {"a": 2})
    for choice in ({"type": "tool", "name": "add"}, {"type": "any", "disable_parallel_tool_use": True}):
        (use,) = create(server, tools=TOOLS, tool_choice=choice).content
        assert use.input in ({"a": 1}, {"a": 2})


def test_the_clients_tool_runner_goes_on_without_a_thread(agent, script):
    @anthropic.beta_tool
    def add(a: int) -> str:
        """Adds."""
        return f"got {a}"

    prompts, options = script(CALL), {"model": "tiny", "messages": HELLO, "max_tokens": 200}
    agent.anthropic.beta.messages.tool_runner(tools=[add], max_iterations=2, **options).until_done()
    assert f"assistant: {CALL}|tool: got 1|" in prompts[-1]
