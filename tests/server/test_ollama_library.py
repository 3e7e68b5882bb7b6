"""Ollama's client against a server of the library: listing, showing, loading, embedding, pulling and deleting."""

import re
from datetime import UTC, datetime, timedelta

import httpx
import numpy as np
import ollama
import pytest

import infer
import mock_hub
from code_models import write_code_model
from encoder_cases import ENCODERS, TEXTS, expected
from oracle_cases import MODELS

VISION = MODELS / "gemma3-vision"
DEFAULTS = {"system": "Be brief.", "context": 512, "temperature": 0.5, "max_tokens": 3, "stop": ["\n\n"]}


@pytest.fixture
def hub(tmp_path, monkeypatch, agent_file):
    """A hub whose every repository has one small model."""
    with mock_hub.serving({"m-Q4_K_M.gguf": agent_file.read_bytes()}, tmp_path, monkeypatch) as hub:
        yield hub


@pytest.fixture
def served(hub, serve_on_demand, short_names, agent_file):
    agent = {"model": str(agent_file), **DEFAULTS}
    short_names(agent=agent, embedder=ENCODERS / "bert/hf", **{"Eyes:small": VISION / "model.gguf"})
    return serve_on_demand(allow_pull=True, allow_delete=True)


@pytest.fixture
def client(served):
    with client_of(served) as client:
        yield client


def client_of(served):
    return ollama.Client(served.url, trust_env=False, timeout=60)


def loaded(client):
    return {model.name: model for model in client.ps().models}


def test_tags_and_show_describe_models_without_loading_them_or_naming_a_path(served, client, agent_file):
    listed = {model.model: model for model in client.list().models}
    assert listed.keys() == {"agent:latest", "Eyes:small", "embedder:latest"}
    agent = listed["agent:latest"]
    assert agent.size == agent_file.stat().st_size and re.fullmatch("[0-9a-f]{64}", agent.digest)
    assert agent.modified_at.timestamp() == int(agent_file.stat().st_mtime)
    assert (agent.details.format, agent.details.family, agent.details.parameter_size) == ("gguf", "llama", "111K")

    shown = client.show("AGENT")
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert shown.modelinfo["general.architecture"] == "llama"
    assert (shown.modelinfo["llama.context_length"], shown.modelinfo["llama.embedding_length"]) == (512, 64)
    parameters = dict(line.split(maxsplit=1) for line in shown.parameters.splitlines())
    assert parameters == {"num_ctx": "512", "temperature": "0.5", "stop": '"\\n\\n"', "num_predict": "3"}
    assert 'SYSTEM """Be brief."""' in shown.modelfile and "add_generation_prompt" in shown.template
    assert client.show("eyes:SMALL").capabilities == ["completion", "vision"]
    assert client.show("embedder").capabilities == ["embedding"]

    texts = [served.call("/api/show", {"name": name}).text for name in listed]
    assert all("model_info" in text for text in texts)
    texts += [served.call(path).text for path in ("/api/tags", "/api/ps")]
    assert not any(word in text for text in texts for word in (".gguf", "oracle", agent_file.parent.name))
    assert not loaded(client)


def test_clients_find_the_server_and_a_version_that_copilot_accepts(agent):
    with httpx.Client(base_url=agent.url, trust_env=False) as http:
        assert [http.head(path).status_code for path in ("/", "/api/tags", "/api/version")] == [200] * 3
    assert tuple(map(int, agent.call("/api/version").json["version"].split("."))) >= (0, 6, 4)


def test_a_path_is_no_name(client, agent_file):
    for call in (client.show, client.generate, client.embed, client.delete):
        with pytest.raises(ollama.ResponseError, match="not found") as failure:
            call(str(agent_file))
        assert failure.value.status_code == 404


def test_an_empty_request_loads_its_model_for_as_long_as_it_says(client):
    for keep_alive, least, most in [("1h30m", 89, 90), (600, 9, 10), (-1, 1e7, 1e9), ("-5m", 1e7, 1e9)]:
        assert client.generate("agent", keep_alive=keep_alive).done_reason == "load"
        running = loaded(client)["agent:latest"]
        assert least <= (running.expires_at - datetime.now(UTC)) / timedelta(minutes=1) <= most
    assert running.context_length == 512 and running.size > 0 and running.size_vram == 0
    assert client.chat("agent", keep_alive=0).done_reason == "unload"
    assert "agent:latest" not in loaded(client)
    assert client.chat("embedder").done_reason == "load"


def test_a_request_has_its_models_defaults_unless_it_turns_them_off(client, script):
    prompts = script("abcdef")
    assert client.generate("agent", "Hi").response == "abc"
    assert client.generate("agent", "Hi", system="Talk.", options={"num_predict": -1}).response == "abcdef"
    assert prompts == [f"|system: {text}|user: Hi|assistant: " for text in ("Be brief.", "Talk.")]


def test_embeddings_are_those_of_sentence_transformers(client):
    wanted = expected("bert")["mean"]
    np.testing.assert_allclose(client.embed("embedder", TEXTS).embeddings, wanted, atol=1e-5)
    np.testing.assert_allclose(client.embeddings("embedder", TEXTS[0]).embedding, wanted[0], atol=1e-5)
    short = client.embed("embedder", TEXTS[0], dimensions=4)
    np.testing.assert_allclose(short.embeddings, [wanted[0, :4] / np.linalg.norm(wanted[0, :4])], atol=1e-4)
    assert short.prompt_eval_count == len(infer.load_tokenizer(ENCODERS / "bert/hf").encode(TEXTS[0], True))
    assert client.embed("embedder", "").embeddings == []
    with pytest.raises(ollama.ResponseError, match="context"):
        client.embed("embedder", TEXTS, truncate=False)
    with pytest.raises(ollama.ResponseError, match="embedding model"):
        client.generate("embedder", "Hi")


@pytest.mark.thorough
def test_images_are_bare_base64_and_come_before_their_text(client):
    image = VISION / "image.png"
    content = [{"type": "image", "image": image}, {"type": "text", "text": "What?"}]
    with infer.load(VISION / "model.gguf", "reference", preset="exact") as model:
        wanted = model.chat([{"role": "user", "content": content}], max_tokens=3, temperature=0)
    options = {"num_predict": 3, "temperature": 0}
    chat = client.chat("Eyes:small", [{"role": "user", "content": "What?", "images": [image]}], options=options)
    assert (chat.message.content, chat.prompt_eval_count) == (wanted.text, wanted.usage.prompt_tokens)
    assert client.generate("Eyes:small", "What?", images=[image.read_bytes()], options=options).response == wanted.text


def test_a_pull_reports_its_progress_and_its_model_can_be_used_and_deleted(client, agent_file):
    name = "hf.co/org/repo:Q4_K_M"
    first, *middle, last = client.pull(name, stream=True)
    assert (first.status, last.status) == ("pulling manifest", "success")
    assert middle[-1].completed == middle[-1].total == agent_file.stat().st_size
    assert middle[-1].digest.startswith("sha256:")
    assert client.pull(name).status == "success"
    assert client.generate(name, "Hi", options={"num_predict": 1}).eval_count == 1
    assert client.delete(name).status == "success"
    assert not [model for model in client.list().models if "repo" in model.model]


@pytest.mark.parametrize("stream", [False, True])
def test_a_pull_from_ollamas_registry_says_where_models_come_from(client, stream):
    with pytest.raises(ollama.ResponseError, match="Hugging Face"):
        list(client.pull("llama3.2", stream=stream))


def test_a_pull_that_fails_in_its_stream_is_logged_as_failed(served, client, capsys):
    with pytest.raises(ollama.ResponseError):
        list(client.pull("llama3.2", stream=True))
    served.until(lambda: served.metric("infer_requests_total", route="/api/pull"))
    assert "POST /api/pull 200 stream_error=400" in capsys.readouterr().err


def test_pulling_and_deleting_need_the_owners_flags(hub, serve_on_demand):
    with client_of(serve_on_demand()) as client:
        for call, flag in ((client.pull, "--allow-pull"), (client.delete, "--allow-delete")):
            with pytest.raises(ollama.ResponseError, match=flag) as failure:
                call("org/repo:Q4_K_M")
            assert failure.value.status_code == 403
    assert hub.requests == 0


def test_making_and_uploading_models_is_refused_with_advice(client, agent_file):
    calls = {
        "create models.*infer alias": lambda: client.create("new", from_="agent"),
        "copy models.*infer alias": lambda: client.copy("agent", "new"),
        "ollama push": lambda: client.push("agent"),
        "takes no files": lambda: client.create_blob(agent_file),
    }
    for advice, call in calls.items():
        with pytest.raises(ollama.ResponseError, match=advice):
            call()


def test_a_model_for_code_says_that_it_fills_in_and_takes_a_suffix(serve_on_demand, short_names, tmp_path, script):
    short_names(coder=write_code_model(tmp_path / "coder.gguf"))
    prompts = script("1")
    with client_of(serve_on_demand()) as client:
        shown = client.show("coder")
        assert "insert" in shown.capabilities and ".Suffix" in shown.template
        assert client.generate("coder", "x = ", suffix=" + 2").response == "1"
    assert prompts == ["||x = | + 2|"]
