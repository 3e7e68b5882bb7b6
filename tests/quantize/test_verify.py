import hashlib
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from infer.checkpoints.hub import fetch
from mock_hub import Handler, serving
from oracle_cases import MODELS, edited_folder

VISION = MODELS / "qwen3vl" / "hf"


def flip_a_bit(path, at=-1):
    data = bytearray(Path(path).read_bytes())
    data[at] ^= 1
    Path(path).write_bytes(data)


def statuses(result):
    return {Path(file["path"]).name: file["status"] for file in json.loads(result.out)["files"]}


def sums(*files):
    return "".join(f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.name}\n" for file in files)


def test_the_manifest_lists_every_file_and_any_shard_leads_to_it(quantize, run, out):
    files = [Path(file["path"]) for file in quantize(VISION, "F32", "--split", "200KiB").json["files"]]
    assert out.with_name("m.gguf.sha256").read_text() == sums(*files)
    assert len(files) > 2 and files[-1].name == "mmproj-m.gguf"
    for model in (files[0], files[1], out, out.parent, f"{out}.sha256"):
        assert statuses(run("verify", model, "--json")) == {file.name: "ok" for file in files}

    flip_a_bit(files[0], at=0)
    files[1].unlink()
    result = run("verify", files[0], "--json")
    assert result.ends_in_error(1, files[0].name, "does not match", "1 more")
    assert list(statuses(result).values()) == ["changed", "missing", *["ok"] * (len(files) - 2)]


@pytest.mark.skipif(not shutil.which("sha256sum"), reason="needs sha256sum")
@pytest.mark.parametrize("name", ["m.gguf", "é a\\b\n.gguf"])
def test_sha256sum_reads_ours_and_we_read_its(run, out, name):
    out = out.with_name(name)
    assert run("quantize", MODELS / "llama" / "hf", out, "--format", "Q8_0", "--no-kl").status == 0
    assert subprocess.run(["sha256sum", "--strict", "-c", f"{name}.sha256"], cwd=out.parent).returncode == 0
    Path(f"{out}.sha256").unlink()
    for style in ("--binary", "--tag"):
        out.with_name("SHA256SUMS").write_bytes(
            subprocess.check_output(["sha256sum", style, f"./{name}"], cwd=out.parent)
        )
        assert run("verify", out).out == f"{out}: ok\n"


@pytest.mark.parametrize("line", ["{}  a.gguf  \r\n", "# a\r{}  a.gguf\r", "\ufeff{} a.gguf", " {} *a.gguf\n", "{}\n"])
def test_a_manifest_is_read_however_it_was_typed(run, tmp_path, line):
    (model := tmp_path / "a.gguf").write_text("a")
    (tmp_path / "a.gguf.sha256").write_bytes(line.format(hashlib.sha256(b"a").hexdigest().upper()).encode())
    assert statuses(run("verify", model, "--json")) == {"a.gguf": "ok"}


def test_a_model_that_was_linked_renamed_or_deleted(run, out, tmp_path):
    assert run("verify", out.parent).ends_in_error(1, "holds no model")
    out.write_text("m")
    (manifest := out.with_name("m.gguf.sha256")).write_text(sums(out))
    (link := tmp_path / "link.gguf").symlink_to(out)
    assert statuses(run("verify", link, "--json")) == {"m.gguf": "ok"}
    manifest.rename(out.with_name("n.GGUF.sha256"))
    renamed = out.rename(out.with_name("n.GGUF"))
    assert run("verify", renamed).ends_in_error(1, "lists m.gguf, and not n.GGUF")
    renamed.unlink()
    assert statuses(run("verify", out.parent, "--json")) == {"m.gguf": "missing"}


def test_a_shared_manifest_is_read_only_for_the_model(run, tmp_path):
    for name in ("a.gguf", "b.gguf"):
        (tmp_path / name).write_text(name)
    (tmp_path / "SHA256SUMS").write_text(sums(tmp_path / "a.gguf", tmp_path / "b.gguf"))
    flip_a_bit(tmp_path / "b.gguf")
    assert run("verify", tmp_path / "a.gguf").status == 0
    assert run("verify", tmp_path / "b.gguf").ends_in_error(1, "does not match")


def test_a_folder_fails_if_a_file_that_it_loads_has_no_hash(run, tmp_path):
    folder = edited_folder("llama", tmp_path / "hf")
    files = sorted(folder.iterdir())
    (folder / "SHA256SUMS").write_text(sums(*files))
    assert statuses(run("verify", folder, "--json")) == {file.name: "ok" for file in files}
    (folder / "SHA256SUMS").write_text(sums(folder / "config.json"))
    assert run("verify", folder).ends_in_error(1, "model.safetensors has no hash")


def test_what_cannot_be_checked_fails(run, tmp_path):
    (model := tmp_path / "a.gguf").write_text("a")
    assert run("verify", model).ends_in_error(1, "no manifest", "--hub")
    assert run("verify", tmp_path / "b.gguf").ends_in_error(1, "no such file")
    for text, phrase in (("hello\n", "line 1"), ("", "lists no files"), (f"{'0' * 64}  ../x\n", "outside its folder")):
        (tmp_path / "a.gguf.sha256").write_text(text)
        assert run("verify", tmp_path / "a.gguf.sha256").ends_in_error(1, phrase)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """With the hashes that the hub lists when it is asked for blobs."""

    def entry(name, data):
        git = {"rfilename": name, "blobId": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()}
        large = {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
        return git if name.endswith(".json") else git | {"blobId": "0" * 40, "lfs": large}

    def get(handler, usual=Handler.do_GET):
        if "blobs=" not in handler.path or handler.server.refusals:
            return usual(handler)
        handler.server.paths.append(handler.path)
        siblings = [entry(*file) for file in handler.server.files.items()]
        handler.reply(200, {}, json.dumps({"id": "org/repo", "sha": "a" * 40, "siblings": siblings}).encode())

    monkeypatch.setattr(Handler, "do_GET", get)
    files = {file.name: file.read_bytes() for file in (MODELS / "llama" / "hf").iterdir()}
    with serving(files | {"q/m-Q8_0.gguf": b"8", "m-Q4_0.gguf": b"4"}, tmp_path, monkeypatch) as server:
        yield server


def test_a_download_is_checked_against_the_commit_that_it_came_from(hub, run, quantize):
    assert run("verify", "org/repo").ends_in_error(1, "has not been downloaded")
    assert quantize("org/repo", "Q8_0").status == 0
    folder, downloads = fetch("org/repo"), list(hub.downloads)
    assert statuses(run("verify", "org/repo", "--json")) == dict.fromkeys(downloads, "ok")
    assert f"/revision/{hub.commit}" in hub.paths[-1]

    flip_a_bit(folder / "model.safetensors")
    flip_a_bit(folder / "config.json")
    (folder / "tokenizer.json").unlink()
    result = run("verify", "org/repo", "--json")
    assert result.ends_in_error(1, "the hub's org/repo")
    faults = {name: status for name, status in statuses(result).items() if status != "ok"}
    assert faults == {"model.safetensors": "changed", "config.json": "changed", "tokenizer.json": "missing"}
    assert hub.downloads == downloads


def test_a_tag_chooses_the_files(hub, run):
    flip_a_bit(fetch("org/repo", "Q4_0"))
    assert run("verify", "org/repo:Q8_0").ends_in_error(1, "has not been downloaded")
    fetch("org/repo", "Q8_0")
    assert statuses(run("verify", "org/repo:Q8_0", "--json")) == {"m-Q8_0.gguf": "ok"}
    assert run("verify", "org/repo:Q4_0").ends_in_error(1, "does not match")


def test_local_files_are_checked_against_a_repository(hub, run, tmp_path):
    (model := tmp_path / "m-Q8_0.gguf").write_bytes(b"8")
    assert run("verify", model, "--hub", "org/repo").status == 0
    assert run("verify", edited_folder("llama", tmp_path / "hf", eps=1), "--hub", "org/repo").ends_in_error(
        1, "config.json"
    )
    assert run("verify", model.rename("other.gguf"), "--hub", "org/repo").ends_in_error(1, "no file named other.gguf")


def test_a_mirror_that_lists_no_hashes_is_asked_for_each_etag(hub, run, tmp_path):
    (model := tmp_path / "m-Q4_0.gguf").write_bytes(b"4")
    listing = {"id": "org/repo", "sha": hub.commit, "siblings": [{"rfilename": model.name}]}
    hub.refusals["listing"] = 200, {}, json.dumps(listing).encode()
    hub.refusals[model.name] = 200, {"ETag": hashlib.sha256(b"4").hexdigest(), "X-Repo-Commit": hub.commit}
    assert run("verify", model, "--hub", "org/repo").status == 0
    hub.refusals[model.name] = 200, {"ETag": '"anything"', "X-Repo-Commit": hub.commit}
    assert run("verify", model, "--hub", "org/repo").ends_in_error(1, "no valid hash")
