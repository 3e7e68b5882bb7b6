import json
from contextlib import closing
from http.client import HTTPConnection

import pytest

from infer import InferError
from infer_server.config import Config
from infer_server.origins import AllowedOrigins

APP = "app://obsidian.md"
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,x-stainless-os",
    "Access-Control-Request-Private-Network": "true",
}


def exchange(server, method, headers, body=None):
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        connection.request(method, "/v1/completions", body and json.dumps(body), headers)
        response = connection.getresponse()
        response.read()
        return response.status, response.headers


@pytest.mark.parametrize(
    ("typed", "allowed", "refused"),
    [
        (" HTTP://LocalHost:3000/ ", ["http://localhost:3000"], ["http://localhost:30001", "https://localhost:3000"]),
        ("https://a.test:443", ["https://a.test"], ["https://a.test.b.test", "https://axtest", "https://a.test:8"]),
        ("http://localhost:*", ["http://localhost", "http://localhost:5173"], ["http://localhost.a.test"]),
        ("https://*.a.test/*", ["https://b.c.a.test"], ["https://a.test", "https://ba.test", "https://b.test/.a.test"]),
        ("app://", [APP, "app://."], ["myapp://a", "null"]),
        ("vscode-webview://*", ["vscode-webview://1a2B3c"], ["https://vscode-webview"]),
        ("http://[::1]:8080", ["http://[::1]:8080"], ["http://1:8080"]),
        ("https://Bücher.test", ["https://xn--bcher-kva.test"], ["https://bucher.test"]),
        ("null, file://,", ["null", "file://"], ["https://null"]),
        ("*", ["https://a.test", "null"], [None]),
    ],
)
def test_an_origin_is_taken_as_people_type_it(typed, allowed, refused):
    origins = AllowedOrigins([typed])
    assert [origin for origin in (*allowed, *refused) if origins.allows(origin)] == allowed


@pytest.mark.parametrize("typed", ["", "localhost:3000", "https://a.test/chat", "https://*a.test", "http://a..test"])
def test_what_is_no_origin_is_refused_at_the_start(typed):
    with pytest.raises(InferError, match="--allow-origin cannot be"):
        Config(origins=(typed,))


def test_no_origin_is_allowed_by_default(agent):
    status, headers = exchange(agent, "OPTIONS", {"Origin": APP, **PREFLIGHT})
    assert status == 403 and not [name for name in headers if name.lower().startswith("access-control")]


def test_an_allowed_page_can_read_answers_streams_and_errors(serve, agent_file):
    server = serve(agent_file, origins=("app://*",), api_key="secret")
    status, headers = exchange(server, "OPTIONS", {"Origin": APP, **PREFLIGHT})
    assert status == 204
    for kind, granted in (("Origin", APP), ("Methods", "POST"), ("Headers", "authorization,x-stainless-os")):
        assert headers.get_all(f"Access-Control-Allow-{kind}") == [granted]
    assert headers["Access-Control-Allow-Private-Network"] == "true"

    key = {"Authorization": "Bearer secret"}
    body = {"prompt": "Hi", "max_tokens": 1}
    cases = [(key, body, 200), (key, body | {"stream": True}, 200), (key, {"n": 0}, 400), ({}, body, 401)]
    for sent, given, wanted in cases:
        status, headers = exchange(server, "POST", {"Origin": APP, **sent}, given)
        assert (status, headers["Access-Control-Allow-Origin"], headers["Vary"]) == (wanted, APP, "Origin")

    for sent, wanted in ((key, 200), ({"Origin": "https://a.test", **key}, 403)):
        status, headers = exchange(server, "POST", sent, body)
        assert (status, headers["Access-Control-Allow-Origin"], headers["Vary"]) == (wanted, None, "Origin")
    assert exchange(server, "OPTIONS", {"Origin": "https://a.test", **PREFLIGHT})[0] == 403
    assert exchange(server, "OPTIONS", {"Origin": APP, "Host": "a.test", **PREFLIGHT})[0] == 403
