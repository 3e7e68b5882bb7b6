"""`--arch` without `-m`, against a stand-in for the hub, and the default models against the hub itself."""

import os

import numpy as np
import pytest
from huggingface_hub import constants

from infer.checkpoints.hub_cache import Snapshot
from infer.plugins import Plugins
from infer.tracing import trace
from mock_hub import serving
from oracle_cases import MODELS, description, expected

GREEDY = "--backend", "cpu", "--preset", "exact", "--raw", "--temperature", 0, "--max-tokens", 16, "--json"


def files_of(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_every_architecture_has_a_default_model():
    assert all("/" in each.default_model for each in Plugins().architectures.all)


class Accepted(Exception):
    """All that comes before a download has passed."""


@pytest.mark.thorough
@pytest.mark.skipif(not os.environ.get("INFER_TEST_HUB"), reason="set INFER_TEST_HUB=1 where the whole hub is in reach")
@pytest.mark.parametrize("arch", Plugins().architectures.names)
def test_the_default_model_is_published_and_its_header_is_accepted(arch, tmp_path, monkeypatch):
    """Only the listing and the header are fetched."""

    def download(snapshot, file):
        raise Accepted(file)

    plugins = Plugins()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)  # A default must need no login.
    monkeypatch.setattr(Snapshot, "download", download)
    with pytest.raises(Accepted, match=r"\.gguf$"):
        trace(plugins, plugins.architectures[arch].default_model, arch)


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


def test_the_default_of_gemma4_is_found_among_its_drafts(run, tmp_path, monkeypatch):
    names = [f"{kind}gemma-4-E4B-it-{tag}.gguf" for kind in ("", "mtp-", "mmproj-") for tag in ("BF16", "Q8_0", "Q4_0")]
    with serving(dict.fromkeys(names, (MODELS / "gemma4/model.gguf").read_bytes()), tmp_path, monkeypatch) as hub:
        assert run("--arch", "gemma4", *GREEDY, "Hello").json["arch"] == "gemma4"
    assert hub.downloads == ["gemma-4-E4B-it-Q4_0.gguf"]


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
