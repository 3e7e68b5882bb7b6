"""A server that offers the library, and loads its models as they are asked for."""

import asyncio
import base64
import io
import shutil
import threading
import weakref
from dataclasses import replace
from pathlib import Path

import pytest

import mock_hub
from benchmarks.soak import soak_library
from encoder_cases import ENCODERS
from infer.backend import DeviceLost
from infer.cli import main
from infer.library import Library
from infer_server import planning
from infer_server.errors import ApiError, without_paths
from oracle_cases import MODELS
from random_models import Shape, write_model

COMPLETE = "/v1/completions"
SHAPE = Shape(layers=1, context=64, mlp_width=1024)
ROOM_FOR_TWO = {"memory_limit": 4 * 2**20}
"""Each model takes about 1.5 MiB."""


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("my models") / "model.gguf", shape=SHAPE)


@pytest.fixture
def library(short_names, model_file):
    short_names(a=model_file, b=model_file, c=model_file)


@pytest.fixture
def loads(monkeypatch):
    """Records every load. While `gate` is closed, each waits. Each then raises `error`, if it is set."""

    class Loads(list):
        gate, error = threading.Event(), None

    def load(choice):
        loads.append(None)
        assert loads.gate.wait(60)
        if loads.error:
            raise loads.error
        model = real(choice)
        loads[-1] = weakref.ref(model)
        return model

    loads, real = Loads(), planning.load_and_warm_up
    loads.gate.set()
    monkeypatch.setattr(planning, "load_and_warm_up", load)
    yield loads
    loads.gate.set()


def ask(name, **more):
    return {"model": name, "prompt": [1, 2], "max_tokens": 2, "ignore_eos": True, **more}


def loaded(server):
    return [card["id"] for card in server.call("/v1/models").json["data"] if card["loaded"]]


def waiting(server):
    return len(server.manager._dispatcher._residency.waiting)


def test_models_load_when_asked_and_the_least_recently_used_one_really_goes(serve_on_demand, library, loads):
    server = serve_on_demand(settings=ROOM_FOR_TWO)
    assert [(each.id, each.loaded) for each in server.openai.models.list()] == [(name, False) for name in "abc"]
    assert [each.id for each in server.anthropic.models.list()] == ["a", "b", "c"]
    for name in ("a", "b", "A:latest", "c"):
        assert server.call(COMPLETE, ask(name)).json["model"] == name[0].lower()
    assert loaded(server) == ["a", "c"] and len(loads) == 3 and loads[1]() is None
    assert sum(each.nbytes for each in server.manager.statuses()) <= ROOM_FOR_TWO["memory_limit"]
    assert server.openai.models.retrieve("c").context == 64


def test_an_idle_model_unloads_after_its_keep_alive_and_leaves_no_thread_or_mapping(
    serve_on_demand, short_names, model_file, tmp_path
):
    short_names(a=shutil.copy(model_file, tmp_path / "own.gguf"), b=model_file)
    server = serve_on_demand(keep_alive=0.05)
    before = set(threading.enumerate())
    assert server.call(COMPLETE, ask("a")).status == 200
    server.until(lambda: not server.manager._dispatcher.resident("a"))
    assert not [each for each in set(threading.enumerate()) - before if each.name.startswith("infer-reply")]
    maps = Path("/proc/self/maps")
    assert not maps.exists() or str(tmp_path / "own.gguf") not in maps.read_text()

    assert server.call(COMPLETE, ask("b", keep_alive=-1)).status == 200
    assert [(each.name, each.expires) for each in server.manager.statuses()] == [("b", None)]
    assert server.call(COMPLETE, ask("b", keep_alive="soon")).json["error"]["param"] == "keep_alive"


def test_requests_share_a_load_that_outlives_the_first_while_others_are_answered(serve_on_demand, library, loads):
    server = serve_on_demand()
    assert server.call(COMPLETE, ask("a")).status == 200
    loads.gate.clear()
    first = server.send(COMPLETE, ask("b"))
    server.until(lambda: len(loads) == 2)
    others = [server.send(COMPLETE, ask("b")) for _ in range(2)]
    server.until(lambda: waiting(server) == 3)
    first.close()
    server.until(lambda: waiting(server) == 2)
    assert server.call(COMPLETE, ask("a")).status == server.call("/health").status == 200
    loads.gate.set()
    assert [server.receive(each).status for each in others] == [200, 200] and len(loads) == 2


def test_a_request_waits_for_busy_models_to_make_room(serve_on_demand, library, steps):
    server = serve_on_demand(settings={"memory_limit": 2 * 2**20})
    assert server.call(COMPLETE, ask("a")).status == 200
    steps.allowed = steps.begun
    requests = [server.send(COMPLETE, ask("a"))]
    server.until(lambda: steps.begun > steps.allowed)
    for name in "ba":
        requests.append(server.send(COMPLETE, ask(name)))
        server.until(lambda: waiting(server) == len(requests) - 1)
    steps.allowed = None
    assert [server.receive(each).status for each in requests] == [200, 200, 200]
    assert loaded(server) == ["a"]


def test_what_cannot_be_served_is_refused_without_a_path_or_an_eviction(
    serve_on_demand, short_names, model_file, tmp_path, loads
):
    (tmp_path / "cut.gguf").write_bytes(model_file.read_bytes()[:-5000])
    large = write_model(tmp_path / "large.gguf", shape=Shape(layers=3, context=64, mlp_width=1024))
    short_names(a=model_file, cut=tmp_path / "cut.gguf", large=large, embedder=ENCODERS / "bert/hf")
    server = serve_on_demand(settings={"memory_limit": 2 * 2**20})
    assert server.call(COMPLETE, ask("a")).status == 200
    for path, body, status, words in (
        (COMPLETE, ask("cut"), 400, "incomplete"),
        (COMPLETE, ask("large"), 400, "memory_limit is 2"),
        (COMPLETE, ask("embedder"), 400, "is an embedding model"),
        ("/v1/embeddings", {"model": "large", "input": "x"}, 400, "Name an embedding model"),
        ("/v1/rerank", {"model": "embedder", "query": "x", "documents": ["y"]}, 400, "Name a reranker"),
        (COMPLETE, ask(None), 400, "Choose from: a, embedder, large"),
        (COMPLETE, ask("org/repo"), 404, "Choose from: a, embedder, large"),
        ("/v1/models", None, 200, '"kind":"embedding"'),
    ):
        reply = server.call(path, body)
        assert reply.status == status and words in reply.text and tmp_path.name not in reply.text
    assert server.call(COMPLETE, ask(str(model_file))).status == 404
    assert loaded(server) == ["a"] and len(loads) == 1


def test_a_failed_load_says_why_and_is_tried_again_later(serve_on_demand, library, model_file, loads, monkeypatch):
    server = serve_on_demand()
    loads.error = DeviceLost(f"reading {model_file} broke the device.")
    for _ in range(2):
        reply = server.call(COMPLETE, ask("a"))
        assert (reply.status, reply.json["error"]["message"]) == (
            503,
            "a cannot be loaded: reading a broke the device.",
        )
    assert len(loads) == 1 and server.call("/health").status == 200
    loads.error = None
    monkeypatch.setattr("infer_server.dispatcher.RETRY_AFTER_S", 0)
    assert server.call(COMPLETE, ask("a")).status == 200


@pytest.mark.thorough
def test_a_model_that_has_lost_its_device_is_loaded_again(serve_on_demand, library, loads):
    server = serve_on_demand()
    assert server.call(COMPLETE, ask("a")).status == 200
    loads[0]().close()
    assert server.call("/health").status == 200
    assert [server.call(COMPLETE, ask("a")).status for _ in range(2)] == [503, 200]


def test_the_library_is_served_as_it_changes(serve_on_demand, short_names, model_file, monkeypatch):
    monkeypatch.setattr("infer_server.catalog._RECENT_S", 0)
    server = serve_on_demand()
    assert server.call("/v1/models").json["data"] == [] and server.call(COMPLETE, ask("a")).status == 404
    for context in (64, 32):
        short_names(a={"model": str(model_file), "context": context})
        assert server.call("/tokenize", {"model": "a", "prompt": "x"}).json["context"] == context
    short_names(b=model_file)
    assert server.call(COMPLETE, ask("a")).status == 404


def test_a_models_warnings_are_not_logged_again_at_each_request(serve_on_demand, library, monkeypatch, caplog):
    find = Library.find
    monkeypatch.setattr(Library, "find", lambda *given: replace(find(*given), warnings=("its template is odd.",)))
    server = serve_on_demand()
    assert [server.call("/v1/models/a").status for _ in range(3)] == [200] * 3
    assert caplog.messages.count("its template is odd.") == 1


@pytest.mark.thorough
def test_what_an_admin_loads_is_pinned_within_the_same_limit(serve_on_demand, library, model_file):
    server = serve_on_demand(settings=ROOM_FOR_TWO, api_key="key", model_dirs=(model_file.parent.resolve(),))
    assert server.call("/admin/models/load", {"model": "model.gguf", "name": "a"}).status == 409
    assert server.call("/admin/models/load", {"model": "model.gguf"}).json["loaded"]
    for name in ("model", "a", "b"):
        assert server.call(COMPLETE, ask(name, keep_alive=0 if name == "model" else 60)).status == 200
    assert loaded(server) == ["b", "model"]
    assert server.call("/admin/models/load", {"model": "model.gguf", "name": "second"}).status == 200
    refused = server.call(COMPLETE, ask("a"))
    assert refused.status == 400 and "Unload one" in refused.text
    for name in ("model", "second"):
        assert server.call("/admin/models/unload", {"model": name}).status == 200
    assert server.call(COMPLETE, ask("a")).status == server.call("/admin/models/unload", {"model": "a"}).status == 200
    assert loaded(server) == [] and len(server.call("/v1/models").json["data"]) == 3


@pytest.mark.thorough
def test_a_long_context_is_cut_to_leave_room_and_its_cache_stays_in_its_share(serve_on_demand, short_names, tmp_path):
    """A token takes 1 KiB of cache, so a quarter of the limit holds 8,192 of them."""
    short_names(long=write_model(tmp_path / "long.gguf", shape=Shape(layers=4, context=2**20)))
    server = serve_on_demand(settings={"memory_limit": "32MiB"}, backend="cpu")
    prompts = [[number] * 1500 for number in range(8)]
    assert server.call(COMPLETE, ask("long", prompt=prompts)).status == 200
    (status,) = server.manager.statuses()
    (device,) = server.manager.runner("long").model._engine.program.device_states.values()
    assert status.context == 8192 and 6 * 2**20 < device.device.pool.peak <= status.nbytes < 16 * 2**20


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("case", "settings"),
    [("qwen35", {"speculate": "ngram"}), ("qwen3vl", {"image_tokens": 64}), ("gemma3-vision", {}), ("lfm2moe", {})],
)
def test_an_allowance_holds_the_context_that_was_set(serve_on_demand, short_names, case, settings):
    short_names(model=MODELS / case / "hf")
    server = serve_on_demand(settings={"context": 128, "sequences": 1, **settings}, backend="cpu")
    reply = server.call(COMPLETE, ask("model", prompt=[5] * 120, max_tokens=8))
    assert reply.status == 200 and reply.json["usage"]["total_tokens"] == 128


def test_several_models_are_checked_at_the_start(model_file, capsys):
    flags = ["--port", "0", "--backend", "reference", "-m", str(model_file), "--name", "a"]
    assert main(["serve", *flags, "-m", "absent.gguf"]) == 1 and "absent.gguf" in capsys.readouterr().err
    assert main(["serve", *flags, "-m", str(model_file), "--memory-limit", "100KiB"]) == 1
    assert "memory_limit is 100" in capsys.readouterr().err


@pytest.mark.parametrize("is_allowed", [False, True])
def test_only_the_owner_can_allow_downloads_and_deletion(
    serve_on_demand, model_file, tmp_path, monkeypatch, is_allowed
):
    async def pull(source):
        return [each async for each in server.manager.pull(source)]

    with mock_hub.serving({"m-F32.gguf": model_file.read_bytes()}, tmp_path, monkeypatch) as hub:
        server = serve_on_demand(allow_pull=is_allowed, allow_delete=is_allowed)
        assert server.call(COMPLETE, ask("org/repo")).status == 404 and hub.requests == 0
        if not is_allowed:
            for work, flag in ((pull, "--allow-pull"), (server.manager.remove, "--allow-delete")):
                with pytest.raises(ApiError, match=flag):
                    asyncio.run(work("org/repo"))
            return
        last = asyncio.run(pull("org/repo"))[-1]
        assert last.completed == last.total == model_file.stat().st_size
        with pytest.raises(ApiError, match="not a hub id"):
            asyncio.run(pull(str(model_file)))
        (card,) = server.call("/v1/models").json["data"]
        asyncio.run(server.manager.remove(card["id"]))
        assert server.call("/v1/models").json["data"] == []


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("in [a] of /etc/infer/models.toml: no", "in [a] of models.toml: no"),
        (r"cannot read C:\models\x.gguf.", "cannot read x.gguf."),
        ("see https://huggingface.co/org/repo and/or org/repo", "see https://huggingface.co/org/repo and/or org/repo"),
    ],
)
def test_folders_are_taken_out_of_messages(message, shown):
    assert without_paths(message) == shown


@pytest.mark.thorough
def test_an_allowance_has_room_for_the_largest_image(serve_on_demand, short_names):
    from PIL import Image

    short_names(model=MODELS / "qwen3vl/hf")
    server = serve_on_demand(settings={"context": 128, "sequences": 1, "image_tokens": 64}, backend="cpu")
    Image.new("RGB", (900, 600)).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    reply = server.call("/v1/chat/completions", {"model": "model", "messages": messages, "max_tokens": 2})
    assert reply.status == 200 and reply.json["usage"]["prompt_tokens"] > 50


@pytest.mark.thorough
def test_three_official_clients_come_through_a_short_soak_of_models_that_do_not_all_fit():
    from benchmarks.soak_library import serving_library

    models = [MODELS / "qwen3/hf", MODELS / "llama/hf", ENCODERS / "bert/hf", ENCODERS / "bert-reranker/hf"]
    with serving_library(models, "--backend", "cpu", "--threads", 1, "--memory-limit", "3MiB") as server:
        outcomes, _ = soak_library(server, requests=60, clients=8, stages=1)
    assert {"openai_chat: 200", "anthropic_message: 200", "ollama_chat: 200", "rerank: 200"} <= outcomes.keys()
    assert not [outcome for outcome in outcomes if outcome.startswith("WRONG")]
