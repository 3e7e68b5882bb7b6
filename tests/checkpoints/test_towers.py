"""Every tower here fits the model, so only names tell whose it is. Each file is given with its `general.name`."""

from pathlib import Path

import pytest

from infer.errors import InferError
from infer.plugins import Plugins
from infer.tracing import trace, trace_tower
from mock_hub import serving
from oracle_cases import MODELS, edited_gguf

PLUGINS = Plugins()
SEER = {"Seer-VL-4B-Q8_0": "Seer VL 4B"}


def written(folder, files):
    for stem, name in files.items():
        path = folder / f"{stem}.gguf"
        path.parent.mkdir(parents=True, exist_ok=True)
        edited_gguf(
            MODELS / "qwen3vl" / ("mmproj.gguf" if "mmproj" in stem else "model.gguf"), path, {"general.name": name}
        )
    return {f"{stem}.gguf": (folder / f"{stem}.gguf").read_bytes() for stem in files}


def tower_of(source, mmproj=None):
    model = trace(PLUGINS, source, None)
    return Path(trace_tower(PLUGINS, source, model, model.architecture.vision, mmproj).checkpoint.path)


OWN = [
    SEER | {"mmproj-F16": "Seer-Vl-4B"},
    SEER | {"mmproj-SeerVL-4B-F16": "Tmp Export"},
    SEER | {"Seer-VL-4B.mmproj-f16": ""},
    SEER | {"mmproj-Org_Seer-VL-4B-f16": ""},
    SEER | {"mmproj-model-f16": "0123456789abcdef" * 2 + "01234567"},
    SEER | {"mmproj-Other-F16": "Other", "mmproj-F16": "Other", "mmproj-Seer-VL-4B-Q8_0": "Seer VL 4B"},
    SEER | {"mmproj-F32": "Seer VL 4B", "mmproj-F16": "Seer VL 4B"},
    {"renamed": "Seer VL 4B", "mmproj-Seer-VL-4B-F16": ""},
    {"Seer-VL-4B-UD-Q4_K_XL": "", "mmproj-F16": "Seer VL 4B"},
    {"Q8_0/Seer-VL-4B-Q8_0": "Seer VL 4B", "mmproj-F16": "Seer VL 4B"},
    {"small": "Seer", "large": "Seer", "mmproj-large": "", "mmproj-small": ""},
    {"Seer-VL-4B-1M-Q8_0": "Seer VL 4B 1M", "mmproj-F16": "Seer-Vl-4B"},
    {"Seer-VL-4B-Medical-Q8_0": "Seer VL 4B Medical", "mmproj-Seer-VL-4B-F16": "Seer VL 4B"},
]
ANOTHERS = [
    SEER | {"mmproj-SomeOther-Finetune-f16": "SomeOther Finetune"},
    SEER | {"mmproj-Seer-VL-4B-Medical-f16": "Seer VL 4B Medical"},
    SEER | {"Other-Q8_0": "Other", "mmproj-Other-F16": ""},
    SEER | {"Other-Q8_0": "Other", "mmproj-F16": "Other"},
    SEER | {"mmproj-Medical_Seer-VL-4B-F16": "Medical_Seer VL 4B"},
    {"Alice-Q8_0": "Merged", "Bob-Q8_0": "Merged", "mmproj-Bob-F16": "Merged"},
    {"Alice-Q8_0": "Seer", "Bob-Vision-Q8_0": "Seer", "mmproj-Bob-Vision-F16": ""},
]


@pytest.mark.parametrize("files", OWN, ids=" ".join)
def test_the_models_own_tower_is_taken(tmp_path, files):
    written(tmp_path, files)
    model, *_, tower = files
    assert tower_of(tmp_path / f"{model}.gguf") == tmp_path / f"{tower}.gguf"


@pytest.mark.parametrize(
    "files",
    [
        *ANOTHERS,
        SEER | {"mmproj-F16": "Seer VL 4B Thinking"},
        SEER | {"Other-Q8_0": "Other", "mmproj-F16": ""},
        {"Seer-VL-4B-1M-Q8_0": "Seer VL 4B 1M", **SEER, "mmproj-F16": "Seer VL 4B"},
    ],
    ids=" ".join,
)
def test_another_models_tower_is_taken_only_when_it_is_named(tmp_path, files):
    written(tmp_path, files)
    model, *_, tower = (tmp_path / f"{stem}.gguf" for stem in files)
    with pytest.raises(InferError, match=f"{tower.name} .*another model.*--mmproj"):
        tower_of(model)
    assert tower_of(model, str(tower)) == tower


@pytest.mark.parametrize(
    "files",
    [
        *OWN,
        SEER | {"mmproj-F16": "Tmp Export"},
        {"4B/m-Q8_0": "", "2B/m-Q8_0": "", "2B/mmproj-F16": "", "4B/mmproj-F32": ""},
    ],
    ids=" ".join,
)
def test_a_repositorys_tower_is_the_only_one_downloaded(tmp_path, monkeypatch, files):
    model, *_, tower = files
    with serving(written(tmp_path / "made", files), tmp_path, monkeypatch) as hub:
        tower_of(f"org/repo:{model}")
    assert hub.downloads == [f"{model}.gguf", f"{tower}.gguf"]


@pytest.mark.parametrize("files", ANOTHERS, ids=" ".join)
def test_another_models_tower_is_not_downloaded_unasked(tmp_path, monkeypatch, files):
    model, *_, tower = files
    with serving(written(tmp_path / "made", files), tmp_path, monkeypatch) as hub:
        with pytest.raises(InferError, match="another model"):
            tower_of(f"org/repo:{model}")
        assert hub.downloads == [f"{model}.gguf"]
        assert tower_of(f"org/repo:{model}", f"org/repo:{tower}").stem == tower


def test_the_tower_comes_from_the_models_commit_and_then_needs_no_network(tmp_path, monkeypatch):
    with serving(written(tmp_path / "made", OWN[0]), tmp_path, monkeypatch) as hub:
        folder = trace(PLUGINS, "org/repo", None).checkpoint.path.parent
        hub.history[hub.commit] = hub.files
        hub.commit = "b" * 40
        assert tower_of("org/repo") == folder / "mmproj-F16.gguf"
        requests = hub.requests
        assert tower_of("org/repo") == folder / "mmproj-F16.gguf"
        assert hub.requests == requests
