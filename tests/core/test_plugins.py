"""Plugins of a third party: those that add something, and those that are broken."""

import sys
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest

import infer
from backends import BACKENDS
from infer.architecture import LazyArchitecture
from infer.backend import DeviceInfo
from infer.checkpoints import StoredTensor
from infer.formats import BlockFormat
from infer.model.loading import load_with
from infer.ops import Op, RowKernel
from infer.placement.devices import choose_device
from infer.plugins import Plugins
from infer.presets import Preset
from infer.tracing import trace
from infer_architectures.llama import LLAMA
from oracle_cases import MODELS, assert_close
from random_models import float_tensor, model_tensors, random_ids, write_model

IDS = random_ids(20)


def giving(hook, *items):
    return SimpleNamespace(**{hook: infer.hookimpl(lambda: list(items))})


def logits_with(plugins, path, backend="reference", preset="exact", **settings):
    with load_with(Plugins(plugins), path, backend, None, preset, settings) as model:
        return model.logits(IDS)


@pytest.fixture
def file(tmp_path):
    return write_model(tmp_path / "llama.gguf")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a distribution with one module on the path, as pip would."""

    def install(body):
        (info := tmp_path / "site/third_party-1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: third-party\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[infer]\naardvark = third_party\n")
        (info.parent / "third_party.py").write_text(f"from infer import hookimpl\n{body}\n")
        monkeypatch.syspath_prepend(info.parent)

    yield install
    sys.modules.pop("third_party", None)


def test_an_installed_plugin_is_found(install, file):
    install(
        "from infer.presets import Preset\n@hookimpl\ndef infer_presets(): return [Preset('short', '', {'context': 9})]"
    )
    with infer.load(file, "reference", preset="short") as model:
        assert model.context == 9
    assert Plugins().sources["aardvark"] == "third-party"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("import a_missing_driver", "a_missing_driver"),
        ("def (", "SyntaxError"),
        ("raise SystemExit('no driver')", "no driver"),
        ("@hookimpl\ndef infer_backend(): ...", "infer_backend"),
        ("@hookimpl\ndef infer_backends(extra): ...", "extra"),
        ("@hookimpl\ndef infer_backends(): raise OSError('no driver')", "no driver"),
        ("@hookimpl\ndef infer_backends(): raise SystemExit('no driver')", "no driver"),
        ("@hookimpl\ndef infer_backends(): return 3", "TypeError"),
        ("@hookimpl\ndef infer_backends(): return [3]", "name"),
        ("class Odd: name = 3\n@hookimpl\ndef infer_backends(): return [Odd]", "name"),
    ],
)
def test_a_broken_plugin_harms_nothing_and_is_named_when_something_is_missing(install, file, body, reason):
    install(body)
    with infer.load(file) as model:
        assert np.isfinite(model.logits(IDS)).all()
    with pytest.raises(infer.InferError, match=f"(?s)'aardvark' failed.*{reason}"):
        infer.load(file, "theirs")


def test_a_name_claimed_twice_is_an_error_only_for_whoever_asks_for_it(file):
    plugins = {"rival": giving("infer_presets", Preset("exact", "", {}))}
    logits_with(plugins, file, preset="default")
    with pytest.raises(infer.InferError, match="'exact' is claimed by the plugins 'presets' and 'rival'"):
        logits_with(plugins, file)


def test_an_architecture_claimed_twice_harms_no_other():
    plugins = {name: giving("infer_architectures", LLAMA) for name in ("mine", "rival")}
    with pytest.raises(infer.InferError, match="rival"):
        logits_with(plugins, MODELS / "llama/hf")
    logits_with(plugins, MODELS / "qwen3/hf")


def test_another_plugin_takes_a_name_from_a_built_in_architecture():
    theirs = replace(LLAMA, default_model="their/model")
    assert Plugins({"older": giving("infer_architectures", theirs)}).architectures["llama"] is theirs


def test_another_plugin_takes_a_model_type_from_a_built_in_architecture_of_another_name():
    theirs = replace(Plugins().architectures["qwen3moe"], name="their-experts")
    plugins = Plugins({"older": giving("infer_architectures", theirs)})
    assert trace(plugins, MODELS / "qwen3moe/hf", None).architecture is theirs


def test_every_built_in_architecture_is_what_its_row_says():
    plugins = Plugins()
    listed = plugins.architectures.names
    assert [each.name for each in plugins.architectures.all] == listed, plugins.failures


@pytest.mark.parametrize(
    ("path", "reason"),
    [("a_missing_module:THEIRS", "a_missing_module"), ("infer_architectures.llama:LLAMA", "registered as 'theirs'")],
)
def test_a_lazy_architecture_is_imported_only_when_it_is_asked_for(file, path, reason):
    plugins = Plugins({"lazy": giving("infer_architectures", LazyArchitecture("theirs", path, ("theirs",)))})
    load_with(plugins, file, "reference", None, "exact", {}).close()
    assert "theirs" in plugins.architectures.names
    assert not plugins.failures
    with pytest.raises(infer.InferError, match=f"'lazy' failed.*{reason}"):
        plugins.architectures["theirs"]


def backend_with(name, devices):
    return giving("infer_backends", SimpleNamespace(name=name, devices=devices))


def test_auto_takes_a_real_gpu_and_never_a_software_driver(caplog):
    extra = {"soft": backend_with("soft", lambda: [DeviceInfo("soft", "0", "Emulator", "software", priority=99)])}
    assert choose_device(Plugins(extra), "auto", None).kind in ("cpu", "gpu")
    assert choose_device(Plugins(extra), "soft", None).name == "Emulator"
    assert "software driver" in caplog.text
    extra["card"] = backend_with("card", lambda: [DeviceInfo("card", "0", "Card", "gpu", priority=99)])
    assert choose_device(Plugins(extra), "auto", None).name == "Card"


@pytest.mark.parametrize("devices", [list, lambda: __import__("a_missing_driver")])
def test_a_backend_that_finds_no_device_fails_by_name_and_alone(devices):
    plugins = Plugins({"card": backend_with("card", devices)})
    assert choose_device(plugins, "auto", None).backend != "card"
    with pytest.raises(infer.InferError, match="card"):
        choose_device(plugins, "card", None)


@dataclass(frozen=True)
class Reverse(Op):
    def widths(self, *inputs):
        return inputs

    def compute(self, step, x):
        return [x[:, ::-1]]

    def launches(self, site, schedule):
        k, width = RowKernel("reverse", schedule), site.inputs[0].spec.width
        x, out = k.floats(site.inputs[0]), k.floats(site.outputs[0], writable=True)
        with k.row() as row:
            for i in k.spread(width):
                out[row, i] = x[row, width - 1 - i]
        return [k.launch()]


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_architecture_brings_an_op_of_its_own(file, tmp_path, backend):
    mirror = replace(
        LLAMA, name="mirror", model_types=(), forward=lambda *given: LLAMA.forward(*given).apply(Reverse())
    )
    path = write_model(tmp_path / "mirror.gguf", "mirror")
    logits = logits_with({"mirror": giving("infer_architectures", mirror)}, path, backend)
    assert_close(logits, logits_with({}, file)[:, ::-1])
    with pytest.raises(infer.InferError, match="'mirror', which no installed plugin runs"):
        infer.load(path, backend)


class Crumbs(BlockFormat):
    """32 codes of two bits, four to a byte, and then a float32 scale."""

    ggml_id, weights, nbytes, group, bits, zero = 200, 32, 12, 32, 2, 1

    def code(self, block, i):
        return (block.u8(i // 4) >> (2 * (i % 4))) & 3

    def block_scale(self, block):
        return block.f32(8)


@pytest.mark.parametrize(("preset", "repack"), [("exact", True), ("exact", False), ("default", True)])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_format_runs_from_its_description_alone(tmp_path, backend, preset, repack):
    rng, packed, plain = np.random.default_rng(0), {}, {}
    for name, tensor in model_tensors("llama").items():
        if len(tensor.shape) == 2:
            codes = rng.integers(0, 4, (np.prod(tensor.shape) // 32, 32))
            scales = rng.uniform(-0.15, 0.15, (len(codes), 1)).astype("<f4")
            data = np.hstack([(codes.reshape(-1, 8, 4) @ [1, 4, 16, 64]).astype(np.uint8), scales.view(np.uint8)])
            packed[name] = StoredTensor(name, tensor.shape, Crumbs(), data.tobytes())
            plain[name] = float_tensor(name, ((codes - 1) * scales).reshape(tensor.shape))
    path = write_model(tmp_path / "packed.gguf", tensors=packed)
    logits = logits_with({"crumbs": giving("infer_formats", Crumbs())}, path, backend, preset, repack=repack)
    assert_close(logits, logits_with({}, write_model(tmp_path / "plain.gguf", tensors=plain)), preset)


@pytest.mark.parametrize("name", ["Rival", "Q8_0"])
def test_a_type_id_claimed_twice_is_an_error_only_for_files_that_use_it(file, tmp_path, name):
    plugins = {"rival": giving("infer_formats", type(name, (Crumbs,), {"ggml_id": 8, "weights": 32, "nbytes": 34})())}
    logits_with(plugins, file)
    with pytest.raises(infer.InferError, match="Uninstall"):
        logits_with(plugins, write_model(tmp_path / "q8.gguf", formats="Q8_0"))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("INFER_API = 3", "it needs plugin API 3, and this infer has 2; upgrade"),
        ("from infer import not_yet\nINFER_API = 7", "cannot import name 'not_yet'"),
        ("INFER_API = '1.0'", "should be a version such as 2"),
    ],
)
def test_a_plugin_for_another_api_is_set_aside_with_the_reason(install, file, body, words):
    install(f"{body}\n@hookimpl\ndef infer_presets(): return [__import__('infer.presets').presets.Preset('new')]")
    with pytest.raises(infer.InferError, match=f"unknown preset 'new'.*'aardvark' failed: .*{words}"):
        infer.load(file, "reference", preset="new")
