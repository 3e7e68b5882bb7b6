import json
import threading
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from infer_server.runner import LocalRunner

HELLO = [{"role": "user", "content": "Hello"}]
START = '<tool_call>{"name": "save", "arguments": {"text": "one two'
FUNCTION = {"name": "save", "parameters": {"type": "object"}}
REQUESTS = {
    "/v1/chat/completions": {"messages": HELLO, "tools": [{"type": "function", "function": FUNCTION}]},
    "/v1/responses": {"input": "Hello", "tools": [{"type": "function", **FUNCTION}]},
    "/v1/messages": {"messages": HELLO, "max_tokens": 200, "tools": [{"name": "save", "input_schema": {}}]},
}
SIGNS_OF_LIFE = dict(zip(REQUESTS, (b": keep-alive", b"event: response.in_progress", b"event: ping"), strict=True))

every_api = pytest.mark.parametrize("path", REQUESTS)


def opened(server, path, **more):
    return server.send(path, REQUESTS[path] | {"stream": True} | more).getresponse()


def arguments_in(line):
    data = json.loads(line[6:]) if line.startswith(b"data: {") else {}
    if data.get("choices"):
        return "".join(call["function"]["arguments"] for call in data["choices"][0]["delta"].get("tool_calls", ()))
    if data.get("type") == "response.function_call_arguments.delta":
        return data["delta"]
    return data["delta"].get("partial_json", "") if data.get("type") == "content_block_delta" else ""


def wait_for_signs_of_life(response, path):
    count = 0
    while count < 3:
        line = response.readline()
        assert line, "the stream has ended"
        count += line.startswith(SIGNS_OF_LIFE[path])


@every_api
def test_arguments_arrive_before_the_call_is_whole(serve, agent_file, script, steps, path):
    server = serve(agent_file, {"prefill_chunk": 1024})
    script(START + ' three"}}</tool_call>')
    steps.allowed = len(START)
    with opened(server, path) as response:
        arguments = ""
        while arguments != '{"text": "one two':
            line = response.readline()
            assert line, "the stream has ended"
            arguments += arguments_in(line)
        steps.allowed = None
        assert arguments + "".join(map(arguments_in, response)) == '{"text": "one two three"}'


@every_api
def test_a_call_that_breaks_off_is_text_and_its_arguments_are_no_json(agent, script, path):
    script(START + '"}, "oops": 1}')
    with opened(agent, path) as response:
        lines = list(response)
    assert "".join(map(arguments_in, lines)) == '{"text": "one two", "text": null'
    assert b"<tool_call>" in b"".join(lines)


@every_api
def test_a_stream_shows_life_while_the_model_is_busy(serve, agent_file, steps, monkeypatch, path):
    server = serve(agent_file)
    monkeypatch.setattr("infer_server.request.KEEP_ALIVE_S", 0.05)
    steps.allowed = 0
    with opened(server, path) as response:
        wait_for_signs_of_life(response, path)


def test_a_fault_gets_its_status_however_long_the_model_took_to_load(agent, monkeypatch):
    @asynccontextmanager
    async def lease_after_an_hour(*given, **more):
        async with lease(*given, **more) as runner:
            clock.perf_counter = lambda: time.perf_counter() + 3600
            yield runner

    lease = agent.manager.lease
    clock = SimpleNamespace(perf_counter=time.perf_counter)
    monkeypatch.setattr("infer_server.request.time", clock)
    monkeypatch.setattr(agent.manager, "lease", lease_after_an_hour)
    with opened(agent, "/v1/messages", temperature=-1) as response:
        assert response.status == 400


@every_api
def test_a_stream_begins_while_its_prompt_is_prepared_and_then_tells_of_a_fault(agent, monkeypatch, path):
    may_go_on, prepare = threading.Event(), LocalRunner._open_stream
    monkeypatch.setattr("infer_server.request.KEEP_ALIVE_S", 0.05)
    monkeypatch.setattr(LocalRunner, "_open_stream", lambda *given: may_go_on.wait(60) and prepare(*given))
    with opened(agent, path, temperature=-1) as response:
        wait_for_signs_of_life(response, path)
        may_go_on.set()
        assert b"temperature cannot be -1" in response.read()


def test_the_official_clients_read_through_signs_of_life(agent, script, monkeypatch):
    monkeypatch.setattr("infer_server.request.KEEP_ALIVE_S", 0.002)
    script("<think>Hm, well.</think>Yes.")
    with agent.openai.chat.completions.stream(model="", messages=HELLO) as events:
        assert events.get_final_completion().choices[0].message.content == "Yes."
    with agent.openai.responses.stream(model="", input="Hello") as events:
        assert events.get_final_response().output_text == "Yes."
    hidden = {"type": "adaptive", "display": "omitted"}
    with agent.anthropic.messages.stream(model="", messages=HELLO, max_tokens=99, thinking=hidden) as events:
        assert events.get_final_text() == "Yes."
