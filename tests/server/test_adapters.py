"""Adapters as model names over one copy of a base."""

import asyncio

import pytest

import infer
from adapters import ADAPTERS, edited_adapter
from infer.cli import main
from oracle_cases import MODELS

LOAD, UNLOAD, COMPLETE = "/admin/models/load", "/admin/models/unload", "/v1/completions"
PROMPT = list(range(5, 75))
ASK = {"prompt": PROMPT, "max_tokens": 6, "temperature": 0, "ignore_eos": True}
LLAMA = MODELS / "llama/model.gguf"


def reply_of(source):
    with infer.load(source, "reference", preset="exact") as model:
        return model.generate(PROMPT, max_tokens=6, temperature=0, ignore_eos=True).text


@pytest.fixture
def admin(serve, tmp_path):
    edited_adapter("llama", tmp_path / "sql")
    return serve("llama", backend="reference", api_key="key", model_dirs=(tmp_path.resolve(),))


def test_an_adapter_is_loaded_over_the_base_and_answers_to_its_own_name(admin):
    assert admin.call(LOAD, {"model": "sql"}).json["parent"] == "tiny"
    for name, source in (("tiny", LLAMA), ("sql", ADAPTERS / "llama")):
        answer = admin.call(COMPLETE, ASK | {"model": name}).json
        assert answer["choices"][0]["text"] == reply_of(source)
        assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 0

    refused = admin.call(UNLOAD, {"model": "tiny"})
    assert refused.status == 409 and "sql" in refused.text
    assert admin.call(UNLOAD, {"model": "sql"}).status == 200
    assert admin.call(COMPLETE, ASK | {"model": "tiny"}).status == 200
    assert admin.call(UNLOAD, {"model": "tiny"}).status == 200
    # Its config names a base outside the model folders, which must not be opened.
    assert "Give base" in admin.call(LOAD, {"model": "sql"}).text


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"base": "absent"}, 404),
        ({"settings": {"context": 64}}, 400),
        ({"settings": {"lora": str(ADAPTERS / "llama")}}, 403),
    ],
)
@pytest.mark.thorough
def test_a_load_that_cannot_be_honoured_is_refused(admin, body, status):
    assert admin.call(LOAD, {"model": "sql", **body}).status == status


@pytest.mark.parametrize(
    ("sources", "flags", "bases"),
    [
        ([LLAMA, ADAPTERS / "llama"], ["--name", "base"], {"base": None, "llama": "base"}),
        ([ADAPTERS / "llama", ADAPTERS / "llama-patterns"], [], {"llama": None, "llama-patterns": "llama"}),
        ([ADAPTERS / "llama", ADAPTERS / "qwen2-biases"], [], {"llama": None, "qwen2-biases": None}),
    ],
)
@pytest.mark.thorough
def test_the_command_puts_each_adapter_over_its_base(monkeypatch, sources, flags, bases):
    found = {}

    def run(models, *_):
        found.update({offer.name: offer.base for offer in asyncio.run(models.offers())})

    monkeypatch.setattr("infer_server.http_server.run", run)
    models = [word for source in sources for word in ("-m", str(source))]
    assert main(["serve", "--port", "0", "--backend", "reference", "--context", "8", *models, *flags]) == 0
    assert found == bases


def test_an_adapter_loads_on_demand_over_one_copy_of_its_base(serve_on_demand):
    server = serve_on_demand({"base": str(LLAMA), "sql": str(ADAPTERS / "llama")}, {"context": 128})
    assert server.manager.statuses() == []
    assert server.call(COMPLETE, ASK | {"model": "sql"}).json["choices"][0]["text"] == reply_of(ADAPTERS / "llama")
    assert [(each.name, each.nbytes > 0) for each in server.manager.statuses()] == [("base", True), ("sql", False)]
    assert server.call(COMPLETE, ASK | {"model": "sql", "keep_alive": 0}).status == 200
    server.until(lambda: not server.manager.statuses())


@pytest.mark.thorough
def test_an_admins_adapter_pins_a_base_that_was_loaded_on_demand(serve_on_demand, short_names, tmp_path):
    short_names(base=LLAMA)
    edited_adapter("llama", tmp_path / "sql")
    server = serve_on_demand(api_key="key", model_dirs=(tmp_path.resolve(),))
    assert server.call(COMPLETE, ASK).status == server.call(LOAD, {"model": "sql"}).status == 200
    assert server.call(COMPLETE, ASK | {"model": "base", "keep_alive": 0}).status == 200
    assert server.call(COMPLETE, ASK | {"model": "sql"}).status == 200
    assert server.call(UNLOAD, {"model": "base"}).status == 409
    assert server.call(UNLOAD, {"model": "sql"}).status == 200
    server.until(lambda: not server.manager.statuses())


def test_two_models_cannot_have_one_name(capsys):
    assert main(["serve", "-m", str(LLAMA), "-m", str(MODELS / "qwen3/model.gguf")]) == 2
    assert "both be called model" in capsys.readouterr().err
