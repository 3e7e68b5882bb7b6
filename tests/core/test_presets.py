import numpy as np
import pytest

import infer
from infer.plugins import Plugins
from infer.preset_search import resolve_settings
from infer.presets import Preset
from oracle_cases import MODELS, assert_close, expected


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("INFER_CONFIG_DIR", str(tmp_path))
    (tmp_path / "presets").mkdir()
    return tmp_path / "presets"


def resolved(preset, plugins=None, **given):
    return resolve_settings(plugins or Plugins(), preset, given).model_dump(exclude_unset=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("my é.toml", 'extends = "exact"\r\n\r\nkv-dtype = "q8"\r\n'),
        ("a.toml", 'extends = ["default", "exact"]\n[settings]\nkv_dtype = "q8"'),
        ("A.JSON", '{"extends": "exact", "description": "é", "settings": {"kv-dtype": "q8"}}'),
    ],
)
def test_a_file_is_read_however_it_was_saved(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert resolved(tmp_path / name) == resolved(str(tmp_path / name)) == {"activations": "f32", "kv_dtype": "q8"}


def test_later_bases_then_the_preset_then_the_caller_take_precedence(folder):
    (folder / "bases").mkdir()
    (folder / "bases/small.json").write_text('{"kv_dtype": "q4", "context": 9, "threads": 1, "mmproj": "t.gguf"}')
    (folder / "bases/t.gguf").touch()
    (folder / "mine.toml").write_text('extends = ["exact", "bases/small.json"]\ncontext = 10\nthreads = 2')
    wanted = {"activations": "f32", "kv_dtype": "q4", "context": 10, "threads": 3}
    assert resolved("mine", threads=3) == wanted | {"mmproj": str(folder / "bases/t.gguf")}


def test_aliases_work_from_plugins_and_from_files(folder, caplog):
    class Plugin:
        @infer.hookimpl
        def infer_presets(self):
            return [Preset("lean", settings={"kv_dtype": "q8"}, extends=["strict"], aliases=["thin"])]

    (folder / "mine.toml").write_text('extends = "thin"\naliases = "ours"')
    assert resolved("ours", Plugins({"plugin": Plugin()})) == {"kv_dtype": "q8", "missing_feature": "fail"}
    assert not caplog.messages


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.toml", "kv_dtyp = 'q8'", r"a\.toml: unknown key 'kv_dtyp'\. Did you mean 'kv_dtype'"),
        ("a.toml", "extend = 'exact'", "Did you mean 'extends'"),
        ("a.toml", "extends = 'exakt'", "a extends exakt: .*Did you mean 'exact'"),
        ("a.toml", "extends = '~nobody-here/x.toml'", "cannot read"),
        ("a.toml", "[settings]\nextends = 'exact'", "Move it above"),
        ("a.toml", "extends = 3", "a list of names"),
        ("a.toml", "kv_dtype = 'q3'", "kv_dtype cannot be 'q3'"),
        ("a.toml", "kv_dtype = q8", "not valid TOML.*line 1"),
        ("a.toml", "threads = 1\n[settings]\nthreads = 2", "threads is set twice"),
        ("a.toml", "extends = 'b'", "cycle: a → b → a"),
        ("a.toml", "extends = './a.toml'", "cycle"),
        ("a.json", '{"fuse": true, "fuse": false}', "fuse is set twice"),
        ("a.toml", '{"fuse": true}', "not valid TOML"),
        ("a.json", r'{"mmproj": "C:\models"}', r"not valid JSON: Invalid \\escape: column 15"),
        ("a.json", "[]", "should be an object"),
        ("exact.toml", "", "claimed by .*exact.toml and by a plugin"),
    ],
)
def test_a_mistake_is_explained_and_troubles_no_other_preset(folder, name, text, words):
    (folder / name).write_text(text)
    (folder / "b.toml").write_text("extends = 'a'")
    with pytest.raises(infer.InferError, match=words):
        resolved(name.split(".")[0])
    assert resolved("strict") == {"missing_feature": "fail"}


@pytest.mark.parametrize(("activations", "format"), [("f32", "F32"), ("f16", "F16")])
def test_weights_can_be_dequantised_first(activations, format):
    want, settings = expected("llama-kquants"), {"kernel_path": "dequantize", "activations": activations}
    with infer.load(MODELS / "llama-kquants/model.gguf", "reference", preset="exact", **settings) as model:
        assert {matrix.layout.format.name for matrix in model._engine.program.lowered.matrices.values()} == {format}
        assert_close(
            model.logits(want["input_ids"].tolist()), want["logits"], "exact" if format == "F32" else "default"
        )


def test_f16_activations_are_never_narrowed_to_int8():
    def logits(activations):
        with infer.load(MODELS / "llama-kquants/model.gguf", "cpu", activations=activations) as model:
            return model.logits([3, 4, 5])

    assert np.array_equal(logits("f16"), logits("f32")) and not np.array_equal(logits("f16"), logits("int8"))


def test_a_backslash_in_single_quotes_stays_as_typed(tmp_path):
    (tmp_path / "p.toml").write_text(r"mmproj = 'C:\temp\new.gguf'")
    assert Preset.read(tmp_path / "p.toml").settings == {"mmproj": r"C:\temp\new.gguf"}


@pytest.mark.parametrize("name", ["p.json", "p.toml"])
def test_an_empty_preset_sets_nothing(tmp_path, name):
    (tmp_path / name).write_text("\n")
    assert Preset.read(tmp_path / name).settings == {}
