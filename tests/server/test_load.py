"""Many clients, clients that leave, and a device that fails."""

import anthropic
import openai
import pytest

from devices import require
from infer.backend import DeviceLost
from infer.buffers import OutOfMemory

PATH, HELLO = "/v1/completions", [{"role": "user", "content": "Hello"}]
SHORT, LONG = {"prompt": [1], "max_tokens": 1}, {"prompt": [2], "max_tokens": 2000, "ignore_eos": True}


@pytest.mark.parametrize(
    "body",
    [
        LONG,
        LONG | {"stream": True},
        LONG | {"prompt": [3] * 2000},
        LONG | {"prompt": [3] * 2000, "stream": True},
        LONG | {"n": 3},
    ],
    ids=["plain", "streamed", "plain, in its prompt", "streamed, in its prompt", "with choices waiting"],
)
def test_work_stops_when_the_client_leaves(serve, steps, body):
    server, steps.allowed = serve("qwen3", {"sequences": 1}), 2
    connection = server.send(PATH, body)
    server.until(lambda: steps.begun == 3)
    connection.close()
    server.until(lambda: server.metric("infer_requests_total", status="499"))
    steps.allowed = None
    assert server.call(PATH, SHORT).status == 200 and steps.begun == 4


@pytest.mark.parametrize(
    ("case", "path", "body"),
    [
        ("qwen3", "/score", {"prompt": [1], "continuations": [[2] * 100] * 10}),
        ("qwen3-embedding", "/v1/embeddings", {"input": [[number] * 100 for number in range(1, 11)]}),
    ],
)
def test_scoring_and_embedding_stop_at_the_next_step_when_the_client_leaves(serve, steps, case, path, body):
    server = serve(case, {"prefill_chunk": 64, "sequences": 1})
    steps.allowed = 1
    connection = server.send(path, body)
    server.until(lambda: steps.begun == 2)
    connection.close()
    server.until(lambda: server.metric("infer_requests_total", status="499"))  # The model is still in its step.
    steps.allowed = None
    short = {"prompt": [1], "continuations": [[2]]} if path == "/score" else {"input": [1]}
    assert server.call(path, short).status == 200 and steps.begun == 3


def test_a_full_queue_refuses_until_there_is_room(serve, steps):
    server, steps.allowed = serve("qwen3", {"sequences": 1}, max_queue=2), 0
    running = server.send(PATH, SHORT)
    server.until(lambda: steps.begun)
    staying, leaving = server.send(PATH, SHORT), server.send(PATH, LONG)
    server.until(lambda: server.metric("infer_waiting") == 2)
    assert server.metric("infer_running") == 1 and server.call("/health").status == 200
    with pytest.raises(openai.RateLimitError) as raised:
        server.openai.chat.completions.create(model="tiny", messages=HELLO)
    assert raised.value.response.headers["Retry-After"] == "1"
    with pytest.raises(anthropic.RateLimitError):
        server.anthropic.messages.create(model="tiny", messages=HELLO, max_tokens=1)
    assert server.call(PATH, SHORT | {"n": 4}).status == 413

    leaving.close()
    server.until(lambda: server.metric("infer_waiting") == 1)
    late, steps.allowed = server.send(PATH, SHORT), None
    assert [server.receive(each).status for each in (running, staying, late)] == [200] * 3 and steps.begun == 3


@pytest.mark.parametrize("case", ["qwen3", "qwen35"])
def test_each_of_many_replies_is_what_it_would_be_alone(serve, case):
    server = serve(case, {"sequences": 5})
    prompts = [f"The code word is w{n * 7919}. " * (1 + n % 5) + "Say it" for n in range(16)]
    bodies = [{"prompt": prompt, "max_tokens": 8 + n, "logprobs": 0} for n, prompt in enumerate(prompts)]
    together = [server.receive(each) for each in [server.send(PATH, body) for body in bodies]]
    alone = [server.call(PATH, body) for body in bodies]
    assert [each.json["choices"] for each in together] == [each.json["choices"] for each in alone]


def test_a_lost_device_ends_streams_with_an_error_and_fails_health(serve, steps):
    server, steps.allowed = serve("qwen3"), 0
    chat = server.openai.chat.completions.create(model="tiny", messages=HELLO, stream=True)
    message = server.anthropic.messages.create(model="tiny", messages=HELLO, max_tokens=9, stream=True)
    response = server.openai.responses.create(model="tiny", input="Hello", stream=True)
    assert server.call("/health").status == 200
    steps.error, steps.allowed = DeviceLost("the device was reset."), None
    for stream, error in ((chat, openai.APIError), (message, anthropic.APIError)):
        with pytest.raises(error, match="the device was reset"):
            list(stream)
    assert list(response)[-1].response.error.code == "server_error"
    assert server.call("/health").status == server.call(PATH, SHORT).status == 503


@pytest.mark.parametrize(("error", "status"), [(OutOfMemory("no room."), 503), (ZeroDivisionError("private"), 500)])
def test_a_failure_of_the_servers_own_is_not_blamed_on_the_client_and_passes(server, steps, error, status):
    steps.error = error
    reply, steps.error = server.call(PATH, SHORT), None
    assert (reply.status, reply.json["error"]["type"]) == (status, "server_error") and "private" not in reply.text
    assert server.call(PATH, SHORT).status == server.call("/health").status == 200


def test_requests_that_outlast_a_shutdown_are_told_so(serve, steps, monkeypatch):
    server, steps.allowed, closing = serve("qwen3", drain_timeout=0), 1, []
    plain, streamed = server.send(PATH, LONG), server.send(PATH, LONG | {"stream": True})
    server.until(lambda: server.metric("infer_running") + server.metric("infer_waiting") == 2)
    monkeypatch.setattr(server.model, "close", lambda close=server.model.close: closing.append(True) or close())
    server.stop()
    server.until(lambda: closing)
    steps.allowed = None
    assert server.receive(plain).status == 503 and '"server_error"' in server.receive(streamed).text


def test_metrics_count_requests_and_tokens(serve):
    server = serve("qwen3")
    for stream in (False, True):
        server.call(PATH, LONG | {"prompt": [1, 2, 3], "max_tokens": 5, "stream": stream})
    server.call("/v1/models/any-name")
    server.call("/any-path")
    server.until(lambda: server.metric("infer_requests_total", route="other", status="404") == 1)
    assert server.metric("infer_requests_total", route=PATH, status="200") == 2
    assert [server.metric("infer_tokens_total", model="tiny", kind=kind) for kind in ("prompt", "completion")] == [
        6,
        10,
    ]
    assert server.metric("infer_first_token_seconds_count") == 1 and "any-" not in server.call("/metrics").text


def test_the_metrics_count_the_cache_of_experts(serve):
    require("vulkan")
    server = serve("qwen3moe", {"expert_cache": 3}, backend="vulkan")
    names, counts = ("infer_expert_hits_total", "infer_expert_misses_total"), []
    for _ in range(2):
        assert server.call(PATH, SHORT).status == 200
        counts.append([server.metric(name) for name in names])
    (hits, misses), later = counts
    assert misses > 0 and later == [hits + 4, misses]  # The same two experts in each of two layers.
