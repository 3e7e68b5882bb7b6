"""The real client, against a stand-in for the hub on loopback."""

import errno
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download
from safetensors.numpy import save

from infer.checkpoints.hub import fetch
from infer.checkpoints.verification import expected_of
from infer.errors import InferError
from mock_hub import Handler, serving

SETTINGS = {"config.json": b'{"model_type": "llama"}', "tokenizer.json": b"{}", "chat_template.jinja": b"hello"}
SHARDED = {
    "model.safetensors.index.json": b'{"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}',
    "one.safetensors": save({"a": np.ones(2, np.float32)}),
    "two.safetensors": save({"b": np.ones(3, np.float32)}),
}
UNNEEDED = dict.fromkeys(["README.md", "consolidated.safetensors", "pytorch_model.bin", "onnx/config.json"], b"?")
UNNEEDED |= dict.fromkeys(["Icon\r", "saved on\\Windows.txt"], b"?")
SPLIT = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
QUANTS = ["m-Q4_K.gguf", "m-Q4_K_M.gguf", "m-BF16.gguf", "m.f16.gguf", "mmproj-F16.gguf", "m-q4_0-qat.gguf", *SPLIT]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(SETTINGS | SHARDED | UNNEEDED, tmp_path, monkeypatch) as server:
        yield server


def test_only_the_needed_files_are_downloaded(hub, opened, capfd):
    assert opened("org/repo").tensors.keys() == {"a", "b"}
    assert sorted(hub.downloads) == sorted(SETTINGS | SHARDED)
    assert capfd.readouterr().out == ""


def test_a_tokenizer_needs_no_weights_and_a_later_load_adds_them(hub, opened):
    assert opened("org/repo", weights=False).architecture == "llama"
    assert sorted(hub.downloads) == sorted(SETTINGS)
    assert opened("org/repo").tensors.keys() == {"a", "b"}
    assert sorted(hub.downloads) == sorted(SETTINGS | SHARDED)


def test_a_complete_copy_needs_neither_the_network_nor_the_client(hub):
    folder, requests = fetch("org/repo"), hub.requests
    script = (
        "import sys; from infer.checkpoints.hub import fetch;"
        "print(fetch('org/repo'), 'huggingface_hub.hf_api' in sys.modules)"
    )
    environment = os.environ | {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_ENDPOINT": hub.url}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == f"{folder} False\n"
    assert hub.requests == requests


@pytest.mark.parametrize("lost", ["chat_template.jinja", "two.safetensors"])
def test_an_incomplete_copy_is_completed(hub, lost):
    file = fetch("org/repo") / lost
    file.resolve().unlink()
    hub.downloads.clear()
    fetch("org/repo")
    assert (hub.downloads, file.read_bytes()) == ([lost], hub.files[lost])


def test_a_download_that_failed_part_way_carries_on(hub, opened):
    hub.refusals["two.safetensors"] = (403, {})
    with pytest.raises(InferError, match=r"two\.safetensors of org/repo"):
        opened("org/repo")
    hub.refusals.clear()
    assert opened("org/repo").tensors.keys() == {"a", "b"}
    assert sorted(hub.downloads) == sorted(SETTINGS | SHARDED)


def test_a_download_that_breaks_off_is_never_taken_for_the_file(hub, opened, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    hub.cut.add("two.safetensors")
    with pytest.raises(InferError, match=r"two\.safetensors of org/repo: .*Check the connection"):
        opened("org/repo")
    assert not list(Path(constants.HF_HUB_CACHE).rglob("two.safetensors"))
    hub.cut.clear()
    assert (fetch("org/repo") / "two.safetensors").read_bytes() == hub.files["two.safetensors"]


@pytest.mark.parametrize(
    "error",
    [OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), RuntimeError("I/O: No space left on device (os error 28)")],
)
def test_a_full_disk_is_not_blamed_on_the_network(hub, monkeypatch, error):
    monkeypatch.setattr("huggingface_hub.file_download.http_get", Mock(side_effect=error))
    with pytest.raises(InferError, match="Make room"):
        fetch("org/repo")


def test_other_programs_find_our_copy(hub):
    assert str(fetch("org/repo")) == snapshot_download("org/repo", local_files_only=True, allow_patterns=[*SHARDED])


def test_the_hubs_cache_gets_nothing_but_files_and_refs(hub):
    written = {path.name for path in fetch("org/repo").parents[1].iterdir()}
    assert written == {"blobs", "refs", "snapshots"}


@pytest.mark.parametrize("revision", ["main", "a" * 40])
def test_a_copy_whose_listing_is_lost_loads_offline_and_is_listed_again_online(hub, monkeypatch, tmp_path, revision):
    folder = fetch("org/repo", None, revision)
    hub.downloads.clear()
    monkeypatch.setenv("INFER_CACHE_DIR", str(tmp_path / "empty"))
    with monkeypatch.context() as patched:
        patched.setattr(constants, "HF_HUB_OFFLINE", True)
        assert fetch("org/repo", None, revision) == folder
    assert fetch("org/repo", None, revision) == folder
    requests = hub.requests
    assert fetch("org/repo", None, revision) == folder
    assert (hub.requests, hub.downloads) == (requests, [])


def test_a_copy_with_no_listing_outlasts_its_removal_from_the_hub(hub):
    hub.files = dict.fromkeys(QUANTS, b"GGUF")
    copy = Path(hf_hub_download("org/repo", "m-Q4_K_M.gguf", revision=hub.commit))
    (copy.parents[2] / "refs").mkdir(exist_ok=True)
    (copy.parents[2] / "refs" / "main").write_text(hub.commit)
    hub.history[hub.commit] = hub.files
    hub.commit, hub.files = "b" * 40, {"m-Q4_0.gguf": b"GGUF"}
    assert fetch("org/repo", "Q4_K_M") == copy
    requests = hub.requests
    assert fetch("org/repo", "Q4_K_M") == copy
    assert hub.requests == requests


OLD = "b" * 40


@pytest.fixture
def revisions(hub, oracle_models):
    """The newest commit has a Llama, and an older one a Qwen3."""
    hub.files = {"m-Q8_0.gguf": (oracle_models / "llama" / "model.gguf").read_bytes()}
    hub.history[OLD] = {"m-Q8_0.gguf": (oracle_models / "qwen3" / "model.gguf").read_bytes()}
    hub.refs = dict.fromkeys(["v1.0", "refs/pr/7", "step/100", OLD[:7]], OLD)
    return hub


@pytest.mark.parametrize(
    "ending", ["@v1.0", "@v1.0:Q8_0", ":Q8_0@v1.0", "@refs/pr/7", "@step/100", "@bbbbbbb", f"@{OLD}"]
)
def test_a_revision_is_downloaded_and_then_opens_offline_beside_main(revisions, opened, monkeypatch, caplog, ending):
    assert opened("org/repo").architecture == "llama"
    assert opened(f"org/repo{ending}").architecture == "qwen3"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert opened(f"org/repo{ending}").architecture == "qwen3"
    assert opened("org/repo").architecture == opened("org/repo@main").architecture == "llama"
    assert "could not check" not in caplog.text


@pytest.mark.parametrize("revision", ["v1.0", OLD])
def test_one_revision_never_stands_in_for_another(revisions, opened, monkeypatch, revision):
    newest = opened("org/repo").path
    with monkeypatch.context() as patched, pytest.raises(InferError, match="HF_HUB_OFFLINE"):
        patched.setattr(constants, "HF_HUB_OFFLINE", True)
        opened(f"org/repo@{revision}")
    opened(f"org/repo@{revision}")
    newest.unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InferError, match="HF_HUB_OFFLINE"):
        opened("org/repo")


def test_a_revision_is_verified_against_its_own_commit(revisions, opened):
    path = opened("org/repo@v1.0").path
    etag = hashlib.sha1(path.name.encode() + revisions.history[OLD][path.name]).hexdigest()
    for source, repo in (("org/repo@v1.0", None), (str(path), "org/repo@v1.0")):
        assert [(file.path, file.digest) for file in expected_of(source, repo)[1]] == [(path, etag)]


def test_an_unknown_revision_is_named(hub, opened):
    with pytest.raises(InferError, match="org/repo@v9: the repository has no such branch, tag or commit"):
        opened("org/repo@v9")


def test_a_mirror_that_gives_another_commit_than_the_one_named_is_refused(hub, opened):
    hub.refs[OLD] = hub.commit
    with pytest.raises(InferError, match=f"lists the commit {hub.commit} instead"):
        opened(f"org/repo@{OLD}")


def test_every_file_that_the_reader_heeds_is_downloaded(hub):
    modules = [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]
    heeded = ["generation_config.json", "tokenizer_config.json", "chat_template.json", "preprocessor_config.json"]
    heeded += ["additional_chat_templates/tool_use.jinja", "config_sentence_transformers.json", "1_Pooling/config.json"]
    hub.files |= dict.fromkeys(heeded, b"{}") | {"modules.json": json.dumps(modules).encode()}
    folder = fetch("org/repo")
    assert all((folder / name).is_file() for name in heeded)


def test_safetensors_with_a_shard_missing_are_not_downloaded(hub):
    del hub.files["two.safetensors"]
    with pytest.raises(InferError, match=r"lacks the shard 'two\.safetensors'"):
        fetch("org/repo")
    assert "one.safetensors" not in hub.downloads


def test_another_programs_copy_is_used_when_the_hub_is_down(hub, caplog, monkeypatch, tmp_path):
    folder = fetch("org/repo")
    monkeypatch.setenv("INFER_CACHE_DIR", str(tmp_path / "empty"))
    hub.refusals["listing"] = (503, {})
    assert fetch("org/repo") == folder
    assert "could not check org/repo" in caplog.text


def test_a_model_outlasts_the_download_of_another_from_a_later_commit(hub, caplog):
    hub.files = dict.fromkeys(QUANTS, b"GGUF")
    first = fetch("org/repo", "Q8_0")
    hub.commit = "b" * 40
    fetch("org/repo", "BF16")
    hub.refusals["listing"] = (503, {})
    assert fetch("org/repo", "Q8_0") == first and "could not check org/repo" in caplog.text
    first.with_name(Path(SPLIT[1]).name).unlink()
    with pytest.raises(InferError, match="status 503"):
        fetch("org/repo", "Q8_0")


def test_a_damaged_copy_says_what_to_delete(hub, opened):
    folder = fetch("org/repo")
    os.truncate(folder / "two.safetensors", 20)
    with pytest.raises(InferError, match=f"first delete {re.escape(str(folder.parents[1]))}"):
        opened("org/repo")
    shutil.rmtree(folder.parents[1])
    assert opened("org/repo").tensors.keys() == {"a", "b"}


def test_another_programs_update_is_followed(hub):
    folder = fetch("org/repo")
    hub.commit = "b" * 40
    (folder.parents[1] / "refs" / "main").write_text(hub.commit)
    assert fetch("org/repo") == folder.with_name(hub.commit)


@pytest.mark.parametrize(
    ("files", "tag", "expected"),
    [
        (QUANTS, "Q4_K", ["m-Q4_K.gguf"]),
        (QUANTS, "q4_k_m", ["m-Q4_K_M.gguf"]),
        (QUANTS, "F16", ["m.f16.gguf"]),
        (QUANTS, "Q4_0", ["m-q4_0-qat.gguf"]),
        (QUANTS, "Q8_0", SPLIT),
        (QUANTS, None, ["m-Q4_K_M.gguf"]),
        (["config.json", "mmproj-F16.gguf", *SPLIT], None, SPLIT),
        (["model.safetensors", "m-Q4_0.gguf"], None, ["m-Q4_0.gguf"]),
        (["m-Q4_0.gguf", "big-m-Q4_0.gguf"], "m-Q4_0.gguf", ["m-Q4_0.gguf"]),
    ],
)
def test_a_tag_picks_one_gguf_model(hub, files, tag, expected):
    hub.files = dict.fromkeys(files, b"GGUF")
    assert fetch("org/repo", tag).as_posix().endswith(f"/{expected[0]}")
    assert hub.downloads == expected


def test_what_is_cached_does_not_sway_the_choice(hub, opened, oracle_models):
    hub.files = dict.fromkeys(QUANTS, (oracle_models / "llama" / "model.gguf").read_bytes())
    assert opened("org/repo:BF16").path.name == "m-BF16.gguf"
    assert opened("org/repo").path.name == "m-Q4_K_M.gguf"


@pytest.mark.parametrize(
    ("files", "source", "cause"),
    [
        (QUANTS, "org/repo:Q4", "no GGUF models tagged Q4. .*m-Q8_0, m-BF16, m-Q4_K,"),
        (["a-Q2_K.gguf", "b-Q6_K.gguf"], "org/repo", "org/repo:TAG.*a-Q2_K, b-Q6_K"),
        (SPLIT[:1], "org/repo", "lacks the shard 'Q8_0/m-Q8_0-00002-of-00002.gguf'"),
        (["m.Q8_0.gguf.part1of2", "m.Q8_0.gguf.part2of2"], "org/repo", "join them"),
        (["adapter_config.json", "adapter_model.safetensors"], "org/repo", "is an adapter"),
        (["adapter_config.json", "config.json", "model.safetensors"], "org/repo", "has an adapter"),
        (["m.gguf"], "https://huggingface.co/org/repo/blob/v2/m.gguf", "hub id instead: org/repo@v2:m$"),
        (["m.gguf"], "org/repo@../../elsewhere", "no such file or folder"),
        (["a-Q2_K.gguf", "b-Q2_K.gguf"], "org/repo:Q2_K", "2 GGUF models tagged Q2_K.*a-Q2_K, b-Q2_K"),
        (["model.safetensors"], "org/repo:Q2_K", "has no GGUF model"),
        (["config.json", "pytorch_model.bin"], "org/repo", "only as a pickle"),
        (["config.json", "model.onnx"], "org/repo", "has no model.safetensors"),
        (["adapter.json", "model.safetensors"], "org/repo", "has no config.json"),
        *(([name], "org/repo", "not a valid name") for name in ("../m.gguf", "/m.gguf", "C:m.gguf", "\x1b[2Jm.gguf")),
        (["m.gguf"], "https://huggingface.co/org/repo/tree/main", "hub id instead: org/repo$"),
        (["m.gguf"], "hf.co/org/repo:Q8_0", "hub id instead: org/repo:Q8_0$"),
        (["m.gguf"], "hf://org/repo/a/m-Q8_0-00001-of-00002.gguf?download=true", "instead: org/repo:m-Q8_0$"),
    ],
)
def test_nothing_is_downloaded_without_one_model_to_load(hub, opened, files, source, cause):
    hub.files = dict.fromkeys(files, b"?")
    with pytest.raises(InferError, match=cause):
        opened(source)
    assert not hub.downloads


@pytest.mark.parametrize(
    ("request_for", "refusal", "cause"),
    [
        ("listing", (404, {}), "neither on the hub nor a local path"),
        ("listing", (401, {"X-Error-Code": "RepoNotFound"}), "neither on the hub nor a local path"),
        ("listing", (403, {}), "denies access"),
        ("listing", (503, {}), "status 503"),
        ("listing", (200, {}, b"<html>Log in to this network</html>"), "no usable answer"),
        ("config.json", (401, {"X-Error-Code": "GatedRepo"}), "gated, accept its terms"),
        ("config.json", (403, {}), "denies access"),
        ("listing", (401, {"X-Error-Message": "Invalid credentials in Authorization header"}), "your token"),
        ("listing", (403, {"X-Error-Message": "Access to this resource is disabled."}), "has disabled"),
        ("listing", (429, {}), "reached a limit"),
        ("config.json", (403, {"X-Error-Code": "EgressLimitReached"}), "reached a limit"),
        ("two.safetensors", (404, {"X-Error-Code": "EntryNotFound"}), "does not have it"),
    ],
)
def test_a_refusal_is_explained(hub, request_for, refusal, cause):
    hub.refusals[request_for] = refusal
    with pytest.raises(InferError, match=f"org/repo: .*{cause}"):
        fetch("org/repo")


def test_a_hub_that_hangs_up_is_explained(hub, monkeypatch):
    monkeypatch.setattr(Handler, "do_GET", lambda handler: None)
    with pytest.raises(InferError, match="Check the connection"):
        fetch("org/repo")


def test_offline_mode_is_obeyed(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InferError, match="HF_HUB_OFFLINE is set"):
        fetch("org/repo")
    assert hub.requests == 0


def test_a_cache_that_cannot_be_written_is_explained(hub, tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    with pytest.raises(InferError, match="set HF_HUB_CACHE"):
        fetch("org/repo")
