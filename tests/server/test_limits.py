import json
import socket
from contextlib import ExitStack, suppress

import pytest

from infer_server import connections, uploads

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
ECHO = {"prompt": list(range(1, 300)), "max_tokens": 1, "echo": True, "logprobs": 20}


def connected(server, data=b""):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect(("127.0.0.1", server.port))
    client.sendall(data)
    return client


def read_until_closed(client):
    data = bytearray()
    with suppress(ConnectionResetError):
        while piece := client.recv(1 << 16):
            data += piece
    return bytes(data)


@pytest.fixture
def impatient(monkeypatch):
    for name in ("FIRST_REQUEST_S", "IDLE_S", "STALL_S"):
        monkeypatch.setattr(connections, name, 0.5)
    monkeypatch.setattr(connections, "CHECK_EVERY_S", 0.05)


@pytest.mark.parametrize("sent", [b"", b"GET /hea", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nGET /hea"])
def test_a_connection_that_asks_for_nothing_is_dropped(server, impatient, sent):
    with connected(server, sent) as client:
        assert read_until_closed(client).count(b"200 OK") == sent.count(b"Host")


def test_a_body_that_pauses_is_refused(server, impatient, monkeypatch):
    monkeypatch.setattr(uploads, "PAUSE_S", 0.1)
    with connected(server, HEAD % 10 + b"{") as client:
        assert read_until_closed(client).startswith(b"HTTP/1.1 408")


def test_a_client_that_stops_reading_loses_its_places(serve, impatient):
    server = serve("qwen3", {"sequences": 4}, max_queue=124)
    body = json.dumps(ECHO | {"n": 128, "stream": True}).encode()
    with connected(server, HEAD % len(body) + body) as client:
        assert client.recv(12) == b"HTTP/1.1 200"
        server.until(lambda: server.call("/v1/completions", {"prompt": "a", "max_tokens": 1}).status == 200)
        assert b"[DONE]" not in read_until_closed(client)


def test_a_slow_answer_is_no_idle_connection(serve, steps, impatient):
    server = serve("qwen3")
    steps.allowed = 0
    waiting = server.send("/v1/completions", {"prompt": "a", "max_tokens": 1})
    for _ in range(2):
        with connected(server) as idle:
            read_until_closed(idle)
    steps.allowed = None
    assert server.receive(waiting).status == 200


def test_idle_connections_give_way_to_new_ones(serve, monkeypatch):
    server = serve("qwen3")
    monkeypatch.setattr(connections, "_max_connections", lambda: 4)
    monkeypatch.setattr(connections, "FIRST_REQUEST_S", 600)
    with ExitStack() as stack:
        oldest, *_ = (stack.enter_context(connected(server)) for _ in range(8))
        assert server.call("/health").status == 200 and read_until_closed(oldest) == b""


def test_large_bodies_take_turns_and_small_ones_pass(server):
    large = json.dumps({"prompt": "ebb flow " * 200_000}).encode()
    with ExitStack() as stack:
        clients = [stack.enter_context(connected(server, HEAD % len(large) + large[:-1])) for _ in range(2)]
        assert server.call("/v1/completions", {"prompt": "a", "max_tokens": 1}).status == 200
        for client in clients:
            client.sendall(large[-1:])
            assert client.recv(12) == b"HTTP/1.1 400"
    assert [server.call("/v1/completions", large).json["error"]["code"] for _ in range(3)] == [
        "context_length_exceeded"
    ] * 3


def test_a_body_of_countless_objects_is_refused_but_not_text_that_looks_so(server):
    countless = [{}] * (uploads.MAX_MEMBERS + 1)
    assert server.call("/tokenize", {"prompt": "a", "notes": countless}).status == 413
    assert server.call("/tokenize", {"prompt": "a", "notes": json.dumps(countless)}).status == 200


def test_log_probabilities_are_bounded_before_the_work_begins(serve):
    server = serve("qwen3", max_logprobs=10_000)
    assert server.call("/v1/completions", ECHO).status == 200
    assert "--max-logprobs" in server.call("/v1/completions", ECHO | {"n": 2}).json["error"]["message"]
    chat = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 49, "n": 50}
    assert server.call("/v1/chat/completions", chat | {"max_tokens": 5}).status == 400
    assert server.call("/v1/chat/completions", chat | {"ignore_eos": True}).json["usage"]["completion_tokens"] == 200
