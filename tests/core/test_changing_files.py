"""A model's file that changes under a running process gives the same answers or a clear error."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import infer
from backends import engine_of
from devices import require
from infer.checkpoints import watch
from infer.checkpoints.files import map_file
from infer.runtime.device_state import DeviceState
from oracle_cases import MODELS
from random_models import write_model

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows lets nobody change a file that is mapped")

IDS = [5, 9, 17, 30]
CHANGED = "changed, or became unreadable, while it was in use"


def overwrite(path):
    """Other weights of the same size."""
    data = np.frombuffer(path.read_bytes(), np.uint8).copy()
    data[len(data) // 2 :] ^= 0x20
    with path.open("r+b") as file:
        file.write(data)


def overwrite_and_restore_times(path):
    before = path.stat()
    overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def overwrite_and_touch(path):
    overwrite(path)
    path.touch()


def empty(path):
    path.write_bytes(b"")


def replace_by_renaming(path):
    path.with_name("new").write_bytes(b"another model")
    path.with_name("new").replace(path)


def rename(path):
    path.rename(path.with_name("old"))


def make_read_only(path):
    path.chmod(0o400)


HARMFUL = [overwrite, overwrite_and_restore_times, overwrite_and_touch, empty]
HARMLESS = [replace_by_renaming, rename, make_read_only, Path.unlink]


@pytest.fixture
def file(tmp_path):
    return write_model(tmp_path / "model.gguf")


@pytest.fixture(params=["checksums", "too large for checksums"])
def has_checksums(request, monkeypatch):
    if request.param != "checksums":
        monkeypatch.setattr(watch, "MOST_SUMMED_BYTES", 0)
    return request.param == "checksums"


def assert_lost(model, path):
    for _ in range(2):
        with pytest.raises(infer.InferError, match=f"{path.name} {CHANGED}"):
            model.logits(IDS)
    assert not model.healthy


@pytest.mark.parametrize("change", HARMFUL)
def test_a_file_that_is_written_to_ends_the_model(file, change, has_checksums):
    with infer.load(file, "cpu", repack=False) as model:
        model.logits(IDS)
        change(file)
        assert_lost(model, file)


@pytest.mark.parametrize("change", HARMLESS)
def test_a_file_that_keeps_its_content_keeps_its_answers(file, change, has_checksums):
    with infer.load(file, "cpu", repack=False) as model:
        before = model.logits(IDS)
        change(file)
        np.testing.assert_array_equal(model.logits(IDS), before)


def test_a_file_that_is_touched_keeps_its_answers(file):
    with infer.load(file, "cpu") as model:
        before = model.logits(IDS)
        file.touch()
        np.testing.assert_array_equal(model.logits(IDS), before)


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_repacked_weights_give_the_same_answers_or_an_error(tmp_path, name):
    folder = Path(shutil.copytree(MODELS / name / "hf", tmp_path / "model", copy_function=shutil.copyfile))
    with infer.load(folder, "cpu") as model:
        before = model.logits(IDS)
        reads_the_file = any(each.in_place for each in engine_of(model).local.device_states.values())
        empty(folder / "model.safetensors")
        if reads_the_file:
            assert_lost(model, folder / "model.safetensors")
        else:
            np.testing.assert_array_equal(model.logits(IDS), before)


def test_each_shard_is_watched(tmp_path):
    samples = Path(__file__).parent.parent / "compatibility" / "samples"
    first, second = (Path(shutil.copy(shard, tmp_path)) for shard in sorted(samples.glob("model-*.gguf")))
    with infer.load(first, "cpu", repack=False) as model:
        overwrite(second)
        assert_lost(model, second)


def test_a_draft_model_is_watched(file, tmp_path):
    draft = write_model(tmp_path / "draft.gguf", seed=1)
    with infer.load(file, "cpu", repack=False, speculate=str(draft)) as model:
        empty(draft)
        with pytest.raises(infer.InferError, match=f"draft.gguf {CHANGED}"):
            model.generate(IDS, max_tokens=8, ignore_eos=True)


@pytest.mark.parametrize("change", [overwrite, empty])
def test_a_tower_that_changes_before_its_first_image_is_refused_and_text_goes_on(tmp_path, change):
    tower = Path(shutil.copyfile(MODELS / "qwen3vl" / "mmproj.gguf", tmp_path / "mmproj.gguf"))
    parts = [{"type": "image", "image": Image.new("RGB", (64, 64), "red")}]
    with infer.load(MODELS / "qwen3vl" / "model.gguf", "cpu", mmproj=str(tower)) as model:
        before = model.logits(IDS)
        change(tower)
        with pytest.raises(infer.InferError, match=f"mmproj.gguf {CHANGED}"):
            model.chat([{"role": "user", "content": parts}], max_tokens=1)
        np.testing.assert_array_equal(model.logits(IDS), before)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("change", [overwrite, empty])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_change_in_the_middle_of_a_step_is_caught(file, monkeypatch, backend, change):
    run = DeviceState.run

    def change_and_run(*arguments):
        monkeypatch.setattr(DeviceState, "run", run)
        change(file)
        run(*arguments)

    with infer.load(file, backend, repack=False, threads=3) as model:
        monkeypatch.setattr(DeviceState, "run", change_and_run)
        assert_lost(model, file)


@pytest.mark.parametrize("settings", [{}, {"repack": False}, {"quantize": "Q8_0"}], ids=str)
@pytest.mark.parametrize("change", [overwrite, empty])
def test_a_change_while_loading_is_caught(file, monkeypatch, settings, change):
    fill = DeviceState.fill

    def change_and_fill(device_state):
        change(file)
        fill(device_state)

    monkeypatch.setattr(DeviceState, "fill", change_and_fill)
    with pytest.raises(infer.InferError, match=CHANGED):
        infer.load(file, "cpu", threads=3, **settings)


@pytest.mark.thorough
def test_a_gpu_needs_the_file_only_for_what_it_streams(tmp_path):
    require("vulkan")
    file = Path(shutil.copyfile(MODELS / "qwen3moe" / "model.gguf", tmp_path / "model.gguf"))
    with (
        infer.load(file, "vulkan") as resident,
        infer.load(file, "vulkan", repack=False, expert_cache=2) as streaming,
    ):
        before = resident.logits(IDS)
        streaming.logits(IDS)
        empty(file)
        np.testing.assert_array_equal(resident.logits(IDS), before)
        assert_lost(streaming, file)


def test_pages_that_were_lost_are_remembered_though_the_file_is_put_back(file):
    content, before = file.read_bytes(), file.stat()
    mapped = map_file(file)
    empty(file)
    assert mapped[-1] == 0
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(infer.InferError, match=CHANGED):
        mapped.check()


PROGRAM = """
import faulthandler, mmap, os, signal, sys
from pathlib import Path
from infer.checkpoints.files import map_file

ours, foreign = Path(sys.argv[1], "ours"), Path(sys.argv[1], "foreign")
for path in (ours, foreign):
    path.write_bytes(b"x" * 20000)
mapped = map_file(ours)
other = mmap.mmap(os.open(foreign, os.O_RDWR), 0)
{}
"""


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("os.truncate(foreign, 0); other[-1]", -signal.SIGBUS),
        ("os.kill(os.getpid(), signal.SIGBUS)", -signal.SIGBUS),
        ("faulthandler.enable(); os.truncate(ours, 0); assert mapped[-1] == 0", 0),
    ],
)
def test_only_faults_in_model_files_are_handled(tmp_path, code, status):
    command = [sys.executable, "-c", PROGRAM.format(code), tmp_path]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=120).returncode == status
