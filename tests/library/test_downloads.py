"""`infer pull`, `list` and `rm` over Hugging Face's cache, against a stand-in for the hub on loopback."""

import hashlib
import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

import infer
import infer.checkpoints.hub_download
from infer.errors import InferError
from mock_hub import serving
from oracle_cases import MODELS, edited_gguf

LLAMA = (MODELS / "llama/model.gguf").read_bytes()
QWEN = (MODELS / "qwen3/model.gguf").read_bytes()
QUANTS = {"m-Q4_K_M.gguf": LLAMA, "m-Q8_0.gguf": QWEN, "README.md": b"?"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(infer.checkpoints.hub_download, "_CHUNK_BYTES", 1)
    with serving(dict(QUANTS), tmp_path, monkeypatch) as server:
        server.large = {"m-Q4_K_M.gguf", "m-Q8_0.gguf"}
        yield server


def names(library, **flags):
    return [model.name for model in library.models(**flags)]


def stored_bytes():
    files = (file for file in Path("cache").rglob("*") if file.is_file() and not file.is_symlink())
    return sum(file.stat().st_size for file in files if file.stat().st_size > 1000)


def interrupt(library, source):
    """Stop a download at its first report of some bytes, and return how many."""

    def progress(state):
        if state.completed:
            raise KeyboardInterrupt(state.completed)

    with pytest.raises(KeyboardInterrupt) as stop:
        library.pull(source, progress)
    return stop.value.args[0]


def test_a_pulled_model_is_listed_with_its_size_and_runs_with_no_network(hub, run):
    pulled = run("pull", "org/repo:q8_0")
    assert pulled.out.startswith("org/repo:Q8_0 is on this machine") and "downloading m-Q8_0.gguf" in pulled.err
    requests = hub.requests
    (listed,) = run("list", "--json").json
    assert (listed["name"], listed["size"], listed["arch"], listed["kind"]) == (
        "org/repo:Q8_0",
        len(QWEN),
        "qwen3",
        "text",
    )
    assert Path(listed["source"]).read_bytes() == QWEN
    assert infer.load_tokenizer("org/repo:Q8_0").encode("a")
    assert hub.requests == requests
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings


@pytest.mark.parametrize("heeds_ranges", [True, False])
def test_an_interrupted_download_goes_on(hub, library, heeds_ranges):
    done = interrupt(library, "org/repo")
    assert 0 < done < len(LLAMA) and names(library) == []
    assert "infer pull org/repo:Q4_K_M" in library.find("org/repo:Q4_K_M").problem
    hub.heeds_ranges, hub.downloads, reports = heeds_ranges, [], []
    model = library.pull("hf.co/org/repo:latest", reports.append)
    assert (reports[0].completed, reports[-1].completed, reports[-1].total) == (done, len(LLAMA), len(LLAMA))
    assert hub.downloads == [] and Path(model.source).read_bytes() == LLAMA and stored_bytes() == len(LLAMA)


def test_a_damaged_part_is_downloaded_again(hub, library):
    done = interrupt(library, "org/repo")
    next(Path("cache").rglob(".partial/*/*.gguf")).write_bytes(bytes(done))
    assert Path(library.pull("org/repo").source).read_bytes() == LLAMA


@pytest.mark.thorough
def test_a_connection_that_breaks_is_made_again(hub, library):
    hub.cut.add("m-Q4_K_M.gguf")
    assert Path(library.pull("org/repo").source).read_bytes() == LLAMA


def test_what_would_not_fit_or_run_is_not_downloaded(hub, run, tmp_path, monkeypatch):
    other = edited_gguf(MODELS / "llama/model.gguf", tmp_path / "other.gguf", {"general.architecture": "other"})
    hub.files["m-Q8_0.gguf"] = other.read_bytes()
    run("pull", "org/repo:Q8_0").failed(1, "no installed plugin")
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=5))
    run("pull", "org/repo").failed(1, "5 bytes free")
    assert hub.downloads == []


def test_a_path_is_never_pulled_or_removed(hub, library, tmp_path):
    (tmp_path / "m.gguf").write_bytes(LLAMA)
    for call in (library.pull, library.remove, library.find):
        with pytest.raises(InferError, match="name"):
            call("m.gguf")
    assert (tmp_path / "m.gguf").exists()


def test_a_pull_updates_and_keeps_the_other_quantisation_listed(hub, library):
    before = library.pull("org/repo:Q4_K_M")
    library.pull("org/repo:Q8_0")
    hub.history[hub.commit], hub.commit = dict(hub.files), "b" * 40
    hub.files["m-Q4_K_M.gguf"] = newer = (MODELS / "qwen2/model.gguf").read_bytes()
    after = library.pull("org/repo:Q4_K_M")
    assert Path(after.source).read_bytes() == newer and after.digest != before.digest
    assert names(library) == ["org/repo:Q4_K_M", "org/repo:Q8_0"]
    assert library.remove("org/repo:Q4_K_M") == len(LLAMA) + len(newer)
    assert names(library) == ["org/repo:Q8_0"] and stored_bytes() == len(QWEN)


def test_removing_one_quantisation_leaves_the_others_and_what_they_share(hub, run, library):
    model, tower = ((MODELS / "qwen3vl" / name).read_bytes() for name in ("model.gguf", "mmproj.gguf"))
    hub.files = {"m-Q4_K_M.gguf": model, "m-Q8_0.gguf": model, "mmproj-F16.gguf": tower}
    for tag in ("Q4_K_M", "Q8_0"):
        assert library.pull(f"org/repo:{tag}").nbytes == len(model) + len(tower)
    run("rm", "org/repo").failed(2, "org/repo:Q4_K_M, org/repo:Q8_0")
    run("rm", "org/repo:Q8_0", "org/repo:Q9").failed(1, "org/repo:Q9")
    assert "freed 0 bytes" in run("rm", "org/repo:q4_k_m").out  # The two have one blob.
    requests = hub.requests
    with infer.load(library.find("org/repo:Q8_0").source, "reference") as loaded:
        assert loaded.generate("", images=[MODELS / "qwen3vl/image.png"], max_tokens=1).usage.prompt_tokens > 4
    assert hub.requests == requests
    assert library.remove("org/repo") == len(model) + len(tower)
    assert not Path("cache/models--org--repo").exists()


def test_a_blob_that_repositories_share_goes_with_the_last(hub, library, tmp_path):
    shared = tmp_path / "cache/blobs/ab" / ("ab" * 32)
    shared.parent.mkdir(parents=True)
    for repo in ("one", "two"):
        library.pull(f"org/{repo}")
        blob = tmp_path / f"cache/models--org--{repo}/blobs" / hashlib.sha256(LLAMA).hexdigest()
        blob.replace(shared)
        blob.symlink_to(os.path.relpath(shared, blob.parent))
    assert library.remove("org/one") == 0 and names(library) == ["org/two:Q4_K_M"]
    assert library.remove("org/two") == len(LLAMA) and not shared.exists()


def test_what_cannot_run_is_left_alone_until_it_is_named(hub, run, library):
    hub.files = {file.name: file.read_bytes() for file in (MODELS / "llama/hf").iterdir()}
    hub.files |= {"m-Q8_0.gguf": QWEN, "model.onnx": b"?"}
    hf_hub_download("org/onnx", "model.onnx", revision=hub.commit)
    dataset = shutil.copytree("cache/models--org--onnx", "cache/datasets--org--repo", symlinks=True)
    library.pull("org/repo")
    library.pull("org/repo:Q8_0")
    listed = run("list")
    assert "org/onnx" not in listed.out and "1 more cannot run" in listed.err
    assert names(library, unusable=True) == [f"org/onnx@{hub.commit}", "org/repo", "org/repo:Q8_0"]
    assert run("rm", "org/repo", "org/onnx").status == 0
    assert names(library, unusable=True) == ["org/repo:Q8_0"] and list(Path(dataset).glob("snapshots/*/model.onnx"))


def test_a_short_name_is_offered_once_its_model_is_pulled(hub, run, library):
    assert run("alias", "small", "org/repo:q8_0", "--top-k", 3).status == 0
    assert "infer pull small" in library.find("small").problem
    model = library.pull("small")
    assert (model.name, model.nbytes, model.defaults.options) == ("small", len(QWEN), {"top_k": 3})
    assert run("pull", "org/repo", "--name", "other").status == run("rm", "small").status == 0
    assert names(library) == ["org/repo:Q4_K_M", "org/repo:Q8_0", "other"]


def test_a_file_that_the_user_has_put_beside_a_download_is_not_removed(hub, library):
    own = Path(library.pull("org/repo").source).with_name("tuned-F16.gguf")
    own.write_bytes(QWEN)
    assert library.remove("org/repo") == len(LLAMA)
    assert own.read_bytes() == QWEN and names(library, unusable=True) == []
