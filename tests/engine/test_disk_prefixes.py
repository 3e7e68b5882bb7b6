"""Prefixes that outlast their model: when they are used, and that the reply is then the one without them."""

import json
import shutil
import stat

import pytest

import infer
import infer.engine.disk_prefixes
from infer.cache_size import clear
from oracle_cases import MODELS
from random_models import random_ids

OPTIONS = {"max_tokens": 4, "ignore_eos": True, "logprobs": 8, "temperature": 0}
PROMPT = random_ids(300)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(infer.engine.disk_prefixes, "cache_dir", lambda: tmp_path)
    return tmp_path / "prefixes"


def reply(case="llama", prompt=PROMPT, backend="cpu", cache_scope="", **settings):
    source = MODELS / case / "model.gguf" if isinstance(case, str) else case
    with infer.load(source, backend, **{"prefix_disk": "1GiB", "context": 1024, **settings}) as model:
        return model.generate(prompt, cache_scope=cache_scope, **OPTIONS)


def files(folder):
    return sorted(folder.glob("*/*"))


@pytest.mark.parametrize("case", ["llama", "gemma3", "qwen35", "lfm2"])
def test_another_load_resumes_with_the_same_bits(case):
    first = reply(case)
    again = reply(case)
    assert (first.usage.cached_tokens, again.usage.cached_tokens) == (0, 299)
    assert again == first


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["reference", "opencl", "vulkan"])
def test_so_it_does_on_other_backends(backend):
    first, again = (reply("qwen35", backend=backend, deterministic=True) for _ in range(2))
    assert again.usage.cached_tokens == 299 and again.token_ids == first.token_ids


@pytest.mark.parametrize(("case", "reused"), [("llama", [0, 280, 280]), ("qwen35", [0, 0, 280])])
def test_prompts_that_part_share_what_they_have_in_common(case, reused):
    prompts = [PROMPT[:280] + [n] * 70 for n in (1, 2, 3)]
    replies = [reply(case, prompt) for prompt in prompts]
    assert [each.usage.cached_tokens for each in replies] == reused
    assert replies[-1] == reply(case, prompts[-1], prefix_disk=0)


def test_nothing_is_written_or_read_unless_it_is_asked_for(folder):
    with infer.load(MODELS / "llama" / "model.gguf", "cpu", context=1024) as model:
        model.generate(PROMPT, **OPTIONS)
    assert not folder.exists()
    reply()
    assert reply(prefix_disk=0).usage.cached_tokens == 0


def test_a_prefix_is_private_to_its_scope_and_its_owner(folder):
    reply(cache_scope="ann")
    assert [reply(cache_scope=scope).usage.cached_tokens for scope in ("bob", "", "ann")] == [0, 0, 299]
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (folder, *folder.rglob("*"))} == {0}


def test_a_prefix_is_not_used_with_other_settings_or_a_changed_config(tmp_path):
    model = shutil.copytree(MODELS / "llama" / "hf", tmp_path / "model")
    reply(model)
    assert reply(model, context=2048, sequences=2).usage.cached_tokens == 299
    assert reply(model, kv_dtype="f32").usage.cached_tokens == 0
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.01}))
    assert reply(model).usage.cached_tokens == 0


def test_a_prefix_is_not_used_with_other_weights_at_the_same_path(tmp_path):
    path = shutil.copyfile(MODELS / "llama" / "model.gguf", tmp_path / "model.gguf")
    reply(path)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "new.gguf").write_bytes(data)
    (tmp_path / "new.gguf").replace(path)
    assert reply(path).usage.cached_tokens == 0


@pytest.mark.parametrize("damage", ["flipped", "cut", "empty"])
def test_a_damaged_file_is_computed_again(folder, damage):
    expected = reply()
    (file,) = files(folder)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes({"flipped": data, "cut": data[: len(data) // 2], "empty": b""}[damage])
    again = reply()
    assert again == expected and again.usage.cached_tokens == 0
    assert reply().usage.cached_tokens == 299


def test_the_least_recently_used_gives_way_and_one_that_cannot_fit_is_left_out(folder):
    first, second, third = (random_ids(300, seed=n) for n in (1, 2, 3))
    reply(prompt=first)
    size = files(folder)[0].stat().st_size
    for prompt in (second, first, third):
        reply(prompt=prompt, prefix_disk=size * 5 // 2)
    reply(prompt=second, prefix_disk=size // 2)
    assert len(files(folder)) == 2
    assert [reply(prompt=each).usage.cached_tokens for each in (first, third, second)] == [299, 299, 0]


def test_a_longer_conversation_takes_the_place_of_its_start(folder):
    reply()
    reply(prompt=PROMPT + random_ids(300, seed=1))
    assert len(files(folder)) == 1


def test_clearing_the_cache_removes_them(folder, monkeypatch):
    reply()
    monkeypatch.setenv("INFER_CACHE_DIR", str(folder.parent))
    assert clear() and not files(folder)
