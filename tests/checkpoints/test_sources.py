import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from infer.builtin import infer_checkpoint_readers
from infer.checkpoints import hub
from infer.errors import InferError


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch, oracle_models):
    """The folder `models`, in the working directory, with one GGUF file."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "fetch", lambda *args, **options: pytest.fail("the hub was asked"))
    Path("models").mkdir()
    shutil.copyfile(oracle_models / "llama" / "model.gguf", "models/tiny.gguf")
    return Path("models")


def test_a_folder_stands_for_its_one_gguf_model(opened, models):
    for name in ("config.json", "mmproj-F16.gguf", "._tiny.gguf", "imatrix.gguf", "mtp-tiny.gguf"):
        (models / name).write_text("{}")
    assert opened("models").path == models / "tiny.gguf"


def test_a_folder_of_several_models_lists_them(opened, models):
    (models / "other.gguf").touch()
    with pytest.raises(InferError, match=r"2 GGUF models.*other\.gguf, tiny\.gguf"):
        opened("models")


def test_an_adapter_in_the_folder_is_not_passed_over(opened, models):
    (models / "tiny-LoRA-F16.gguf").touch()
    with pytest.raises(InferError, match=r"tiny-LoRA-F16\.gguf"):
        opened("models")


def test_safetensors_come_before_a_gguf_beside_them(opened, oracle_models):
    for name in ("config.json", "model.safetensors"):
        shutil.copyfile(oracle_models / "llama" / "hf" / name, f"models/{name}")
    assert opened("models").convention == opened("models/model.safetensors").convention == "hf"


def test_gguf_is_known_by_its_content(opened, models):
    assert opened((models / "tiny.gguf").rename("sha256-é 1")).architecture == "llama"


def test_a_tilde_is_the_home_folder(opened, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert opened("~/models/tiny.gguf").path == tmp_path / "models" / "tiny.gguf"


@pytest.mark.parametrize(
    "source",
    ["absent/foo.gguf", "absent/model.safetensors", "./x/y", "../x", "x/y/z", "x/y/", "models/tin", "foo", Path("x/y")],
)
def test_a_mistyped_path_is_not_looked_up_on_the_hub(opened, source):
    with pytest.raises(InferError, match="no such file or folder"):
        opened(source)


def test_other_things_are_not_models(opened):
    Path("empty").mkdir()
    Path("notes.txt").write_text("hello")
    Path("download").write_text("version https://git-lfs.github.com/spec/v1")
    causes = {"empty": "not a model", "notes.txt": "not a model", "download": "Git LFS", "": "no model was named"}
    for source, cause in causes.items():
        with pytest.raises(InferError, match=cause):
            opened(source)


@pytest.mark.parametrize("order", [1, -1])
def test_the_order_of_readers_decides_nothing(opened, order):
    greedy = SimpleNamespace(name="greedy", accepts=Path.is_file, describe=lambda path: "read by the plugin")
    readers = [greedy, *infer_checkpoint_readers()][::order]
    Path("model.other").write_text("weights")
    assert opened("model.other", readers=readers, weights=False) == "read by the plugin"
    with pytest.raises(InferError, match="gguf and greedy each claim"):
        opened("models/tiny.gguf", readers=readers)
