import json
import shutil

import pytest

import infer
from oracle_cases import MODELS

PROMPT = [5, 6, 7, 8, 5, 6]
FREE = [310, 199, 339, 6, 191, 250, 191, 147]
AFTER_191 = [191, 6, 191, 6, 191, 201, 340, 286]
UNENDED = [310, 182, 8, 250, 201, 340, 286, 163]


@pytest.fixture
def published(tmp_path):
    def load(settings, **more):
        folder = shutil.copytree(MODELS / "qwen3" / "hf", tmp_path / "model", copy_function=shutil.copyfile)
        (folder / "generation_config.json").write_text(json.dumps(settings))
        return infer.load(folder, "cpu", preset="exact", **more)

    return load


@pytest.mark.parametrize(
    ("settings", "written"),
    [
        ({"temperature": 2.0}, FREE),
        ({"suppress_tokens": [310, 199, 99999]}, AFTER_191),
        ({"begin_suppress_tokens": [310]}, AFTER_191),
        ({"bad_words_ids": [[199, 339]]}, [310, 199, 245, 201, 171, 218, 307, 165]),
        ({"sequence_bias": [[[310, 9], 100.0], [[339], -100.0]]}, [310, 9, 8, 22, 84, 154, 284, 316]),
        ({"no_repeat_ngram_size": 1}, [310, 199, 339, 233, 57, 60, 307, 191]),
        ({"no_repeat_ngram_size": 2, "sequence_bias": [[[7], 50.0]]}, [310, 7, 7, 201, 7, 287, 7, 163]),
        ({"eos_token_id": 199, "min_new_tokens": 4}, UNENDED),
        ({"eos_token_id": 199, "min_length": 7}, [310]),
        ({"eos_token_id": 199, "min_length": 8}, UNENDED),
    ],
)
def test_replies_are_those_of_transformers_under_the_same_settings(published, settings, written):
    """The expected ids are from transformers' `generate`, in float32."""
    with published(settings, speculate="ngram") as model:
        assert model.generate(PROMPT, max_tokens=8).token_ids == written


def test_no_bias_brings_back_a_suppressed_token(published):
    with published({"suppress_tokens": [310]}) as model:
        assert model.generate(PROMPT, max_tokens=1, logit_bias={310: 100}).token_ids == [191]


def test_a_setting_that_is_not_applied_is_reported(published, caplog):
    with published({"num_beams": 4, "typical_p": 1.0, "suppress_tokens": "x", "begin_suppress_tokens": [310]}) as model:
        assert model.generate(PROMPT, max_tokens=1).token_ids == [191]
    assert "num_beams" in caplog.text and "suppress_tokens cannot" in caplog.text and "typical_p" not in caplog.text
