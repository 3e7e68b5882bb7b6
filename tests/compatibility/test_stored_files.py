"""Files that release 0.1.0 wrote or read. A sample is never changed: a new form of a file gets a new one."""

import json
import shutil
from pathlib import Path

import pytest

import infer
import infer.compiler.tuning_cache
from infer.cli import main
from infer.cli.conversation import Exchange
from infer.cli.saved_chat import load_chat
from infer.compiler.tuning_cache import TuningCache
from infer.model.vision.images import open_image
from oracle_cases import MODELS, assert_close, expected

MODEL = "model-00001-of-00002.gguf"
"""The oracle's `qwen3`, in Q8_0."""
BATCH = ["batch", "requests.jsonl", "-m", MODEL, "--backend", "cpu", "--preset", "exact", "--temperature", "0"]


def read_results(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("samples"), tmp_path / "samples"))


def test_a_written_model_gives_the_logits_and_tokens_of_its_source():
    wanted, messages = expected("qwen3"), [{"role": "user", "content": "Héllo"}]
    with infer.load(MODEL, "cpu", preset="exact") as model:
        assert_close(model.logits(wanted["input_ids"].tolist()), wanted["logits"], "default")
        assert model.tokenizer.encode_chat(messages) == infer.load_tokenizer(MODELS / "qwen3/hf").encode_chat(messages)


def test_a_manifest_verifies_both_shards(capsys):
    assert main(["verify", "model.gguf.sha256"]) == 0
    assert capsys.readouterr().out.split().count("ok") == 2


def test_presets_in_toml_and_json_give_their_settings():
    with infer.load(MODEL, "reference", preset="lean.toml") as model:
        settings = model.settings
    assert (settings.kv_dtype, settings.activations, settings.missing_feature) == ("q8", "f32", "fail")
    assert (settings.context, settings.prefix_cache, settings.memory_limit) == (256, 2**20, 2**30)


def answers(results):
    return [{key: each[key] for key in each.keys() - {"request", "made_with"}} for each in results]


def test_a_batch_goes_on_from_its_results(capsys):
    results, flags = Path("results.jsonl"), ["--backend", "cpu", "--preset", "exact", "--temperature", "0"]
    before = list(map(json.loads, results.read_text().splitlines()))
    assert main(["batch", "requests.jsonl", "-o", str(results), "-m", MODEL, *flags]) == 0
    *kept, added = map(json.loads, results.read_text().splitlines())
    assert answers(kept) == answers(before) and (added["line"], len(added["token_ids"])) == (3, 4)
    assert "2 of 3 requests are answered" in capsys.readouterr().err


def test_results_of_the_first_version_are_tied_to_the_model_that_resumes_them(capsys):
    Path("requests.jsonl").write_text("".join(Path("requests.jsonl").read_text().splitlines(keepends=True)[:2]))
    assert main([*BATCH, "-o", "results.jsonl"]) == 0
    Path(MODEL).unlink()
    shutil.copyfile(MODELS / "qwen3/model.gguf", MODEL)
    assert main([*BATCH, "-o", "results.jsonl"]) == 1
    assert "results of another model" in capsys.readouterr().err


def test_results_of_the_first_version_are_kept_and_made_again_under_quantize():
    before = read_results("results.jsonl")
    assert main([*BATCH, "-o", "results.jsonl", "--quantize", "Q4_0"]) == 0
    assert read_results("results.jsonl.unused") == before
    assert [each["made_with"]["quantize"] for each in read_results("results.jsonl")] == ["Q4_0"] * 3


def test_results_of_the_first_version_are_not_taken_for_those_of_other_settings():
    before = Path("results.jsonl").read_bytes()
    assert main([*BATCH, "-o", "results.jsonl", "--kv-dtype", "q8"]) == 1
    assert Path("results.jsonl").read_bytes() == before


def test_an_edit_costs_one_result_of_the_first_version():
    first, second = read_results("results.jsonl")
    Path("requests.jsonl").write_text(Path("requests.jsonl").read_text().replace("Hello", "Goodbye"))
    assert main([*BATCH, "-o", "results.jsonl"]) == 0
    assert answers(read_results("results.jsonl"))[1:2] == answers([second])
    assert read_results("results.jsonl.unused") == [first]


def test_a_batch_goes_on_from_results_of_the_second_version_and_its_unused_ones(capsys):
    (first,), (second,) = read_results("results-2.jsonl"), read_results("results-2.jsonl.unused")
    assert main([*BATCH, "-o", "results-2.jsonl"]) == 0
    assert read_results("results-2.jsonl")[:2] == [first, second]
    assert "2 of 3 requests are answered" in capsys.readouterr().err


def test_a_batch_of_openais_lines_goes_on_from_its_results():
    (stored,) = read_results("results-openai.jsonl")
    assert main(["batch", "requests-openai.jsonl", *BATCH[2:], "-o", "results-openai.jsonl"]) == 0
    first, second = read_results("results-openai.jsonl")
    assert first == stored and second["custom_id"] == "b"


def test_a_saved_chat_opens_whole():
    system, (first, second) = load_chat("chat.json")
    assert (system, first) == ("Be brief.", Exchange("Héllo", "Hi."))
    assert (second.text, second.reply) == ("What is this?", "Red.")
    assert [open_image(each).getpixel((0, 0)) for each in second.images] == [(255, 0, 0)]


def test_saved_states_are_a_baseline_that_only_their_own_model_meets():
    flags = ["--backend", "cpu", "--preset", "exact", "--against", "states.npz"]
    assert main(["diff", "-m", str(MODELS / "qwen3/hf"), *flags]) == 0
    assert main(["diff", "-m", MODEL, *flags]) == 1


def test_tuning_results_are_read_and_outlast_the_next_tuning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(infer.compiler.tuning_cache, "cache_dir", lambda: tmp_path)
    with infer.load(MODEL, "cpu", preset="exact") as model:
        device = model._engine.program.lowered.device
        (path := TuningCache(device).path).parent.mkdir()
        shutil.copy("tuning.json", path)
        TuningCache(device).save({}, {})
    assert json.loads(path.read_bytes()) == json.loads(Path("tuning.json").read_bytes()) != {}
    assert not caplog.records
