import shutil
import weakref

import pytest

from infer_server.local import LocalModels
from oracle_cases import MODELS

LOAD, UNLOAD, COMPLETE = "/admin/models/load", "/admin/models/unload", "/v1/completions"
ASK = {"prompt": [1, 2], "max_tokens": 20, "ignore_eos": True}


@pytest.fixture
def folder(tmp_path):
    """Beside it lies a model that is out of bounds."""
    (folder := tmp_path / "models").mkdir()
    for path in (folder / "second.gguf", tmp_path / "outside.gguf"):
        shutil.copyfile(MODELS / "qwen3/model.gguf", path)
    return folder.resolve()


@pytest.fixture
def admin(serve, folder):
    return serve("qwen3", api_key="key", model_dirs=(folder,))


def names(server):
    return [model.id for model in server.openai.models.list()]


def test_several_models_are_resident_and_each_answers_to_its_own_name(admin, folder, agent_file, agent):
    shutil.copyfile(agent_file, folder / "agent.gguf")
    assert admin.call(COMPLETE, ASK).status == 200
    assert admin.call(COMPLETE, ASK | {"model": "agent"}).json["error"]["code"] == "model_not_found"

    assert admin.call(LOAD, {"model": "agent.gguf"}).json["id"] == "agent"
    small = {"model": str(folder / "second.gguf"), "name": "org/small", "settings": {"context": 64}}
    assert admin.call(LOAD, small).status == 200 and admin.call(LOAD, small).status == 409
    assert names(admin) == ["tiny", "agent", "org/small"] and admin.openai.models.retrieve("org/small").context == 64
    for name, model in (("tiny", admin.model), ("agent", agent.model)):
        assert admin.call(COMPLETE, ASK | {"model": name}).json["choices"][0]["text"] == model.generate(**ASK).text
    assert "tiny, agent" in admin.call(COMPLETE, ASK).json["error"]["message"]


def test_only_the_allowed_folders_are_loaded_from(admin, folder):
    outside = folder.parent / "outside.gguf"
    (folder / "link.gguf").symlink_to(outside)
    for path in (str(outside), "../outside.gguf", "link.gguf", "../absent.gguf"):
        assert admin.call(LOAD, {"model": path}).status == 403
        for setting in ("mmproj", "speculate"):
            assert admin.call(LOAD, {"model": "second.gguf", "settings": {setting: path}}).status == 403
    assert admin.call(LOAD, {"model": "absent.gguf"}).status == 404
    assert admin.call(LOAD, {"model": "a\0"}).status == 400
    assert admin.call(LOAD, {"model": "second.gguf"}, headers={}).status == 401
    assert admin.call(UNLOAD, {"model": "tiny"}, headers={}).status == 401
    assert names(admin) == ["tiny"]


def test_a_client_cannot_have_a_preset_read_from_a_file(admin, folder):
    (folder / "a.toml").write_text("speculate = '../outside.gguf'")
    reply = admin.call(LOAD, {"model": "second.gguf", "preset": str(folder / "a.toml")})
    assert (reply.status, names(admin)) == (400, ["tiny"])


def test_a_model_is_warmed_up_before_it_is_offered(admin, monkeypatch):
    offered = []
    monkeypatch.setattr("infer.Model.warm_up", lambda model: offered.append(names(admin)))
    assert admin.call(LOAD, {"model": "second.gguf"}).status == 200
    assert offered == [["tiny"]]


def test_a_load_that_fails_says_why_and_leaves_nothing(admin, folder):
    (folder / "broken.gguf").write_bytes(b"GGUF")
    for body in ({"model": "broken.gguf"}, {"settings": {"contxt": 1}}, {"backend": "abacus"}):
        assert admin.call(LOAD, {"model": "second.gguf"} | body).status == 400
    assert names(admin) == ["tiny"]


def test_without_a_cluster_there_are_no_replicas_to_ask_for(admin):
    for path, model in ((LOAD, "second.gguf"), ("/admin/models/scale", "tiny")):
        reply = admin.call(path, {"model": model, "replicas": 2})
        assert reply.status == 400 and "--ray" in reply.json["error"]["message"]
    assert names(admin) == ["tiny"] and "replicas" not in admin.call("/v1/models/tiny").json


def test_an_unload_waits_for_requests_and_then_frees_the_model(admin, steps, monkeypatch):
    loaded, add = [], LocalModels.add
    monkeypatch.setattr(LocalModels, "add", lambda *given: loaded.append(weakref.ref(given[2])) or add(*given))
    admin.call(LOAD, {"model": "second.gguf"})
    ask, steps.allowed = ASK | {"model": "second"}, 1
    running = admin.send(COMPLETE, ask)
    admin.until(lambda: steps.begun == 2)
    unloading = admin.send(UNLOAD, {"model": "second"})
    admin.until(lambda: names(admin) == ["tiny"])
    assert admin.call(COMPLETE, ask).status == admin.call(UNLOAD, {"model": "second"}).status == 404
    assert loaded[0]().healthy

    steps.allowed = None
    assert admin.receive(running).json["usage"]["completion_tokens"] == 20
    assert admin.receive(unloading).status == 200 and loaded[0]() is None
    assert admin.call(LOAD, {"model": "second.gguf"}).status == 200


def test_an_unload_ends_requests_that_outlast_its_patience(serve, folder, steps):
    server, steps.allowed = serve("qwen3", {"sequences": 1}, api_key="key", model_dirs=(folder,), drain_timeout=0), 1
    requests = [server.send(COMPLETE, ASK | {"max_tokens": 2000}) for _ in range(2)]
    server.until(lambda: server.metric("infer_waiting") == server.metric("infer_running") == 1)
    unloading = server.send(UNLOAD, {"model": "tiny"})
    server.until(lambda: not names(server))
    steps.allowed = None
    assert [server.receive(each).status for each in (*requests, unloading)] == [503, 503, 200]
    assert not server.model.healthy and server.call("/health").status == 200
