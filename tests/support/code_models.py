"""Random models whose tokens are bytes, with markers for fill-in-the-middle."""

from random_models import END_OF_TURN, model_metadata, write_model

FIRST_MARKER = END_OF_TURN + 1
QWEN_MARKERS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>")
CONTROL, USER_DEFINED = 3, 4


def write_code_model(path, markers=QWEN_MARKERS, kind=USER_DEFINED, **declared):
    """The markers get the ids from `FIRST_MARKER` on. Each of `declared` is a GGUF key's stem, with a marker."""
    plain = model_metadata("llama")
    keys = {
        "tokens": [*plain["tokenizer.ggml.tokens"], *markers],
        "token_type": plain["tokenizer.ggml.token_type"] + [kind] * len(markers),
        **{f"{stem}_token_id": FIRST_MARKER + markers.index(name) for stem, name in declared.items()},
    }
    return write_model(path, metadata={f"tokenizer.ggml.{key}": value for key, value in keys.items()})
