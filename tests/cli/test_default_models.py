"""`--arch` without `-m`, against a stand-in for the hub."""

import numpy as np
import pytest

from infer.plugins import Plugins
from mock_hub import serving
from oracle_cases import MODELS, description, expected

GREEDY = "--backend", "cpu", "--preset", "exact", "--raw", "--temperature", 0, "--max-tokens", 16, "--json"


def files_of(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_every_architecture_has_a_default_model():
    assert all("/" in each.default_model for each in Plugins().architectures.all)


def test_the_default_model_is_fetched_and_its_tower_only_for_an_image(run, tmp_path, monkeypatch):
    case, folder = "qwen35-vision", MODELS / "qwen35-vision"
    files = {"Qwen-Q4_K_M.gguf": "model.gguf", "Qwen-Q8_0.gguf": "model.gguf", "mmproj-F16.gguf": "mmproj.gguf"}
    files = {name: (folder / file).read_bytes() for name, file in files.items()} | {"mmproj-F32.gguf": b"unused"}
    with serving(files, tmp_path, monkeypatch) as hub:
        assert run("--arch", "qwen35", *GREEDY, "Hello").json["arch"] == "qwen35"
        assert hub.downloads == ["Qwen-Q4_K_M.gguf"]
        assert all("unsloth/Qwen3.5-4B-GGUF" in path for path in hub.paths)
        reply = run("--arch", "qwen35", *GREEDY, "--image", folder / "image.png", description(case)["prompt"]).json
        assert reply["token_ids"] == expected(case)["greedy_ids"].tolist()
        assert hub.downloads == ["Qwen-Q4_K_M.gguf", "mmproj-F16.gguf"]


def test_a_default_model_that_the_hub_refuses_points_to_the_flag(run, tmp_path, monkeypatch):
    with serving({}, tmp_path, monkeypatch) as hub:
        hub.refusals["listing"] = 403, {}
        assert run("--arch", "lfm2", "Hello").failed(1, "LiquidAI/LFM2", "denies access", "-m")


def test_an_embedding_model_comes_with_its_dense_layers(run, tmp_path, monkeypatch):
    case = "embeddinggemma"
    with serving(files_of(MODELS / case / "hf"), tmp_path, monkeypatch):
        result = run("embed", "-m", "org/repo", "--preset", "exact", "--json", description(case)["prompt"])
    np.testing.assert_allclose(result.json, [expected(case)["embedding"]], atol=1e-4)


@pytest.mark.parametrize(("case", "arch"), [("bonsai-qwen3-q1", "qwen3"), ("bonsai2-tied", "qwen35")])
def test_bonsai_takes_qwen_files_and_the_transform_needs_no_flag(run, case, arch):
    for flags in (["--arch", "bonsai"], ["--arch", arch], []):
        reply = run("-m", MODELS / case / "model.gguf", *flags, *GREEDY, description(case)["prompt"]).json
        assert (reply["arch"], reply["token_ids"]) == (arch, expected(case)["greedy_ids"].tolist())


def test_bonsai_refuses_other_files(ask):
    assert ask("--arch", "bonsai", "Hello").failed(1, "llama", "bonsai")
