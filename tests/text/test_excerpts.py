"""An excerpt of a vocabulary gives the ids and the bytes that the `tokenizers` library gives with all of it."""

import json
import random
from pathlib import Path

import pytest

from infer.errors import InferError
from infer.text.definition import added_token
from infer.text.library import LibraryTokenizer
from infer.text.stored_vocabulary import cached_vocabulary
from infer.text.vocabulary import Vocabulary

SOURCE = Path("model")
SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
DECODERS = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"}]
STRIP = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
BYTES = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": False, "use_regex": True}
STAGES = {
    "sentencepiece": {
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, SPACES]},
        "decoder": {"type": "Sequence", "decoders": [*DECODERS, STRIP]},
    },
    "metaspace": {
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        "decoder": {"type": "Sequence", "decoders": [*DECODERS, STRIP]},
    },
    "normalised": {
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKC"}, {"type": "Lowercase"}, SPACES]},
        "decoder": {"type": "Sequence", "decoders": DECODERS},
    },
    "byte-level": {"normalizer": {"type": "NFC"}, "pre_tokenizer": BYTES, "decoder": BYTES},
}
MODELS = [{"byte_fallback": True}, {"fuse_unk": True, "ignore_merges": True}, {"unk_token": None}]
WORDS = ["a", "b", "ab", "c", " ", "  ", "A", "é", "e\u0301", "ﬁ", "中", "\0", "\n", "<s>", "<x>", "<X>", "a" * 40]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INFER_CACHE_DIR", str(tmp_path))


def definition_with(stages, rng, **model):
    """Random merges, among them those of long tokens, of bytes and of the unknown token. NUL has no token."""
    is_byte_level = stages.get("decoder") == BYTES
    letters = [*"abcefié▁Ġ", "<unk>", "<0xE4>", "<0xB8>"]
    every_byte = [chr(code) for code in range(0x21, 0x144) if code != 0x100] if is_byte_level else []
    tokens = list(dict.fromkeys([*letters, "<s>", *every_byte, *(f"<0x{byte:02X}>" for byte in range(256))]))
    merges = [["a" * size] * 2 for size in (1, 2, 4, 8, 16)]
    pool = letters + ["".join(merge) for merge in merges]
    while len(merges) < 200:
        merges.append([rng.choice(pool[: rng.choice([4, 12, len(pool)])]) for _ in range(2)])
        pool.append("".join(merges[-1]))
    vocab = {token: id for id, token in enumerate(dict.fromkeys(tokens + pool))}
    added = [
        added_token(vocab["<s>"], "<s>", special=True) | {"rstrip": True},
        added_token(len(vocab), "<x>", special=False) | {"normalized": True, "lstrip": True},
        added_token(len(vocab) + 1, "c c", special=False) | {"single_word": True},
    ]
    model = {"type": "BPE", "vocab": vocab, "merges": merges, "unk_token": "<unk>", **model}
    return {"version": "1.0", "added_tokens": added, **stages, "model": model}


def stored(definition):
    return cached_vocabulary(SOURCE, [json.dumps(definition)], lambda: definition)


def assert_agree(excerpts, whole, texts, ids):
    assert (excerpts.size, excerpts.added) == (whole.size, whole.added)
    for number, text in enumerate(texts):
        parse_special = number % 3 > 0
        assert excerpts.encode(text, parse_special=parse_special) == whole.encode(text, parse_special=parse_special)
        assert excerpts.id_of(text) == whole.id_of(text)
    assert [excerpts.piece(id) for id in ids] == [whole.piece(id) for id in ids]


@pytest.mark.parametrize("model", MODELS, ids=repr)
@pytest.mark.parametrize("stages", STAGES)
def test_excerpts_agree_with_the_whole_on_random_vocabularies(stages, model):
    rng = random.Random(stages)
    definition = definition_with(STAGES[stages], rng, **model)
    whole = LibraryTokenizer(SOURCE, json.dumps(definition))
    texts = [
        "",
        "ab",
        "<x>",
        "▁<x>",
        "a\0a中aa",
        *("".join(rng.choices(WORDS, k=rng.randrange(1, 30))) for _ in range(15)),
    ]
    ids = [*range(14), *rng.sample(range(whole.size), 15), *range(whole.size - 3, whole.size + 1)]
    assert_agree(stored(definition).excerpts, whole, texts, ids)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["qwen2", "qwen35", "llama-bpe", "llama-spm", "phi-3", "gemma-4", "gpt-2", "mpt"])
def test_excerpts_agree_with_the_whole_on_real_vocabularies(load, llama_cpp_models, name):
    vocabulary = load(llama_cpp_models / f"ggml-vocab-{name}.gguf")._vocabulary._state._held
    whole = vocabulary.whole()
    rng = random.Random(name)
    words = [whole.piece(id).continuing.decode(errors="replace") for id in rng.sample(range(whole.size), 2000)]
    added = [token.content for token in whole.added.values()]
    texts = ["".join(rng.choice(rng.choice([words, words, added, WORDS])) for _ in range(60)) for _ in range(60)]
    ordinary = [id for id in range(whole.size) if id not in whole.added]
    assert_agree(vocabulary.excerpts, whole, texts, [*ordinary, *list(whole.added)[:20]])


@pytest.mark.parametrize("change", ["suffix", "decoder", "other id", "shared id"])
def test_a_vocabulary_that_is_not_plain_is_loaded_whole(change):
    definition = definition_with(STAGES["sentencepiece"], random.Random(0))
    if change == "suffix":
        definition["model"]["end_of_word_suffix"] = "</w>"
    elif change == "decoder":
        definition["decoder"] = STAGES["metaspace"]["pre_tokenizer"]
    elif change == "other id":
        definition["added_tokens"][-1]["id"] += 5
    else:
        definition["model"]["vocab"]["twin"] = 0
    assert stored(definition).excerpts is None


def test_a_merge_of_unknown_tokens_is_refused_at_load():
    definition = definition_with(STAGES["sentencepiece"], random.Random(0))
    definition["model"]["merges"].append(["no", "such"])
    with pytest.raises(InferError, match="its tokenizer cannot be loaded"):
        Vocabulary(stored(definition), 0)


def test_the_whole_is_loaded_once_excerpts_have_cost_as_much(monkeypatch):
    monkeypatch.setattr("infer.text.vocabulary._COST_OF_AN_EXCERPT", 100)
    entry = stored(definition_with(STAGES["sentencepiece"], random.Random(0)))
    loads = []
    whole = entry.whole
    monkeypatch.setattr(entry, "whole", lambda: loads.append(1) or whole())
    vocabulary = Vocabulary(entry, 0)
    first = vocabulary.encode("ab c")
    assert not loads
    assert all(vocabulary.encode("ab c") == first for _ in range(10))
    assert len(loads) == 1
