"""Routes from plugins, with the manual's own example."""

import importlib
import json
import re
import sys
from pathlib import Path

import pytest
from fastapi import HTTPException, Request

from infer import InferError, hookimpl, serving
from infer.plugins import Plugins
from infer_server import api
from infer_server.config import Config
from infer_server.routing import RouteTable

PAGE = Path(__file__).parents[2] / "docs/plugin-routes.md"
QUESTION = {"question": "Why?"}


class Plugin:
    def __init__(self, name, router):
        self.name = name
        self.router = lambda: router

    @hookimpl
    def infer_routes(self):
        return [self]


def plugin_with(name, path, method="GET", **options):
    router = api.Router(**options)
    router.add_api_route(path, lambda: {"from": name}, methods=[method])
    return Plugin(name, router)


@pytest.fixture
def ask(tmp_path, monkeypatch):
    (tmp_path / "infer_ask").mkdir()
    for name, code in re.findall(r'```python title="(.+?)"\n(.*?)```', PAGE.read_text(encoding="utf-8"), re.DOTALL):
        (tmp_path / name).write_text(code, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    yield {"ask": importlib.import_module("infer_ask")}
    for name in ("infer_ask", "infer_ask.routes"):
        sys.modules.pop(name, None)


def test_the_example_answers_and_streams_lines_of_json(serve, agent_file, script, ask):
    server = serve(agent_file, plugins=ask)
    prompts = script("Because.")
    assert server.call("/ask", QUESTION).json == {"answer": "Because."}
    streamed = server.call("/ask", QUESTION | {"stream": True})
    first, *pieces, last = map(json.loads, streamed.text.splitlines())
    assert streamed.headers["Content-Type"] == "application/x-ndjson" and "user: Why?" in prompts[0]
    assert first == {"prompt_tokens": len(prompts[0])} and last == {"done": "stop"}
    assert "".join(piece["text"] for piece in pieces) == "Because."


def test_its_route_is_guarded_and_every_failure_has_its_form(serve, agent_file, steps, ask):
    server = serve(agent_file, plugins=ask, api_key="key", max_body=1000)
    refusals = [
        (401, server.call("/ask", QUESTION, headers={})),
        (403, server.call("/ask", QUESTION, headers={"x-api-key": "key", "Host": "other.invalid"})),
        (413, server.call("/ask", {"question": "a" * 1000})),
        (405, server.call("/ask")),
        (400, server.call("/ask", {"question": ""})),
        (400, server.call("/ask", {"question": 1})),
        (400, server.call("/ask", QUESTION | {"temperature": -1, "stream": True})),
    ]
    for status, reply in refusals:
        assert (reply.status, list(reply.json)) == (status, ["problem"])
    steps.error = InferError("it broke.")
    assert server.call("/ask", QUESTION | {"stream": True}).text.endswith('{"problem":"it broke."}\n')


def test_a_route_at_the_path_of_an_open_one_needs_the_key(serve):
    server = serve("qwen3", plugins={"a": plugin_with("a", "/health", "POST")}, api_key="key")
    assert [server.call("/health", body, headers={}).status for body in (None, {})] == [200, 401]
    assert server.call("/health", {}).json == {"from": "a"}


def test_a_router_opens_only_its_own_routes_at_the_paths_that_it_names(serve):
    paths = {"a": "/about/{name}", "b": "/about/secret", "c": "/unnamed"}
    plugins = {name: plugin_with(name, path) for name, path in paths.items()}
    plugins["a"] = plugin_with("a", paths["a"], open_paths=paths.values())
    server = serve("qwen3", plugins=plugins, api_key="key")
    asked = ("/about/us", "/about/secret", "/unnamed")
    assert [server.call(path, headers={}).status for path in asked] == [200, 401, 401]
    assert server.call("/about/us", headers={"Host": "other.invalid"}).status == 403


def test_no_form_of_image_gets_past_the_check_to_be_opened_as_a_path(serve, tmp_path):
    router = api.Router()

    class Raw(api.Body):
        messages: list[api.Json]
        options: api.Json

    @router.post("/raw")
    async def raw(request: api.CurrentRequest):
        body = await request.read(Raw)
        await request.prepare(await request.lease(None), [body.messages], [body.options])

    server = serve("qwen3", plugins={"a": Plugin("a", router)})
    path = str(tmp_path / "cat.png")
    for part, options, words in [
        ({"type": "image_url", "image_url": {"url": path}}, {}, "fetches nothing"),
        ({"type": "image_url", "image_url": {"url": "data:,"}, "image": path}, {}, "neither text"),
        ({"type": "image", "path": path}, {}, "neither text"),
        ({"type": "text", "text": "Hello"}, {"images": [path]}, "images is not an option"),
    ]:
        reply = server.call("/raw", {"messages": [{"role": "user", "content": [part]}], "options": options})
        assert reply.status == 400 and words in reply.text


def test_fastapis_own_bodies_parameters_and_errors_work(serve):
    router = api.Router(error_format=lambda error: {"why": error.message})

    @router.post("/echo")
    async def echo(request: Request, times: int):
        if times < 1:
            raise HTTPException(409, "too few")
        return [await request.json()] * times

    server = serve("qwen3", plugins={"a": Plugin("a", router)})
    assert server.call("/echo?times=2", [7]).json == [[7], [7]]
    assert server.call("/echo?times=0", [7]).json == {"why": "too few"}
    assert server.call("/echo?times=many", [7]).json["why"].startswith("times is not valid")


@pytest.mark.parametrize("name", ["a", "z"])
def test_a_method_and_path_that_two_plugins_claim_is_an_error_that_names_both(name):
    plugins = Plugins({name: plugin_with(name, "/v1/models/{other:path}")})
    with pytest.raises(InferError, match="GET /v1/models/") as raised:
        RouteTable(plugins, Config())
    assert f"'{name}' of " in str(raised.value) and "'server.status' of infer_server" in str(raised.value)


@pytest.mark.parametrize("names", ["az", "za"])
def test_a_fixed_segment_wins_over_a_parameter_in_any_order_of_plugins(serve, names):
    fixed, general = names
    plugins = {fixed: plugin_with(fixed, "/v1/models/mine"), general: plugin_with(general, "/{rest:path}")}
    server = serve("qwen3", plugins=plugins)
    assert [server.call(path).json for path in ("/v1/models/mine", "/else")] == [{"from": fixed}, {"from": general}]
    assert server.call("/v1/models/tiny").json["id"] == "tiny"


def test_admin_routes_exist_only_with_model_folders(tmp_path):
    plugins = Plugins({"a": plugin_with("a", "/pull", admin=True)})
    for folders in ((), (tmp_path,)):
        paths = [route.path for route in RouteTable(plugins, Config(model_dirs=folders)).routes]
        assert ("/pull" in paths) == ("/admin/models/load" in paths) == bool(folders)


def test_a_broken_router_is_left_out_with_a_warning(caplog):
    assert RouteTable(Plugins({"a": Plugin("a", None)}), Config()).routes
    assert "the routes 'a' of" in caplog.text


def test_every_name_of_the_cores_facade_can_be_imported():
    assert all(getattr(serving, name) is not None for name in serving.__all__)
