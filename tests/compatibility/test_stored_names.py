"""The file of short names, in its first form."""

from pathlib import Path

from infer.library import Defaults, Library

SAMPLES = Path(__file__).with_name("samples")


def test_short_names_keep_their_meaning(monkeypatch):
    monkeypatch.setenv("INFER_CONFIG_DIR", str(SAMPLES))
    model = Library().find("terse:hot")
    assert (model.source, model.problem) == (str(SAMPLES / "model-00001-of-00002.gguf"), None)
    assert model.settings == {"context": 96, "kv_dtype": "f32"}
    assert model.defaults == Defaults('Be brief.\nSay "no" if unsure.', {"temperature": 1.5, "stop": ("END",)}, False)
