import json
import shutil
import types

import pytest

import infer
from infer.engine.logits_processor import LogitsEdit, LogitsProcessor
from infer.model.loading import load_with
from infer.plugins import Plugins
from manual import blocks_of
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


def with_plugin(hook):
    plugin = types.SimpleNamespace(infer_logits_processors=infer.hookimpl(hook))
    return load_with(Plugins({"mine": plugin}), MODELS / "qwen3" / "hf", "cpu", None, "exact", {"speculate": "ngram"})


def test_the_manuals_sampler_works_from_a_plugin():
    (block,) = blocks_of("docs/plugin-logits-processor.md")
    exec(block.code, names := {})
    with with_plugin(names["infer_logits_processors"]) as model:
        options = {"max_tokens": 8, "temperature": 5, "seed": 0}
        assert model.generate(PROMPT, **options).token_ids != FREE
        assert model.generate(PROMPT, **options, processor_options={"top_n_sigma": 0}).token_ids == FREE
        with pytest.raises(infer.InferError, match="top_n_sigma cannot be -1"):
            model.generate(PROMPT, processor_options='{"top_n_sigma": -1}')
        with pytest.raises(infer.InferError, match="unknown logits processor 'top_n'"):
            model.generate(PROMPT, processor_options={"top_n": 1})


def test_processors_run_by_order_and_only_until_they_say():
    def forcing(name, token, order, until):
        return LogitsProcessor(
            name, lambda _: LogitsEdit(apply=lambda logits, _: force(logits, token), until=until), order
        )

    def force(logits, token):
        logits[token] = logits.max() + 1

    with with_plugin(lambda: [forcing("a", 11, 1, len(PROMPT) + 2), forcing("b", 12, 0, len(PROMPT) + 9)]) as model:
        assert model.generate(PROMPT, max_tokens=9).token_ids == [11] * 2 + [12] * 7


def test_a_processor_that_fails_ends_only_its_own_request():
    def start(reply):
        return reply.options and LogitsEdit(apply=lambda logits, _: logits + 1)

    with with_plugin(lambda: [LogitsProcessor("copies", start)]) as model:
        with pytest.raises(infer.InferError, match=r"copies failed.*in place"):
            model.generate(PROMPT, processor_options={"copies": True})
        assert model.generate(PROMPT, max_tokens=8).token_ids == FREE
