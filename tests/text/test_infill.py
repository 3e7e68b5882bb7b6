import pytest

import infer
from code_models import CONTROL, FIRST_MARKER, QWEN_MARKERS, USER_DEFINED, write_code_model
from random_models import BOS, write_model

FIRST, SECOND, THIRD, PAD, REPOSITORY, SEPARATOR = range(FIRST_MARKER, FIRST_MARKER + 6)


def format_of(tmp_path, *arguments, **declared):
    return infer.load_tokenizer(write_code_model(tmp_path / "code.gguf", *arguments, **declared)).infill_format()


@pytest.mark.parametrize("kind", [CONTROL, USER_DEFINED])
@pytest.mark.parametrize(
    "markers",
    [
        QWEN_MARKERS,
        ("<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>"),
        ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>", "<|EOT|>"),
        ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>", "<|endoftext|>"),
    ],
)
def test_markers_are_found_by_their_spellings_and_code_that_spells_them_stays_text(tmp_path, markers, kind):
    infill = format_of(tmp_path, markers, kind)
    code = f"a = '{''.join(markers)}</s>'"
    assert infill.prompt(code, f"\n{code}") == [BOS, FIRST, *code.encode(), SECOND, 10, *code.encode(), THIRD]
    assert infill.end_ids >= set(range(FIRST, FIRST + len(markers)))


@pytest.mark.parametrize("declared", [{}, {"prefix": "[PREFIX]", "suffix": "[SUFFIX]", "middle": "[MIDDLE]"}])
def test_codestral_has_the_suffix_first_and_no_middle(tmp_path, declared):
    infill = format_of(tmp_path, ("[PREFIX]", "[SUFFIX]", "[MIDDLE]"), CONTROL, **declared)
    assert infill.prompt("a", "b") == [BOS, SECOND, *b"b", FIRST, *b"a"]


@pytest.mark.parametrize("stems", [("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle")])
def test_the_keys_of_a_file_go_before_any_spelling(tmp_path, stems):
    markers = ("<a>", "<b>", "<c>")
    infill = format_of(tmp_path, markers + QWEN_MARKERS, **dict(zip(stems, markers, strict=True)))
    assert infill.prompt("<c>", "") == [BOS, FIRST, *b"<c>", SECOND, THIRD]


def test_sentencepiece_implies_a_space_before_the_prefix_and_none_before_the_suffix(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", "\n", "▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"]
    keys = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3] + [1] * 8, "scores": [0.0] * 11}
    keys |= {"bos_token_id": 1, "eos_token_id": 2, "merges": None, "pre": None}
    path = write_model(tmp_path / "a.gguf", metadata={f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    infill = infer.load_tokenizer(path).infill_format()
    assert [tokens[id] for id in infill.prompt("a", "a")] == ["<s>", "▁<PRE>", "▁a", "▁<SUF>", "a", "▁<MID>"]
    assert tokens.index("▁<EOT>") in infill.end_ids


def test_what_does_not_fit_is_left_out_from_furthest_away(tmp_path):
    infill = format_of(tmp_path)
    opening = [BOS, REPOSITORY, *b"myproject\n"]
    heading = [SEPARATOR, *b"filename\n"]
    files = [("a", "11"), ("b", "22")]

    def fitted(room, prefix="abcdef", suffix="uvwxyz"):
        prompt = infill.fitted_prompt(prefix, suffix, files, len(opening + heading) + 3 + room)
        assert prompt.ids[: len(opening)] == opening and prompt.ids[prompt.shared_tokens] == FIRST
        return prompt.ids[len(opening) :], prompt.is_truncated

    gap = [*heading, FIRST, *b"abcdef", SECOND, *b"uvwxyz", THIRD]
    assert fitted(22) == ([SEPARATOR, *b"a\n11", SEPARATOR, *b"b\n22", *gap], False)
    assert fitted(21) == ([SEPARATOR, *b"b\n22", *gap], True)
    assert fitted(4) == ([*heading, FIRST, *b"def", SECOND, *b"u", THIRD], True)
    assert fitted(4, prefix="a") == ([*heading, FIRST, *b"a", SECOND, *b"uvw", THIRD], True)
    assert fitted(4, prefix="x" * 10**7 + "abcd", suffix="") == ([*heading, FIRST, *b"abcd", SECOND, THIRD], True)


def test_a_model_with_no_separator_gets_other_files_as_snippets(tmp_path):
    prompt = format_of(tmp_path, QWEN_MARKERS[:3]).fitted_prompt("a", "b", [("name", "c")], 100)
    assert prompt.ids == [BOS, *b"\n\n--- snippet ---\n\nc", FIRST, *b"a", SECOND, *b"b", THIRD]


def test_a_model_that_lacks_a_marker_is_refused_by_name(tmp_path):
    tokenizer = infer.load_tokenizer(write_code_model(tmp_path / "chatty.gguf", QWEN_MARKERS[:2]))
    assert not tokenizer.can_infill
    with pytest.raises(infer.InferError, match=r"fill-in-the-middle, and chatty\.gguf has none"):
        tokenizer.infill_format()
