import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from infer.errors import InferError

# Ids in the oracle's `tokenizer_config.json` files.
LLAMA_BOS, LLAMA_END_OF_TEXT, LLAMA_EOT = 379, 380, 383
GEMMA_EOS, GEMMA_BOS, GEMMA_END_OF_TURN = 1, 2, 6
HELLO = [{"role": "user", "content": "Hello"}]

both_sources = pytest.mark.parametrize("source", ["hf", "model.gguf"])


@both_sources
@pytest.mark.parametrize(("case", "bos"), [("llama", LLAMA_BOS), ("gemma3", GEMMA_BOS)])
def test_a_model_that_wants_bos_gets_exactly_one(load, source, case, bos):
    tokenizer = load(f"{case}/{source}")
    assert tokenizer.bos_id == bos
    assert bos not in tokenizer.encode("Hello")
    for ids in (
        tokenizer.encode("Hello", add_special_tokens=True),
        tokenizer.encode(tokenizer.render_chat(HELLO), add_special_tokens=True),
        tokenizer.encode_chat(HELLO),
    ):
        assert (ids[0], ids.count(bos)) == (bos, 1)


@both_sources
def test_a_model_that_wants_no_bos_gets_none(load, source):
    tokenizer = load(f"qwen3/{source}")
    assert tokenizer.encode("Hello", add_special_tokens=True) == tokenizer.encode("Hello")


def test_a_chat_gets_bos_when_the_template_leaves_it_out(load, edited_folder):
    tokenizer = load(edited_folder("llama", tokenizer_config={"chat_template": "{{ messages[0].content }}"}))
    assert tokenizer.encode_chat(HELLO) == [LLAMA_BOS, *tokenizer.encode("Hello")]


def test_the_post_processor_decides_without_settings(load, edited_folder):
    folder = edited_folder("embeddinggemma")
    (folder / "tokenizer_config.json").unlink()
    tokenizer = load(folder)
    assert tokenizer.encode("a", add_special_tokens=True) == [GEMMA_BOS, *tokenizer.encode("a"), GEMMA_EOS]


def test_explicit_settings_overrule_the_post_processor(load, edited_folder):
    tokenizer = load(edited_folder("llama", tokenizer_config={"add_bos_token": False, "add_eos_token": True}))
    assert tokenizer.encode("", add_special_tokens=True) == [LLAMA_EOT]


@both_sources
def test_the_templates_end_of_turn_is_an_end(load, source):
    assert load(f"gemma3/{source}").end_ids == {GEMMA_EOS, GEMMA_END_OF_TURN}
    assert load(f"gemma4/{source}").end_ids == {GEMMA_EOS, GEMMA_END_OF_TURN}


@pytest.mark.parametrize(
    ("stated", "ends"), [([12, 13], {12, 13}), (12, {12}), (None, {10, 11, LLAMA_END_OF_TEXT})], ids=str
)
def test_the_generation_config_names_the_ends_or_else_every_file_does(load, edited_folder, stated, ends):
    folder = edited_folder(
        "llama",
        config={"eos_token_id": 10, "text_config": {"eos_token_id": 11}},
        generation_config={"eos_token_id": stated},
        tokenizer_config={"eos_token": {"content": "<|end_of_text|>"}},
    )
    assert load(folder).end_ids == {*ends, LLAMA_EOT}


@pytest.mark.parametrize(("case", "count"), [("gemma4", 1), ("gemma3", 0)])
def test_only_gemma4_gets_bos_against_the_word_of_its_files(load, edited_gguf, edited_folder, case, count):
    file = edited_gguf(case, add_bos_token=False)
    folder = edited_folder(case, tokenizer_config={"add_bos_token": False})
    for tokenizer in (load(file), load(folder)):
        assert tokenizer.encode("", add_special_tokens=True) == tokenizer.encode("<bos>") * count


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_give_the_same_prompt(load, edited_folder, encoding):
    folder, messages = edited_folder("qwen3"), [{"role": "user", "content": "Héllo"}]
    template = json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"]
    (folder / "chat_template.jinja").write_text("é\n" + template, "utf-8")
    wanted = load(folder).encode_chat(messages)
    for file in folder.glob("*.j*"):
        file.write_text(file.read_text("utf-8"), encoding, newline="\r\n")
    assert load(folder).encode_chat(messages) == wanted


def test_gguf_has_three_kinds_of_end_and_the_usual_names(load, edited_gguf):
    tokenizer = load(edited_gguf("llama", eos_token_id=381, eot_token_id=11, eom_token_id=12))
    assert tokenizer.end_ids == {381, 11, 12, LLAMA_END_OF_TEXT, LLAMA_EOT}


@both_sources
@pytest.mark.parametrize(
    ("case", "name"), [("llama", "<|eot_id|>"), ("gemma3", "<end_of_turn>"), ("gemma4", "<turn|>")]
)
def test_control_tokens_can_be_parsed_or_left_as_text(load, source, case, name):
    tokenizer = load(f"{case}/{source}")
    parsed, as_text = tokenizer.encode(name), tokenizer.encode(name, parse_special=False)
    assert len(parsed) == 1
    assert (tokenizer.decode(parsed), tokenizer.decode(parsed, skip_special=True)) == (name, "")
    assert tokenizer.decode(as_text, skip_special=True) == name


def test_threads_do_not_share_their_options(load):
    tokenizer = load("llama/hf")
    options = [True, False] * 500
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda parse: tokenizer.encode("<|eot_id|>", parse_special=parse), options))
    assert [ids == [LLAMA_EOT] for ids in results] == options


@both_sources
def test_the_rows_that_pad_the_embedding_table_give_nothing(load, source):
    tokenizer = load(f"qwen3/{source}")
    assert tokenizer.decode(np.arange(tokenizer.vocab_size - 6, tokenizer.vocab_size)) == "</think>"


@pytest.mark.parametrize("id", [-1, 384, 2**70, 1.0, "1", None, True, [1]])
def test_what_is_not_a_token_id_is_refused(load, id):
    with pytest.raises(InferError, match=r"not a token id.*from 0 to 383"):
        load("llama/hf").decode([5, id])


@pytest.mark.parametrize(("text", "message"), [("caf\udce9", "character 3 .* U.DCE9"), (b"bytes", "not bytes")])
def test_what_is_not_text_is_refused(load, text, message):
    with pytest.raises(InferError, match=message):
        load("llama/hf").encode(text)


def test_stored_truncation_and_padding_are_off(load, edited_folder):
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 99}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
    tokenizer = load(edited_folder("llama", tokenizer={"truncation": truncation, "padding": padding}))
    assert tokenizer.decode(tokenizer.encode("more than four tokens")) == "more than four tokens"


def test_tokens_that_only_the_settings_add_are_known(load, edited_folder):
    added = {"384": {"content": "<|late|>", "special": True}}
    assert load(edited_folder("llama", tokenizer_config={"added_tokens_decoder": added})).encode("<|late|>") == [384]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre": "klingon"}, "unknown pre-tokenizer 'klingon'.*qwen2"),
        ({"pre": None}, "does not name its pre-tokenizer"),
        ({"model": "rwkv"}, "unknown kind 'rwkv'"),
        ({"model": None}, "no tokenizer"),
        ({"tokens": 7}, "tokens has the wrong type"),
        ({"merges": None}, "merges is missing"),
        ({"merges": ["no such"]}, "damaged"),
        ({"token_type": np.ones(3, np.int32)}, "384 tokens, and 3 of token_type"),
    ],
)
def test_faults_in_gguf_metadata_are_named(load, edited_gguf, changes, message):
    with pytest.raises(InferError, match=message):
        load(edited_gguf("llama", **changes))


@pytest.mark.parametrize("content", ["", "{", "[]", "{}", '{"model": 3}', '{"model": {"type": "Magic", "vocab": {}}}'])
def test_a_damaged_tokenizer_file_says_what_to_do(load, edited_folder, content):
    folder = edited_folder("llama")
    (folder / "tokenizer.json").write_text(content)
    with pytest.raises(InferError, match="Download"):
        load(folder)


def test_the_cache_is_reused_until_the_metadata_changes(load, edited_gguf, tmp_path):
    cache = tmp_path / "cache"

    def entries():
        return {(file, file.stat().st_ino) for file in cache.rglob("*") if file.is_file()}

    plain = load(edited_gguf("gemma3"), cache).encode("the")
    built = entries()
    assert load(edited_gguf("gemma3"), cache).encode("the") == plain
    assert entries() == built != set()
    assert load(edited_gguf("gemma3", add_space_prefix=True), cache).encode("the") != plain


def test_importing_loads_neither_library():
    code = "import sys, infer.text; assert not {'tokenizers', 'jinja2'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
