"""Which stored results a batch takes up. They are marked in the file, to tell those kept from those made again."""

import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

import infer
import infer.cli.provenance
import infer.model.loading
from infer.cli.journal import Journal, open_journal
from infer.cli.provenance import NEUTRAL_SETTINGS
from oracle_cases import MODELS

OUTPUT = Path("out.jsonl")
UNUSED = Path("out.jsonl.unused")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def batch(run, gguf):
    """Runs requests, or a prompt for each letter of a string."""

    def batch(requests, *flags, model=gguf):
        lines = "\n".join(map(json.dumps, requests)).encode()
        return run("batch", "-m", model, "--backend", "reference", "--max-tokens", 1, "-o", OUTPUT, *flags, stdin=lines)

    return batch


def stored(path=OUTPUT):
    return [json.loads(line) for line in path.read_text().splitlines()]


def mark():
    OUTPUT.write_text("".join(json.dumps(each | {"mark": each["line"]}) + "\n" for each in stored()))


def marks(path=OUTPUT):
    return [each.get("mark") for each in stored(path)]


def change_a_weight(path):
    """The size and the time of modification stay as they were."""
    status = os.stat(path)
    data = bytearray(Path(path).read_bytes())
    data[-4] ^= 1
    Path(path).write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_only_new_and_edited_lines_are_run_and_no_result_is_lost(batch):
    batch("abcd")
    mark()
    result = batch("dxaB")
    assert result.status == 0 and "2 of the results answer no present request" in result.err
    assert (marks(), marks(UNUSED)) == ([4, None, 1, None], [2, 3])
    assert [each["line"] for each in stored()] == [1, 2, 3, 4]
    batch("abcdxB")
    assert marks() == [1, 2, 3, 4, None, None] and os.listdir() == [OUTPUT.name]


def test_equal_requests_each_have_a_result_of_their_own(batch):
    batch("aa")
    mark()
    batch("aaa")
    assert marks() == [1, 2, None]


def test_results_that_were_written_twice_are_passed_over(batch, request):
    batch("ab")
    OUTPUT.write_text(OUTPUT.read_text() * 2)
    request.getfixturevalue("no_loading")
    assert batch("ab").status == 0 and len(stored()) == 2


def test_a_request_is_the_same_however_it_is_written(batch):
    batch([{"id": 1, "prompt": "a", "seed": 3, "temperature": 1}, "b"])
    mark()
    again = [{"temperature": 1.0, "stop": None, "prompt": "a", "id": 1}, {"prompt": "b", "seed": 4, "max_tokens": 1}]
    batch(again, "--seed", 3)
    assert marks() == [1, None]
    batch([again[0] | {"seed": 3}, {"prompt": "b", "max_tokens": 1}], "--top-p", 1, "--temperature", 0)
    assert marks() == [1, 2]


def test_the_order_of_a_messages_keys_is_not_part_of_the_request(batch):
    batch([{"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}]}])
    mark()
    batch([{"messages": [{"content": [{"text": "a", "type": "text"}], "role": "user"}]}])
    assert marks() == [1]


def test_the_order_of_a_schemas_properties_is_part_of_the_request(batch):
    def request(names):
        return {"prompt": "a", "json_schema": {"properties": {name: {} for name in names}}}

    batch(["a", request("xy")])
    mark()
    batch(["a", request("yx")])
    assert marks() == [1, None]


def test_a_models_name_and_settings_for_speed_do_not_count(batch, gguf, request):
    batch("ab", "--preset", "exact")
    shutil.copyfile(gguf, "renamed.gguf")
    Path("mine.toml").write_text('kv_dtype = "f32"\nthreads = 1\nprefill_chunk = 3\nimage_tokens = 4096')
    request.getfixturevalue("no_loading")
    result = batch("ab", "--preset", "mine.toml", "--activations", "f32", "--arch", "llama", model="renamed.gguf")
    assert result.status == 0 and "2 of 2 requests are answered" in result.err


def test_each_setting_is_known_to_change_answers_or_not():
    """One that names a file needs that file's content in the digest, as `mmproj` has."""
    counted = {"context", "kv_dtype", "activations", "kernel_path", "deterministic", "quantize", "image_tokens"}
    assert infer.Settings.model_fields.keys() == counted | {"mmproj", "lora", "chat_template"} | NEUTRAL_SETTINGS


def test_results_of_other_settings_or_options_are_refused_and_left_alone(batch):
    Path("mine.toml").write_text('kv_dtype = "q8"')
    batch("ab", "--preset", "mine.toml")
    before = OUTPUT.read_bytes()
    assert batch("ab", "--preset", "mine.toml", "--quantize", "Q4_0").failed(1, "quantize was the default, not Q4_0")
    assert batch("ab", "--preset", "mine.toml", "--temperature", 2).failed(1, "generation options")
    assert batch("xy", "--preset", "mine.toml").failed(1, "other requests")
    Path("mine.toml").write_text('kv_dtype = "f32"')
    assert batch("ab", "--preset", "mine.toml").failed(1, "kv_dtype was q8, not f32")
    assert OUTPUT.read_bytes() == before and not UNUSED.exists()


def test_each_file_of_a_folder_counts_and_its_other_files_do_not(batch, edited):
    folder = edited()
    batch("ab", model=folder)
    (folder / "README.md").write_text("Notes")
    (folder / "preset.json").write_text("{}")
    assert "2 of 2 requests are answered" in batch("ab", model=folder).err
    for name in ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        before = (folder / name).read_bytes()
        (folder / name).write_text(json.dumps(json.loads(before) | {"edited": True}))
        assert batch("ab", model=folder).failed(1, "another model")
        (folder / name).write_bytes(before)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert batch("ab", model=folder).failed(1, "another model")
    (folder / "chat_template.jinja").unlink()
    change_a_weight(folder / "model.safetensors")
    assert batch("ab", model=folder).failed(1, "another model")


def test_a_large_model_is_read_once_until_a_shard_changes(batch, monkeypatch):
    first, second = (
        shutil.copy(path, ".") for path in sorted(MODELS.parents[1].glob("compatibility/samples/model-*-of-00002.gguf"))
    )
    reads = []
    sha256_of = infer.cli.provenance.sha256_of
    monkeypatch.setattr(infer.cli.provenance, "WORTH_REMEMBERING", 0)
    monkeypatch.setattr(infer.cli.provenance, "sha256_of", lambda path: reads.append(path) or sha256_of(path))
    assert batch("ab", model=first).status == batch("abc", model=first).status == 0
    assert sorted(reads) == [Path(first), Path(second)]
    change_a_weight(second)
    assert batch("abc", model=first).failed(1, "another model")


def test_a_model_that_is_replaced_as_it_loads_gives_no_result(batch, gguf, monkeypatch):
    load_with = infer.model.loading.load_with

    def replace_and_load(*arguments):
        change_a_weight("model.gguf")
        return load_with(*arguments)

    monkeypatch.setattr(infer.model.loading, "load_with", replace_and_load)
    assert batch("a", model=shutil.copyfile(gguf, "model.gguf")).failed(1, "changed as the batch started")
    assert not OUTPUT.exists()


def test_images_and_the_tower_count_by_content_and_only_where_they_are_used(batch):
    def requests(name):
        return ["a", {"messages": [{"role": "user", "content": [{"type": "image", "image": name}]}]}]

    model, tower = (shutil.copyfile(MODELS / "qwen3vl" / name, name) for name in ("model.gguf", "mmproj.gguf"))
    Image.new("RGB", (32, 32), "red").save("a.png")
    assert batch(requests("a.png"), model=model).status == 0
    mark()
    os.rename("a.png", "b.png")
    batch(requests("b.png"), "--mmproj", tower, model=model)
    assert marks() == [1, 2]
    Image.new("RGB", (32, 32), "blue").save("b.png")
    batch(requests("b.png"), model=model)
    assert marks() == [1, None]
    mark()
    change_a_weight(tower)
    assert batch(requests("b.png"), model=model).status == 0 and marks() == [1, None]


def test_a_reply_that_memory_cut_short_is_kept_only_while_the_context_is_as_short(batch, monkeypatch):
    requests = ["a", {"prompt": [1, 2], "max_tokens": 8, "ignore_eos": True}]
    with monkeypatch.context() as patch:
        patch.setattr(infer.Model, "context", 5)
        batch(requests)
        mark()
        batch(requests)
        assert marks() == [1, 2] and len(stored()[1]["token_ids"]) == 3
    batch(requests)
    assert marks() == [1, None] and len(stored()[1]["token_ids"]) == 8


def test_a_second_run_is_kept_out_under_any_name_of_the_file(batch):
    Path("link").symlink_to(OUTPUT)
    with open_journal("link"):
        assert batch("a").failed(1, "another run is writing")
        assert batch("a").failed(1, "another run is writing")
    assert batch("a").status == 0 and sorted(os.listdir()) == ["link", OUTPUT.name]


@pytest.mark.parametrize("tail", ['{"line": 3, "text": "ha', '{"li', "\0" * 300], ids=range(3))
def test_a_run_that_was_killed_as_it_wrote_goes_on(batch, tail):
    batch("ab")
    mark()
    OUTPUT.write_text(OUTPUT.read_text() + tail)
    assert batch("abc").status == 0 and marks() == [1, 2, None]


def test_a_whole_result_that_an_edit_has_broken_is_named_and_not_dropped(batch):
    batch("ab")
    OUTPUT.write_text(OUTPUT.read_text().removesuffix("}\n") + ",}\n")
    assert batch("ab").failed(1, "line 2 of out.jsonl", "mend that line")


def test_an_interruption_loses_no_result_that_has_come(batch, monkeypatch):
    def interrupt_once_all_have_come(answers, **_):
        for answer in answers:
            answer.result()
        raise KeyboardInterrupt

    monkeypatch.setattr("infer.cli.batch_run._results", interrupt_once_all_have_come)
    assert batch("abc").status == 130 and len(stored()) == 3


def test_a_run_that_stops_while_it_sets_results_aside_loses_none(batch, monkeypatch):
    batch("abc")
    mark()
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "tidy", lambda _: 1 / 0)
        assert batch("a").status == 1
    assert batch("abc").status == 0 and marks() == [1, 2, 3]


def test_a_failed_line_is_run_again(batch):
    assert batch(["a", {"prompt": 7}, "c"]).status == 1
    assert ["error" in each for each in stored()] == [False, True, False]
    mark()
    assert batch("abc").status == 0 and marks() == [1, None, 3]


def test_results_that_an_editor_has_saved_again_are_kept(batch, request):
    batch("ab")
    before = OUTPUT.read_text()
    OUTPUT.write_text(before, "utf-16", newline="\r\n")
    request.getfixturevalue("no_loading")
    assert batch("ab").status == 0 and OUTPUT.read_text() == before


def test_a_batch_with_no_result_leaves_no_file(batch):
    assert batch("a", model="absent.gguf").failed(1, "absent.gguf")
    assert not os.listdir()


@pytest.mark.parametrize("path", [OUTPUT, UNUSED])
@pytest.mark.parametrize("data", [b'{"request": "GET /a", "error": "500"}\n', b"GGUF\0\0", b"\0" * 9], ids=range(3))
def test_a_file_with_anything_else_in_it_is_left_alone(batch, path, data):
    path.write_bytes(data)
    assert batch("a").failed(1, "another file") and path.read_bytes() == data
