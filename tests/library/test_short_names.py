"""Short names: their file, and the settings and defaults that come with them."""

import json
import shutil
from pathlib import Path

import pytest

import infer
from infer.cli.choice import ModelChoice
from infer.library import Defaults, Library
from oracle_cases import MODELS

LLAMA = MODELS / "llama/model.gguf"
HI = [{"role": "user", "content": "Hi"}]
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }} {{ m.content }}]{% endfor %}{{ enable_thinking }} {{ reasoning_effort }}"
)
TYPED = f"""\
# My models.
quick = '{LLAMA}'  # Only a model.

[qwen2.5]   # A dot, with no quotes.
model = '{LLAMA}'
top-k = 5  # Found by trial.

# About the next one.
[writer]
model = "qwen2.5"
system = '''
[not a table]
'''
[writer.options]
seed = 1

# About the last.
[broken]
model = "quick"
temprature = 1
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "config").mkdir()
    (tmp_path / "config/models.toml").write_text(TYPED)
    return tmp_path / "config/models.toml"


def test_names_are_read_as_people_type_them(file, library):
    assert [model.name for model in library.models()] == ["quick", "qwen2.5", "writer"]
    writer = library.find("Writer:latest")
    assert writer.defaults == Defaults("[not a table]\n", {"top_k": 5, "seed": 1})
    assert (writer.source, writer.nbytes) == (str(LLAMA), LLAMA.stat().st_size)
    with pytest.raises(infer.InferError, match=r"\[broken\] of .*models.toml.*Did you mean 'temperature'"):
        infer.load("broken")


def test_a_change_keeps_all_else_as_it_was_typed(file, run, library):
    assert run("alias", "qwen2.5", "--top-k", 7).status == 0
    assert file.read_text() == TYPED.replace("top-k = 5", "top-k = 7")
    assert run("rm", "writer").status == 0
    lost = [line for line in TYPED.splitlines() if line not in file.read_text().replace("k = 7", "k = 5").splitlines()]
    assert lost == [
        "[writer]",
        'model = "qwen2.5"',
        "system = '''",
        "[not a table]",
        "'''",
        "[writer.options]",
        "seed = 1",
    ]
    system = 'Say """this"""\n\\and é.'
    assert run("alias", "quick", "--system", system, "--logit-bias", "4=-1.5", "--memory-limit", "1KiB").status == 0
    quick = library.find("quick")
    assert (quick.defaults, quick.settings) == (Defaults(system, {"logit_bias": {4: -1.5}}), {"memory_limit": 1024})
    assert "# Only a model." in file.read_text()


def test_a_wrong_change_writes_nothing(file, run):
    run("alias", "a/b", LLAMA).failed(2, "cannot be a name")
    run("alias", "new", "--seed", 1).failed(2, "Give the model")
    run("alias", "new", "absent.gguf").failed(1, "no such file")
    assert file.read_text() == TYPED


def test_a_file_that_is_not_toml_harms_only_names(file, run, library, caplog):
    file.write_text("[a]\nmodel = unquoted")
    run("alias", "new", LLAMA).failed(1, "not valid TOML", "line 2")
    run("-m", "a", "Hi there").ends_in_error(1, "not valid TOML")
    assert library.models() == [] and "not valid TOML" in caplog.text
    assert infer.load_tokenizer(str(LLAMA)).encode("a") and file.read_text() == "[a]\nmodel = unquoted"


def test_names_that_stand_for_each_other_are_refused(file, library):
    file.write_text('a = "b"\nb = "a"')
    assert "no file, hub id or other model" in library.find("a").problem


def test_an_existing_path_keeps_its_meaning(file, run):
    assert run("inspect", "quick", "--backend", "reference", "--json").json["arch"] == "llama"
    shutil.copy(MODELS / "qwen3/model.gguf", "quick")
    assert run("inspect", "quick", "--backend", "reference", "--json").json["arch"] == "qwen3"


@pytest.fixture
def named(run):
    Path("t.jinja").write_text(TEMPLATE)
    flags = "--backend", "reference", "--chat-template", "t.jinja", "--context", 99, "--kv-dtype", "f16", "--no-think"
    assert (
        run("alias", "mine", LLAMA, *flags, "--system", "Be <s>.", "--max-tokens", 2, "--logit-bias", "87=999").status
        == 0
    )


def test_a_request_wins_over_the_defaults_of_a_name(named):
    with infer.load("mine") as model:
        render = model.tokenizer.render_chat
        assert (model.backend, model.context) == ("reference", 99)
        assert render(HI) == "[system Be <s>.][user Hi]False "
        assert render([{"role": "system", "content": "Own"}, *HI], enable_thinking=True) == "[system Own][user Hi]True "
        assert render(HI, reasoning_effort="high").endswith("] high")
        reply = model.chat(HI)
        assert (reply.token_ids, reply.usage.prompt_tokens) == ([87, 87], len(model.tokenizer.encode_chat(HI)))
        assert model.chat(HI, max_tokens=1, logit_bias={88: 999}).token_ids == [88]


def test_the_command_line_wins_over_a_name(named, plugins, library):
    flags = ModelChoice(
        plugins, None, "auto", None, "exact", {"context": 80}, Defaults("Flag", {"max_tokens": 1}, "low")
    )
    with flags.for_model(library.find("mine")).load()[0] as model:
        assert (model.context, model.settings.kv_dtype) == (80, "f32")
        assert model.tokenizer.render_chat(HI) == "[system Flag][user Hi]True low"
        assert model.chat(HI).token_ids == [87]


@pytest.mark.thorough
def test_the_flags_of_serve_become_its_defaults(run, monkeypatch):
    chosen = []

    def stop(self, **_):
        chosen.append(self)
        raise infer.InferError("stopped.")

    monkeypatch.setattr(ModelChoice, "load", stop)
    run("serve", "-m", LLAMA, "--port", 0, "--system", "S", "--no-think", "--top-p", 0.5).ends_in_error(1, "stopped")
    assert chosen[0].defaults == Defaults("S", {"top_p": 0.5}, False)


@pytest.mark.thorough
def test_a_batch_does_not_reuse_results_of_another_system_text(named, run):
    Path("in.jsonl").write_text(json.dumps({"messages": HI}))
    batch = "batch", "in.jsonl", "-m", "mine", "-o", "out.jsonl"
    assert run(*batch).status == 0 and json.loads(Path("out.jsonl").read_text())["token_ids"] == [87, 87]
    run("alias", "mine", "--system", "Other.")
    run(*batch).failed(1, "prompting")


def test_a_chat_template_must_be_one(run):
    Path("plain.txt").write_text("chatml")
    run("-m", LLAMA, "--chat-template", "plain.txt", "Hi there").failed(2, "--chat-template", "Jinja")
    run("-m", LLAMA, "--chat-template", "chatml", "Hi there").failed(2, "cannot read chatml")


@pytest.mark.parametrize("source", ["Qwen2.5:latest", "writer"])
def test_a_name_does_not_lose_its_model_by_standing_for_itself(file, run, source):
    run("alias", "qwen2.5", source, "--top-k", 7).failed(2, "would stand for itself")
    assert file.read_text() == TYPED


def test_a_batch_of_completions_has_the_name_and_its_defaults(run, tmp_path):
    run("alias", "short", LLAMA, "--backend", "reference", "--max-tokens", 6, "--seed", 4, "--temperature", 5)
    line = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "Hi", "n": 2}}
    (tmp_path / "batch.jsonl").write_text(json.dumps(line))
    body = run("batch", "-m", "short", "batch.jsonl").json["response"]["body"]
    with infer.load(LLAMA, "reference") as model:
        expected = [model.generate("Hi", max_tokens=6, seed=seed, temperature=5).text for seed in (4, 5)]
    assert (body["model"], [choice["text"] for choice in body["choices"]]) == ("short", expected)


def test_a_file_is_listed_under_the_usual_name_of_its_mix(file):
    file.write_text(f"mixed = '{MODELS / 'llama-kquants/model.gguf'}'")
    assert Library().find("mixed").quantization == "Q4_K_M"
