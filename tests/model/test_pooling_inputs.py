"""Prompts, limits and truncation, for embedding and reranking."""

import itertools
import shutil

import numpy as np
import pytest

import infer
from encoder_cases import ENCODERS, TEXTS, copied, expected, set_keys
from infer.cli import main
from infer.model.pooling_inputs import PoolingRequest, longest_first


def load(source, **settings):
    return infer.load(source, "reference", preset="exact", **settings)


def ids_of(model, text, query=None, **options):
    (found,) = model.pooling_inputs(PoolingRequest([text], ["it"], query, **options))
    return found


@pytest.fixture(scope="module")
def embedder():
    with load(ENCODERS / "bert/hf") as model:
        yield model


def test_a_prompt_is_named_or_given(embedder):
    for options in ({"prompt_name": "query"}, {"prompt": "the query: "}):
        np.testing.assert_allclose(embedder.embed(TEXTS, True, **options), expected("bert")["query"], atol=1e-5)


def test_the_default_prompt_is_used_unless_another_is_chosen(tmp_path):
    folder = copied("bert", tmp_path)
    set_keys(folder / "config_sentence_transformers.json", default_prompt_name="query")
    want = expected("bert")
    with load(folder) as model:
        for options, name in (({}, "query"), ({"prompt": ""}, "mean"), ({"prompt_name": "document"}, "mean")):
            np.testing.assert_allclose(model.embed(TEXTS, True, **options), want[name], atol=1e-5)


def test_a_text_past_the_publishers_limit_is_refused_unless_the_context_is_set(embedder):
    assert embedder.embed(["a " * 38]).shape == (1, 48)
    with pytest.raises(infer.InferError, match=r"text 2 has 41 tokens.* 40 \(max_seq_length\).*truncate"):
        embedder.embed(["a", "a " * 39])
    with load(ENCODERS / "bert/hf", context=50) as model:
        assert len(ids_of(model, "a " * 99, truncate=True).ids) == 50


def test_ids_are_cut_as_their_text_is(embedder):
    ids = embedder.tokenizer.encode(TEXTS[-1], add_special_tokens=True)
    np.testing.assert_allclose(embedder.embed([ids], truncate=True), expected("bert")["mean"][-1:], atol=1e-5)


def test_only_the_start_of_a_huge_text_is_encoded(embedder, monkeypatch):
    lengths = []
    encode = embedder.tokenizer.encode
    monkeypatch.setattr(embedder.tokenizer, "encode", lambda text, **keys: lengths.append(len(text)) or encode(text))
    vectors = embedder.embed([" " * 5000 + TEXTS[-1] * 5000], truncate=True)
    np.testing.assert_allclose(vectors, expected("bert")["mean"][-1:], atol=1e-5)
    assert sum(lengths) < 50_000


def test_lower_case_a_cut_from_the_left_and_fewer_dimensions_are_heeded(tmp_path):
    folder = copied("roberta", tmp_path)
    with load(folder) as model:
        ids = model.tokenizer.encode(TEXTS[-1].lower())
        first = model.embed([[0, *ids[-46:], 2]])[:, :7]
    set_keys(folder / "sentence_bert_config.json", do_lower_case=True)
    set_keys(folder / "tokenizer_config.json", truncation_side="left")
    set_keys(folder / "config_sentence_transformers.json", truncate_dim=7)
    with load(folder) as model:
        np.testing.assert_allclose(model.embed(TEXTS[-1:], truncate=True), first / np.linalg.norm(first), atol=1e-6)


@pytest.mark.parametrize(
    ("case", "name", "count"), [("bert-reranker", "[SEP]", 2), ("xlm-roberta-reranker", "</s>", 3)]
)
def test_the_name_of_the_separator_stays_text(case, name, count):
    with load(ENCODERS / case / "hf") as model:
        (separator,) = model.tokenizer.encode(name)
        found = ids_of(model, f"b{name} c", f"a {name}")
        assert found.ids.count(separator) == count
        assert found.second_text == (found.ids.index(separator) + 1 if count == 2 else None)


def test_an_uncased_tokenizer_still_reads_special_tokens_with_do_lower_case(tmp_path, embedder):
    folder = copied("bert", tmp_path)
    set_keys(folder / "sentence_bert_config.json", do_lower_case=True)
    with load(folder) as model:
        assert ids_of(model, "A [SEP] b").ids == embedder.tokenizer.encode("a [SEP] b", add_special_tokens=True)


@pytest.mark.parametrize(
    "keys", [{"processing_kwargs": {"text": {"max_length": 9}}}, {"tokenizer_args": {"model_max_length": 9}}]
)
def test_other_limits_come_before_max_seq_length(tmp_path, keys):
    folder = copied("bert", tmp_path)
    set_keys(folder / "sentence_bert_config.json", **keys)
    with load(folder) as model:
        assert len(ids_of(model, TEXTS[-1], truncate=True).ids) == 9


def test_a_chat_model_that_was_tuned_to_embed_gets_its_chat_template(tmp_path):
    folder = copied("qwen3-reranker", tmp_path, without=("README.md",))
    shutil.copytree(ENCODERS / "qwen3-chat/files", folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    want = expected("qwen3-chat")
    assert main(["quantize", str(folder), str(tmp_path / "m.gguf"), "--format", "F32", "--no-kl"]) == 0
    for source in (folder, tmp_path / "m.gguf"):
        with load(source) as model:
            for name, prompt in (("embeddings", None), ("instructed", "Find the tower")):
                np.testing.assert_allclose(model.embed(TEXTS, True, prompt=prompt), want[name], atol=1e-4)
    set_keys(folder / "sentence_bert_config.json", processing_kwargs={"chat_template": {"tone": "dry"}})
    with pytest.raises(infer.InferError, match="tone"):
        load(folder)


def test_a_pair_is_cut_as_the_tokenizers_library_cuts_it():
    # The library takes the longer's excess first, then from both in turn, starting with the one that was shorter.
    for first, second, room in itertools.product(range(8), range(8), range(9)):
        lengths = [first, second]
        shorter = int(second < first)
        while sum(lengths) > room:
            lengths[shorter if lengths[0] == lengths[1] else lengths.index(max(lengths))] -= 1
        assert longest_first(first, second, room) == tuple(lengths)


def test_wrong_arguments_are_explained(embedder):
    with load(ENCODERS / "bert-reranker/hf") as reranker:
        assert reranker.rerank("a", []).shape == (0,)
        for call, phrase in [
            (lambda: embedder.embed(["a"], prompt_name="passage"), "passage.*query"),
            (lambda: embedder.embed(["a"], prompt_name="query", prompt="b"), "either"),
            (lambda: embedder.embed([[5]], prompt="b"), "token ids"),
            (lambda: embedder.embed(["a"], prompt=" " * 70_000), "prompt has over"),
            (lambda: embedder.embed(["a"], truncate="yes"), "True or False"),
            (lambda: embedder.rerank("a", ["b"]), "infer embed"),
            (lambda: reranker.embed(["a"]), "infer rerank"),
            (lambda: reranker.generate("a"), "infer rerank"),
            (lambda: reranker.rerank("a", "b"), "must be a list"),
            (lambda: reranker.rerank(["a"], ["b"]), "query"),
            (lambda: reranker.rerank("a", ["b", [5]]), "document 2"),
            (lambda: reranker.rerank("a", TEXTS), "the query with document 4"),
            (lambda: reranker.rerank("a", ["b"], prompt_name="query"), "no prompts"),
        ]:
            with pytest.raises(infer.InferError, match=phrase):
                call()


@pytest.mark.parametrize(
    ("file", "keys"),
    [
        ("sentence_bert_config.json", {"max_seq_length": "long"}),
        ("sentence_bert_config.json", {"max_seq_length": 0}),
        ("config_sentence_transformers.json", {"default_prompt_name": "passage"}),
        ("config_sentence_transformers.json", {"prompts": ["query"]}),
        ("1_Pooling/config.json", {"pooling_mode": "median"}),
    ],
)
def test_a_setting_that_makes_no_sense_is_refused_by_name(tmp_path, file, keys):
    folder = copied("bert", tmp_path)
    set_keys(folder / file, **keys)
    with pytest.raises(infer.InferError, match=min(keys)):
        load(folder)
