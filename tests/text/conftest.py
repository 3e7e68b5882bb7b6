import json
import os
import shutil
from pathlib import Path

import pytest

from gguf_files import write_gguf
from infer.builtin import infer_checkpoint_readers
from infer.checkpoints import open_checkpoint
from infer.text import read_tokenizer
from infer_quants import infer_formats
from puppets import DIALECTS, Puppet

ORACLE = Path(__file__).parents[1] / "oracle" / "models"


def describe(source):
    return open_checkpoint(source, infer_checkpoint_readers(), infer_formats(), weights=False)


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    """Reads the tokenizer of a path (which may be relative to the oracle models), with a cache of the tests' own."""
    cache = tmp_path_factory.mktemp("tokenizer-cache")

    def load(source, cache=cache):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("INFER_CACHE_DIR", str(cache))
            return read_tokenizer(describe(ORACLE / source), DIALECTS)

    return load


@pytest.fixture(scope="session")
def smollm2(load):
    from huggingface_hub import snapshot_download

    return load(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns="*.json"))


@pytest.fixture(scope="session")
def llama_cpp_models():
    if not (folder := os.environ.get("INFER_TEST_LLAMA_CPP_MODELS")):
        pytest.skip("set INFER_TEST_LLAMA_CPP_MODELS to the models folder of llama.cpp's source")
    return Path(folder).absolute()


@pytest.fixture
def edited_folder(tmp_path):
    """An oracle case's Hugging Face folder, with new values for keys of its JSON files."""

    def edit(case, **files):
        folder = shutil.copytree(ORACLE / case / "hf", tmp_path / case, copy_function=shutil.copyfile)
        for stem, changes in files.items():
            file = folder / f"{stem}.json"
            file.write_text(json.dumps((json.loads(file.read_bytes()) if file.exists() else {}) | changes))
        return folder

    return edit


@pytest.fixture
def edited_gguf(tmp_path):
    """An oracle case's GGUF metadata, with new values for `tokenizer.ggml.*` keys. None removes a key."""

    def edit(case, **changes):
        metadata = {**describe(ORACLE / case / "model.gguf").metadata}
        metadata |= {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
        path = tmp_path / f"edited-{len(list(tmp_path.iterdir()))}.gguf"
        write_gguf(path, {key: value for key, value in metadata.items() if value is not None}, [])
        return path

    return edit


MARKERS = [
    *("<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"),
    *("<|tool_call_start|>", "<|tool_call_end|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", '<|"|>'),
    *("<|channel>", "<channel|>"),
]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ start | join }}{% endif %}"
)


@pytest.fixture
def puppet(load, edited_folder):
    """Its markers are control tokens, or with `special=False` mere added ones. `signs` reveal a template's dialect."""

    def puppet(signs="", template=CHATML, special=True, case="llama"):
        first = load(f"{case}/hf").vocab_size
        added = {first + n: {"content": name, "special": special or n < 2} for n, name in enumerate(MARKERS)}
        settings = {"chat_template": f"{{# {signs} #}}{template}", "added_tokens_decoder": added}
        folder = edited_folder(case, tokenizer_config=settings)
        made = Puppet(load(folder))
        shutil.rmtree(folder)
        return made

    return puppet


@pytest.fixture
def real_puppet(puppet, llama_cpp_models):
    return lambda name: puppet(template=(llama_cpp_models / "templates" / f"{name}.jinja").read_text("utf-8"))


@pytest.fixture
def puppet_of(load):
    return lambda source: Puppet(load(source))
