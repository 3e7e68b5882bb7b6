"""The settings of an image processor that `infer quantize` adds to an `mmproj` file. The sample is never changed."""

from pathlib import Path

import infer
from oracle_cases import MODELS

SAMPLE = Path(__file__).with_name("samples") / "mmproj-own-settings.gguf"
"""The tower of the oracle's `gemma3-vision`, with pan and scan for crops of 20 pixels and more."""


def test_an_image_is_still_shown_whole_and_in_two_crops():
    case = MODELS / "gemma3-vision"
    with infer.load(case / "model.gguf", "reference", mmproj=SAMPLE) as model:
        assert model.stream("A", images=[case / "image.png"], max_tokens=1).image_tokens == 3 * 16
