import base64
import shutil

import numpy as np
import pytest
from PIL import Image

import infer
from backends import BACKENDS, engine_of, logits_in_steps
from infer.architecture import PreparedImage
from infer.layers import Rope
from infer.model.vision.images import open_image
from infer.model.vision.placeholders import place
from oracle_cases import MODELS, assert_close, description, edited_gguf, expected

CASE = "qwen3vl"
FOLDER, PLACEHOLDER = MODELS / CASE, 373
IMAGE, IDS = FOLDER / "image.png", expected(CASE)["input_ids"].tolist()


@pytest.fixture(scope="module")
def model():
    with infer.load(FOLDER / "model.gguf", "cpu", preset="exact") as model:
        yield model


def noise(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8))


def test_the_tower_and_the_coordinates_are_those_of_transformers(model):
    want, media = expected(CASE), model._prompts.raw(IDS, [IMAGE]).media
    assert np.array_equal(media.coordinates.T, want["position_ids"])
    ((_, rows),) = media.external
    assert_close(np.stack(list(rows().values())), np.stack([want["image_embeddings"], *want["deepstack_embeddings"]]))


def test_text_goes_on_from_the_largest_coordinate():
    def picture(rows, columns):
        return PreparedImage({}, np.empty(0), np.indices((1, rows, columns), np.int32).reshape(3, -1).T)

    runs, coordinates = place(
        [0, 0, *[9] * 10, 0, *[9] * 3, *[9] * 1, 0], 9, [picture(2, 5), picture(3, 1), picture(1, 1)]
    )
    assert runs == [range(2, 12), range(13, 16), range(16, 17)]
    assert coordinates.T.tolist() == [
        [0, 1, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 7, 8, 8, 8, 11, 12],
        [0, 1, 2, 2, 2, 2, 2, 3, 3, 3, 3, 3, 7, 8, 9, 10, 11, 12],
        [0, 1, 2, 3, 4, 5, 6, 2, 3, 4, 5, 6, 7, 8, 8, 8, 11, 12],
    ]


def test_the_axes_take_turns():
    assert Rope(mrope_section=(4, 3, 2)).axes(10) == (0, 1, 2, 0, 1, 2, 0, 1, 0, 0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", [CASE, "qwen35-vision"])
def test_a_step_may_end_inside_an_image(backend, case):
    want = expected(case)
    ids = [*want["input_ids"].tolist(), *want["greedy_ids"].tolist()[:4]]
    with infer.load(MODELS / case / "hf", backend, preset="exact") as model:
        logits = logits_in_steps(model, ids, 9, 5, [MODELS / case / "image.png"])
    assert_close(logits, np.concatenate([want["logits"], want["greedy_logits"][1:5]]))


def test_every_way_to_give_an_image_is_the_same(model, tmp_path):
    turned, exif = Image.open(IMAGE).transpose(Image.Transpose.ROTATE_90), Image.Exif()
    exif[0x0112] = 6
    turned.save(tmp_path / "sidé ways.png", exif=exif)
    url = f"data:image/png;base64,{base64.b64encode(IMAGE.read_bytes()).decode()}"
    ways = [str(IMAGE), IMAGE.read_bytes(), url, Image.open(IMAGE).convert("RGBA"), tmp_path / "sidé ways.png"]
    for way in (*ways, Image.open(ways[-1])):
        assert_close(model.logits(IDS, [way]), expected(CASE)["logits"])


@pytest.mark.parametrize(
    ("mode", "colour", "rgb"),
    [
        ("L", 77, (77, 77, 77)),
        ("1", 1, (255, 255, 255)),
        ("CMYK", (255, 0, 0, 0), (0, 255, 255)),
        ("RGBA", (0, 0, 0, 0), (255, 255, 255)),
        ("LA", (0, 51), (204, 204, 204)),
        ("I;16", 257 * 77, (77, 77, 77)),
        ("I", 77, (77, 77, 77)),
        ("F", 0.2, (51, 51, 51)),
    ],
)
def test_any_mode_becomes_rgb(mode, colour, rgb):
    assert open_image(Image.new(mode, (2, 1), colour)).getpixel((1, 0)) == rgb


def test_images_of_any_size_fit_the_limit_and_a_larger_one_changes_no_other():
    with infer.load(FOLDER / "model.gguf", "cpu", preset="exact", image_tokens=100) as model:
        first = model.logits(IDS, [IMAGE])
        for size, tokens in [((1, 1), 4), ((160, 64), 10), ((1500, 1500), 100), ((9000, 3), 100), ((2, 700), 38)]:
            assert model.generate([PLACEHOLDER], images=[noise(*size)], max_tokens=1).usage.prompt_tokens == tokens
        assert np.array_equal(model.logits(IDS, [IMAGE]), first)
        pool = engine_of(model).program.device.pool
    assert pool.held == 0


def test_images_beyond_the_context_are_not_decoded():
    with infer.load(FOLDER / "model.gguf", "reference", context=64) as model:
        images = [noise(256, 256), noise(64, 64), b"never read"]
        with pytest.raises(infer.InferError, match="up to image 2 of 3 have 68 tokens"):
            model.generate("A", images=images)


def test_prompts_that_have_the_same_file_share_its_picture(model):
    first, second = (model._prompts.vision_encoder.prepare([way])[0] for way in (IMAGE, IMAGE.read_bytes()))
    assert first is second


def test_a_chat_puts_each_image_where_its_part_is(model):
    images, spot = [noise(64, 96), IMAGE], "<|vision_start|><|image_pad|><|vision_end|>"
    parts = [
        {"type": "image", "image": images[0]},
        {"type": "text", "text": "or"},
        {"type": "image_url", "image_url": {"url": str(images[1])}},
    ]
    reply = model.chat([{"role": "user", "content": parts}], max_tokens=8)
    prompt = f"<|im_start|>user\n{spot}or{spot}<|im_end|>\n<|im_start|>assistant\n"
    assert reply == model.generate(prompt, images=images, max_tokens=8)
    assert reply.usage.prompt_tokens == len(model.tokenizer.encode(prompt)) + 5 + 11
    assert reply != model.generate(prompt, images=images[::-1], max_tokens=8)


def test_raw_text_with_no_place_for_an_image_gets_it_first(model):
    marked = model.generate("<|vision_start|><|image_pad|><|vision_end|>A", images=[IMAGE], max_tokens=4)
    assert model.generate("A", images=[IMAGE], max_tokens=4) == marked


@pytest.mark.parametrize(
    ("images", "phrase"),
    [
        (IMAGE, "must be a list"),
        ([IMAGE, IMAGE], "12 placeholders"),
        ([noise(64, 64)], "runs of 4"),
        (["nowhere.png"], "nowhere.png: No such file"),
        ([FOLDER / "case.json"], "known format"),
        ([IMAGE.read_bytes()[:200]], "cannot read an image"),
        (["https://example.invalid/a.png"], "never downloaded"),
        ([3], "not an image"),
        ([Image.new("RGB", (0, 4))], "no pixels"),
    ],
)
def test_a_wrong_image_is_explained(model, images, phrase):
    with pytest.raises(infer.InferError, match=phrase):
        model.logits(IDS, images)


def test_the_tower_is_found_beside_the_model_or_named(tmp_path):
    def reply(**settings):
        with infer.load(tmp_path / "Seer-2B-Q8_0.gguf", "reference", preset="exact", **settings) as model:
            assert model.generate("Text needs no tower", max_tokens=1).usage.completion_tokens == 1
            return model.generate(description(CASE)["prompt"], images=[IMAGE], max_tokens=16).token_ids

    shutil.copyfile(FOLDER / "model.gguf", tmp_path / "Seer-2B-Q8_0.gguf")
    with pytest.raises(infer.InferError, match="--mmproj"):
        reply()
    assert reply(mmproj=FOLDER / "mmproj.gguf") == expected(CASE)["greedy_ids"].tolist()
    shutil.copyfile(MODELS / "qwen35-vision/mmproj.gguf", tmp_path / "mmproj-F16.gguf")
    with pytest.raises(infer.InferError, match="gives 64 values for a token"):
        reply()
    edited_gguf(FOLDER / "mmproj.gguf", tmp_path / "mmproj-Other-9B-F16.gguf", {"clip.vision.image_std": [9.0] * 3})
    shutil.copyfile(FOLDER / "mmproj.gguf", tmp_path / "mmproj-Seer-2B-Q8_0.gguf")
    assert reply() == expected(CASE)["greedy_ids"].tolist()


def test_a_tower_in_the_wrong_place_is_explained():
    for source, mmproj, phrase in [
        (FOLDER / "mmproj.gguf", None, "is a vision tower"),
        (FOLDER / "model.gguf", FOLDER / "model.gguf", "not a vision tower"),
        (MODELS / "llama/model.gguf", FOLDER / "mmproj.gguf", "takes no images"),
    ]:
        with pytest.raises(infer.InferError, match=phrase):
            infer.load(source, "reference", mmproj=mmproj)
