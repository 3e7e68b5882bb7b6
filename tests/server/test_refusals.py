import anthropic
import openai
import pytest

HELLO = [{"role": "user", "content": "Hello"}]
CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
BEGUN = [*HELLO, {"role": "assistant", "content": "The"}]
F = {"type": "function", "name": "f"}
COMPACT = {"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": 1}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}}
SOUND = {
    CHAT: {"messages": HELLO, "max_tokens": 1},
    COMPLETIONS: {"prompt": "a", "max_tokens": 1},
    RESPONSES: {"input": "a", "max_output_tokens": 1},
    MESSAGES: {"messages": HELLO, "max_tokens": 1},
    "/score": {"prompt": "a", "continuations": ["b"]},
    "/tokenize": {"prompt": "a"},
    "/v1/embeddings": {"input": "a"},
}


def message_of(reply, path, status=400):
    """The error's words, if it has its API's shape."""
    assert reply.status == status
    if path == MESSAGES:
        assert reply.json["type"] == "error" and reply.json["error"].keys() == {"type", "message"}
    else:
        assert reply.json["error"].keys() == {"message", "type", "param", "code"}
    return reply.json["error"]["message"]


@pytest.mark.parametrize(
    ("path", "change", "words"),
    [
        (CHAT, {"messages": None}, "messages is missing"),
        (CHAT, {"messages": []}, "messages cannot be []"),
        (CHAT, {"messages": [{"role": "king", "content": "a"}]}, "unknown role"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "text", "text": 1}]}]},
            "[0].content[0].text cannot",
        ),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "'input_audio', which is not"),
        (CHAT, {"temperature": -1}, "temperature cannot be -1"),
        (CHAT, {"max_tokens": True}, "max_tokens cannot be True"),
        (CHAT, {"n": 0}, "n cannot be 0"),
        (CHAT, {"logit_bias": {"99999": 1}}, "99999"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"grammar": "root ::= 'a'"}, "grammar is not supported"),
        (CHAT, {"typical_p": 0.5}, "typical_p is not supported"),
        (CHAT, {"repeat_penalty": 2, "repeat_last_n": 64}, "repeat_last_n is not supported"),
        (CHAT, {"repeat_penalty": 2, "repetition_penalty": 3}, "two values"),
        (CHAT, {"add_generation_prompt": False}, "add_generation_prompt"),
        (CHAT, {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0]"),
        (CHAT, {"modalities": ["audio"]}, "modalities[0]"),
        (CHAT, {"web_search_options": {}}, "web_search_options is not supported"),
        (CHAT, {"tool_choice": "required"}, "no tools"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "cannot set 'messages'"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, "json_schema"),
        (CHAT, {"response_format": {"type": "json_object"}, "json_schema": {}}, "both set"),
        (COMPLETIONS, {"prompt": []}, "prompt cannot be []"),
        (COMPLETIONS, {"prompt": "", "echo": True}, "empty"),
        (COMPLETIONS, {"prompt": [1, 99999], "echo": True}, "99999"),
        (COMPLETIONS, {"prompt": HELLO}, "prompt[0] cannot"),
        (COMPLETIONS, {"suffix": "b"}, "suffix"),
        (COMPLETIONS, {"best_of": 3}, "best_of"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "'resp_1' not found"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "'msg_1' not found"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "logprobs"),
        (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        (RESPONSES, {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [F]}}, "'f', which is not in"),
        (RESPONSES, {"tools": [F | {"allowed_callers": ["programmatic"]}]}, "tools[0].allowed_callers"),
        (MESSAGES, {"max_tokens": None}, "max_tokens is missing"),
        (MESSAGES, {"context_management": {"edits": [COMPACT]}}, "edits[0] is due"),
        (MESSAGES, {"messages": [{"role": "user", "content": [PDF]}]}, "content[0].source has the type 'base64'"),
        (MESSAGES, {"messages": BEGUN, "regex": "a"}, "continued with a format"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0]"),
        (MESSAGES, {"container": "a"}, "container is not supported"),
        ("/score", {"continuations": "b"}, "continuations cannot"),
        ("/tokenize", {"messages": HELLO}, "either"),
        ("/v1/embeddings", {}, "embedding model"),
    ],
)
def test_what_is_wrong_or_unsupported_is_refused_by_name(server, path, change, words):
    assert words in message_of(server.call(path, SOUND[path] | change), path)


@pytest.mark.parametrize("path", SOUND)
def test_a_body_that_is_not_a_json_object_is_refused(server, path):
    for body in (b"", b"{", b"\xff", b"[]", b"1", b'{"model": NaN}', b"[" * 10**5):
        message_of(server.call(path, body), path)


@pytest.mark.parametrize(
    ("path", "change", "param"),
    [
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"max_tokens": None, "max_completion_tokens": -5}, "max_completion_tokens"),
        (CHAT, {"messages": [{"role": "king", "content": "a"}]}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": "a b " * 3000}]}, "messages"),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
            "response_format",
        ),
        (CHAT, {"tools": [{"function": {"name": "f"}}] * 2}, "tools"),
        (RESPONSES, {"input": "a b " * 3000, "stream": True}, "input"),
        (RESPONSES, {"max_output_tokens": -5}, "max_output_tokens"),
        (COMPLETIONS, {"prompt": ["a", "a b " * 3000]}, "prompt"),
    ],
)
def test_an_error_names_the_field_as_the_request_does(server, path, change, param):
    assert server.call(path, SOUND[path] | change).json["error"]["param"] == param


def test_null_and_what_cannot_change_the_answer_are_accepted(server):
    more = {"audio": None, "stop": None, "user": "me", "store": False, "metadata": {"a": "b"}, "service_tier": "auto"}
    assert server.call(CHAT, SOUND[CHAT] | more).status == 200


@pytest.mark.parametrize(
    ("path", "change"),
    [
        (CHAT, {"stop": "", "tools": [], "top_k": -1, "stream_options": {"continuous_usage_stats": True}}),
        (CHAT, {"stop": ["}", ""], "response_format": {"type": "json_object"}}),
        (CHAT, {"messages": [{"role": "assistant", "reasoning": "Hm."}, {**HELLO[0], "cache_control": {}}]}),
        (RESPONSES, {"tools": [{"type": "function", "name": "f", "strict": True, "defer_loading": False}]}),
        (RESPONSES, {"max_tool_calls": 1, "include": ["web_search_call.results"], "reasoning": {"mode": "standard"}}),
        (RESPONSES, {"tools": [{"type": "function", "name": "f", "allowed_callers": ["direct"], "async": False}]}),
        (MESSAGES, {"diagnostics": {}, "tools": [{"name": "f", "input_schema": {}, "allowed_callers": ["direct"]}]}),
        (CHAT, {"typical_p": 1, "mirostat": 0, "repeat_last_n": 64, "num_ctx": 8192, "verbosity": "low"}),
        (CHAT, {"tools": [{"type": "web_search"}], "user": {"id": 1}, "reasoning": {"effort": "low"}}),
        (CHAT, {"max_tokens": 1.0, "tools": [{"function": {"name": "f", "parameters": {"required": None}}}]}),
        (RESPONSES, {"client_metadata": {}, "truncation": "auto", "tools": [{"type": "web_search"}]}),
        (MESSAGES, {"messages": BEGUN[1:]}),
        (MESSAGES, {"messages": BEGUN, "thinking": {"type": "adaptive"}}),
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search", "max_uses": 8}]}),
        (MESSAGES, {"stop_sequences": [], "tools": [{"name": "f", "input_schema": {}, "strict": True}]}),
    ],
)
def test_what_clients_send_by_habit_is_accepted(server, path, change):
    assert server.call(path, SOUND[path] | change).status == 200


def test_unknown_routes_and_methods_have_the_same_shape(server):
    assert "no route" in message_of(server.call("/v1/audio/speech", {}), "", 404)
    assert "no route for GET" in message_of(server.call(MESSAGES), MESSAGES, 405)
    assert "--admin" in message_of(server.call("/admin/models/unload", {"model": "tiny"}), "", 404)
    assert server.call("/docs").status == 404


def test_only_the_servers_own_names_are_answered(serve):
    server = serve("qwen3", hosts=("Models.test",))
    for host in ("localhost:1", "127.0.0.1", "[::1]:8000", "models.test:443"):
        assert server.call("/health", headers={"Host": host}).status == 200
    for host in ("other.test", "localhost.other.test", "127.0.0.1.other.test", "[", ""):
        assert "--allow-host" in message_of(server.call("/health", headers={"Host": host}), "", 403)
    assert server.call("/health", headers={"Origin": "https://models.test"}).status == 200


def test_pages_of_other_sites_are_refused(server):
    for origin in ("http://other.test", "null", "http://127.0.0.1:1"):
        message_of(server.call(CHAT, SOUND[CHAT], {"Origin": origin, "Content-Type": "text/plain"}), CHAT, 403)
    reply = server.call(CHAT, SOUND[CHAT], {"Origin": server.url})
    assert reply.status == 200 and "Access-Control-Allow-Origin" not in reply.headers


def test_a_key_guards_all_but_the_page_and_health(serve):
    server = serve("qwen3", api_key="secret")
    assert server.openai.models.list().data and server.anthropic.models.list().data
    with pytest.raises(openai.AuthenticationError):
        server.openai.with_options(api_key="secreT").models.list()
    with pytest.raises(anthropic.AuthenticationError) as raised:
        server.anthropic.with_options(api_key="secre").messages.create(model="tiny", **SOUND[MESSAGES])
    assert raised.value.body["error"]["type"] == "authentication_error"
    for path in (*SOUND, "/metrics", "/v1/models", "/nowhere"):
        for headers in ({}, {"x-api-key": "é"}):
            message_of(server.call(path, SOUND.get(path), headers), path, 401)
    assert [server.call(path, headers={}).status for path in ("/", "/page/main.js", "/health")] == [200] * 3


def test_a_large_body_is_refused_whether_or_not_it_says_its_length(serve):
    server = serve("qwen3", max_body=1000)
    assert server.call("/tokenize", {"prompt": "a" * 900}).status == 200
    for body in (b" " * 1001, iter([b" " * 600] * 2)):
        reply = server.call(MESSAGES, body)
        assert "1000 bytes" in message_of(reply, MESSAGES, 413) and reply.json["error"]["type"] == "request_too_large"


def test_a_prompt_longer_than_the_context_is_refused_with_both_sizes(serve, agent_file):
    server = serve(agent_file, {"context": 128})
    for stream in (False, True):
        reply = server.call(COMPLETIONS, {"prompt": [1] * 200, "stream": stream})
        assert "200 tokens, and the context holds 128" in message_of(reply, COMPLETIONS)
        assert reply.json["error"]["code"] == "context_length_exceeded"
        messages = [{"role": "user", "content": "a" * 200}]
        for path, key in ((CHAT, "messages"), (RESPONSES, "input"), (MESSAGES, "messages")):
            assert "holds 128" in message_of(server.call(path, SOUND[path] | {key: messages, "stream": stream}), path)
    assert "maximum context length is 128 tokens" in message_of(server.call(CHAT, {"messages": messages}), CHAT)
    too_long = message_of(server.call(MESSAGES, SOUND[MESSAGES] | {"messages": messages}), MESSAGES)
    count = server.call(f"{MESSAGES}/count_tokens", {"messages": messages}).json["input_tokens"]
    assert too_long.startswith(f"prompt is too long: {count} tokens > 128 maximum")
    assert "prompt[1] has" in message_of(server.call(COMPLETIONS, {"prompt": ["a", "a" * 200]}), COMPLETIONS)

    reply = server.call(COMPLETIONS, {"prompt": [1] * 120, "max_tokens": 10**6, "ignore_eos": True}).json
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", 8)
    reply = server.call(MESSAGES, {"messages": HELLO, "max_tokens": 10**6, "ignore_eos": True}).json
    assert reply["stop_reason"] == "model_context_window_exceeded"
