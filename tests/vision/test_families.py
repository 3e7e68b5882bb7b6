"""Images in Gemma 3, Gemma 4 and LFM2-VL, against what transformers' processors and models make of the same chats."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import infer
from backends import engine_of
from infer.checkpoints.gguf import GGUFReader
from infer.cli import main
from infer.engine.prefill_jobs import Logits
from infer.text.reply import Chat
from infer_quants import infer_formats
from oracle_cases import MODELS, assert_close, description, edited_folder, edited_gguf, expected

CASES = ["gemma3-vision", "gemma4-vision", "gemma4-unified", "lfm2-vl"]
GEMMA3 = MODELS / "gemma3-vision"


def load(source, **settings):
    return infer.load(source, "reference", preset="exact", **settings)


def quantize(source, out):
    assert main(["quantize", str(source), str(out), "--format", "F32", "--no-kl"]) == 0


def images_of(case):
    image = Image.open(MODELS / case / "image.png")
    return [image, image.crop(description(case)["image_chat"]["strip"])]


def chat_of(case, images=None):
    """An image before a text in the first turn, and another after a text in a later turn."""
    left = iter(images or images_of(case))
    messages = description(case)["image_chat"]["messages"]
    for part in (part for message in messages if message["role"] == "user" for part in message["content"]):
        if part["type"] == "image":
            part["image"] = next(left)
    return messages


def check_chat(model, case, name="chat"):
    want = expected(case)
    prompt = model._prompts.chat(chat_of(case), Chat())
    is_text = np.ones(len(prompt.ids), bool)
    for run, _ in prompt.media.external:
        is_text[run] = False
    assert np.array_equal(np.array(prompt.ids)[is_text], want[f"{name}_ids"][is_text])
    job = Logits(prompt.ids, model.vocab_size, prompt.media)
    model._batcher.finish([job])
    assert_close(job.result[-len(want[f"{name}_logits"]) :], want[f"{name}_logits"])


def with_other_processor(case, folder):
    edited_folder(case, folder)
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    settings |= description(case)["image_chat"]["other_processor"]
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize("file", ["hf", "model.gguf"])
@pytest.mark.parametrize("case", CASES)
def test_a_chat_with_two_images_matches_in_chunks_smaller_than_an_image(case, file):
    with load(MODELS / case / file, prefill_chunk=7) as model:
        check_chat(model, case)


@pytest.mark.parametrize("case", [CASES[0], *(pytest.param(case, marks=pytest.mark.thorough) for case in CASES[1:])])
def test_the_processors_settings_are_heeded_and_are_kept_in_gguf(case, tmp_path):
    folder = with_other_processor(case, tmp_path / "hf")
    with load(folder) as model:
        check_chat(model, case, "other_chat")
    quantize(folder, tmp_path / "out.gguf")
    with load(tmp_path / "out.gguf") as model:
        check_chat(model, case, "other_chat")


@pytest.mark.parametrize("case", ["gemma3-vision", pytest.param("lfm2-vl", marks=pytest.mark.thorough)])
def test_a_cached_prefix_ends_before_a_different_image(case):
    first, second = images_of(case)
    chats = [chat_of(case, [first, other]) for other in (second, second, second.rotate(180))]
    options = {"max_tokens": 2, "logprobs": 1, "temperature": 0}
    with load(MODELS / case / "model.gguf", prefix_cache=0) as model:
        wanted = [model.chat(chat, **options) for chat in chats]
    with load(MODELS / case / "model.gguf") as model:
        replies = [model.chat(chat, **options) for chat in chats]
        last_image = model._prompts.chat(chats[0], Chat()).media.external[-1][0]
    scores = [[[token.logprob for token in reply.logprobs] for reply in each] for each in (wanted, replies)]
    np.testing.assert_allclose(*scores, atol=1e-4)
    assert not np.allclose(scores[0][0], scores[0][2], atol=1e-3)
    assert replies[1].usage.cached_tokens >= last_image.stop
    assert replies[2].usage.cached_tokens <= last_image.start


def test_a_prompt_that_ends_in_an_image_is_not_resumed_inside_it():
    ids = [2, *[50] * 20, token_of("<image_soft_token>")]
    with load(GEMMA3 / "model.gguf") as model:
        first, again = (model.generate(ids, images=[GEMMA3 / "image.png"], max_tokens=1, logprobs=1) for _ in range(2))
    assert again.usage.cached_tokens == 21
    assert again.logprobs[0].logprob == pytest.approx(first.logprobs[0].logprob, abs=1e-4)


def test_an_image_is_not_kept_waiting_by_replies_and_text_keeps_its_chunk(monkeypatch):
    want = expected("gemma3-vision")
    with load(GEMMA3 / "model.gguf", prefill_chunk=4) as model:
        engine = engine_of(model)
        steps = []
        start = engine.start
        monkeypatch.setattr(engine, "start", lambda batch: steps.append([len(e.tokens) for e in batch]) or start(batch))
        reply = model.stream([2, 50], max_tokens=200, ignore_eos=True)
        next(reply)
        assert_close(model.logits(want["input_ids"], [GEMMA3 / "image.png"]), want["logits"])
        reply.close()
    assert [step for step in steps if sum(step) > 4] == [[16]]
    assert len(steps) < 30


@pytest.mark.thorough
def test_a_vocabulary_without_the_placeholder_takes_images(tmp_path):
    """The first GGUF files of Gemma 3 end before it."""
    tokens = list(GGUFReader().describe(GEMMA3 / "model.gguf").metadata["tokenizer.ggml.tokens"])
    tokens[token_of("<image_soft_token>")] = "<unused0>"
    file = edited_gguf(GEMMA3 / "model.gguf", tmp_path / "model.gguf", {"tokenizer.ggml.tokens": tokens})
    with load(file, mmproj=GEMMA3 / "mmproj.gguf") as model:
        check_chat(model, "gemma3-vision")


@pytest.mark.thorough
def test_an_early_mmproj_file_with_the_mlps_names_swapped_loads(tmp_path):
    stored = GGUFReader().read(GEMMA3 / "mmproj.gguf", infer_formats()).tensors
    names = {name: name.replace("ffn_up", "ffn_down") for name in stored if "ffn_up" in name}
    names |= {down: up for up, down in names.items()}
    swapped = {new: replace(stored[old], name=new) for old, new in names.items()}
    tower = edited_gguf(GEMMA3 / "mmproj.gguf", tmp_path / "mmproj.gguf", tensors=swapped)
    with load(GEMMA3 / "model.gguf", mmproj=tower) as model:
        check_chat(model, "gemma3-vision")


@pytest.mark.parametrize(
    ("case", "limit"), [("gemma4-vision", 5), ("gemma4-unified", 1), ("lfm2-vl", 15), ("lfm2-vl", 2)]
)
def test_images_of_any_shape_keep_within_image_tokens(case, limit):
    with load(MODELS / case / "model.gguf", image_tokens=limit) as model:
        for size in [(1, 1), (3000, 2), (2, 700), (900, 700), (64, 64)]:
            (picture,) = model._prompts.vision_encoder.prepare([Image.new("RGB", size)])
            assert 0 < sum(len(tile.tokens) for tile in picture.tiles) <= limit


def test_lfm2s_special_tokens_may_be_turned_off(tmp_path):
    folder = edited_folder("lfm2-vl", tmp_path)
    (folder / "processor_config.json").write_text('{"use_image_special_tokens": false}')
    with load(folder) as model:
        assert model.tokenizer.decode(model._prompts.raw("A", images_of("lfm2-vl")[1:]).ids[1:]) == "<image>" * 4 + "A"


def test_raw_text_gets_an_image_where_it_says_or_else_first():
    image = [GEMMA3 / "image.png"]
    with load(GEMMA3 / "model.gguf") as model:
        spelled_out = "\n\n<start_of_image><image_soft_token><end_of_image>\n\nA"
        ids = [model._prompts.raw(text, image).ids for text in ("A", "<start_of_image>A", spelled_out)]
        assert ids[0] == ids[1] == ids[2]
        with pytest.raises(infer.InferError, match="2 places for images"):
            model.generate("<start_of_image> or <start_of_image>", images=image)


@pytest.mark.parametrize(
    ("case", "keys", "phrase"),
    [
        ("gemma3-vision", {"mm_tokens_per_image": 9}, "mm_tokens_per_image, 9"),
        ("gemma4-vision", {"vision_config": {"hidden_activation": "relu"}}, "hidden_activation"),
        ("lfm2-vl", {"projector_hidden_act": "relu"}, "projector_hidden_act"),
    ],
)
def test_an_unusable_tower_is_refused_by_name_and_only_for_images(case, keys, phrase, tmp_path):
    with load(edited_folder(case, tmp_path, **keys)) as model:
        assert model.generate("A", max_tokens=1).usage.completion_tokens == 1
        with pytest.raises(infer.InferError, match=phrase):
            model.generate("A", images=images_of(case)[:1])


def test_another_familys_tower_is_refused():
    with pytest.raises(infer.InferError, match="projector_type to 'lfm2'"):
        load(GEMMA3 / "model.gguf", mmproj=MODELS / "lfm2-vl/mmproj.gguf")


def test_an_image_that_no_step_can_hold_is_refused(tmp_path):
    tower = edited_gguf(
        MODELS / "gemma4-unified/mmproj.gguf", tmp_path / "mmproj.gguf", {"clip.vision.max_soft_tokens": 144}
    )
    folder = with_other_processor("gemma4-unified", tmp_path / "hf")
    with (
        load(folder, mmproj=tower, prefill_chunk=8) as model,
        pytest.raises(infer.InferError, match="prefill_chunk of 144"),
    ):
        model.generate("A", images=[Image.new("RGB", (144, 144))])


def test_a_model_with_no_memory_for_an_images_step_still_takes_text():
    with load(GEMMA3 / "model.gguf", prefill_chunk=1, context=256) as model:
        assert engine_of(model).chunk == 256
    with load(GEMMA3 / "model.gguf", prefill_chunk=1, context=256, memory_limit="900KiB") as model:
        assert model.generate("A", max_tokens=1).usage.completion_tokens == 1
        with pytest.raises(infer.InferError, match="must run in one step"):
            model.generate("A", images=[GEMMA3 / "image.png"])


def test_a_text_only_start_imports_no_tower():
    script = f"""
import sys, infer
for case in {CASES}:
    with infer.load({str(MODELS)!r} + f"/{{case}}/hf", "reference") as model:
        model.warm_up()
        model.generate("A", max_tokens=1)
print(sorted(name for name in sys.modules if name == "PIL" or name.startswith("infer_architectures.towers.")))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.strip() == "['infer_architectures.towers.hooks']"


def token_of(name):
    (token,) = infer.load_tokenizer(GEMMA3 / "hf").encode(name)
    return token
