"""Command line: python -m generator.encoders OUT_DIR LLAMA_CPP_SOURCE

Writes tiny embedders and rerankers, with what sentence-transformers makes of a few texts.
"""

from __future__ import annotations

import json
import math
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
import torch
import transformers
from numpy.random import Generator
from sentence_transformers import CrossEncoder, SentenceTransformer
from tokenizers import ByteLevelBPETokenizer

from .recipes import Json
from .tokenizer import CORPUS, write_json
from .weights import random_matrix

POSITIONS = 64
LIMIT = 48
TEXTS = [
    "The tower stood by the harbour.",
    "  Is the Café open at 7:30? ＯＫ 你好 ",
    "",
    " ".join(CORPUS.split()[:150]),
]
"""The last is longer than any case's limit."""
QUERIES = ["Who built the tower?", " ".join(CORPUS.split()[40:170])]
POOLINGS = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
QWEN_TEMPLATE = (
    "{% set texts = namespace(system='Given a web search query, retrieve relevant passages that answer the query') %}"
    "{% if messages[0].role == 'system' %}{% set texts.system = messages[0].content %}{% endif %}"
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ texts.system }}\n"
    "<Query>: {{ (messages | selectattr('role', 'eq', 'query') | first).content }}\n"
    "<Document>: {{ (messages | selectattr('role', 'eq', 'document') | first).content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n{{ '' }}"
)
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SHAPE = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 3}


def _wordpiece(folder: Path) -> Any:
    letters = sorted(set(CORPUS.lower()) - set(" \n"))
    words = [word for word, _ in Counter(CORPUS.lower().split()).most_common(90) if word.isalpha() and word[1:]]
    pieces = [*letters, *(f"##{letter}" for letter in letters), *words, "##ed", "##ing", "##er", "你"]
    vocab = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *dict.fromkeys([*pieces, "[", "]"])]
    (folder / "vocab.txt").write_text("\n".join(vocab) + "\n", "utf-8")
    return transformers.BertTokenizer.from_pretrained(folder, model_max_length=LIMIT)


def _unigram(folder: Path) -> Any:
    """Its table for normalising has only the full-width letters. The published one takes 240 kB."""
    rules = folder / "rules.tsv"
    rules.write_text("".join(f"{code + 0xFEE0:X}\t{code:X}\n" for code in range(ord("A"), ord("Z") + 1)))
    with chdir(folder), open("sentencepiece.bpe.model", "wb") as file:  # The model records the path of its rules.
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*CORPUS.splitlines(), "OK <s/>"]),
            model_writer=file,
            vocab_size=200,
            character_coverage=1.0,
            normalization_rule_tsv=rules.name,
            minloglevel=2,
        )
    rules.unlink()
    return transformers.XLMRobertaTokenizer.from_pretrained(folder, model_max_length=LIMIT)


def _byte_pairs(folder: Path, texts: list[str], special: list[str]) -> None:
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(texts, vocab_size=420, special_tokens=special, show_progress=False)
    trained.save_model(str(folder))


def _roberta(folder: Path) -> Any:
    _byte_pairs(folder, [CORPUS], ["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    return transformers.RobertaTokenizer.from_pretrained(folder, model_max_length=LIMIT)


def _qwen(folder: Path) -> Any:
    markers = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    _byte_pairs(folder, [CORPUS, *[QWEN_TEMPLATE[QWEN_TEMPLATE.index("Judge") :][:200], "yes", "no"] * 20], markers)
    tokenizer = transformers.Qwen2Tokenizer.from_pretrained(folder, model_max_length=256, chat_template=QWEN_TEMPLATE)
    tokenizer.add_special_tokens({"additional_special_tokens": markers[1:]})
    for name in ("vocab.json", "merges.txt"):
        (folder / name).unlink()
    return tokenizer


def _write_model(folder: Path, tokenize: Callable[[Path], Any], kind: Any, rng: Generator, **keys: Any) -> None:
    """Every weight is random, and is a bf16 exactly."""
    folder.mkdir(parents=True)
    tokenizer = tokenize(folder)
    tokenizer.save_pretrained(folder)
    model = kind(kind.config_class(vocab_size=len(tokenizer), **_SHAPE, **keys))
    for name, parameter in model.named_parameters():
        shape = tuple(parameter.shape)
        if len(shape) == 2:
            values = random_matrix(rng, shape, 1.0 if "embed" in name else 1.3 / math.sqrt(shape[1]), "int8")
        else:
            values = rng.normal(0.0 if name.endswith("bias") else 1.0, 0.3, shape)
        parameter.copy_(torch.tensor(values))
    model.bfloat16().save_pretrained(folder)


def _write_modules(folder: Path, *modules: tuple[str, Json]) -> None:
    """In the layout of the releases of sentence-transformers that most published models come from."""
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, config) in enumerate(modules, 1):
        path = f"{number}_{kind}"
        (folder / path).mkdir(exist_ok=True)
        write_json(folder / path / "config.json", config)
        listed.append(
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        )
    (folder / "modules.json").write_text(json.dumps(listed, indent=2) + "\n")


def _pooling(mode: str | list[str], **keys: Any) -> tuple[str, Json]:
    return "Pooling", {"word_embedding_dimension": _SHAPE["hidden_size"], "pooling_mode": mode, **keys}


def _embeddings(folder: Path, **options: Any) -> Any:
    model = SentenceTransformer(str(folder), model_kwargs={"dtype": torch.float32})
    return model.encode(TEXTS, normalize_embeddings=True, batch_size=1, **options)


def _scores(model: CrossEncoder, **options: Any) -> Any:
    """[query, document]"""
    pairs = [(query, document) for query in QUERIES for document in TEXTS]
    return model.predict(pairs, batch_size=1, activation_fn=torch.nn.Identity(), **options).reshape(len(QUERIES), -1)


def _cross_encoder(folder: Path) -> CrossEncoder:
    return CrossEncoder(str(folder), model_kwargs={"dtype": torch.float32})


def _bert(folder: Path, rng: Generator) -> Json:
    _write_model(folder, _wordpiece, transformers.BertModel, rng, max_position_embeddings=POSITIONS)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": LIMIT - 8, "do_lower_case": False})
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"query": "the query: ", "document": ""}})
    arrays = {}
    # Lengths are lost in a vector of unit length, so every mode is also tried beside the others.
    for name, mode in {**{mode: mode for mode in POOLINGS}, "all": POOLINGS}.items():
        _write_modules(folder, _pooling(mode))
        arrays[name] = _embeddings(folder)
    _write_modules(folder, _pooling(POOLINGS, include_prompt=False))
    arrays["all_after_query"] = _embeddings(folder, prompt_name="query")
    _write_modules(folder, _pooling("mean"))
    return arrays | {"embeddings": arrays["mean"], "query": _embeddings(folder, prompt_name="query")}


def _roberta_embedder(folder: Path, rng: Generator) -> Json:
    keys = {"max_position_embeddings": POSITIONS + 2, "type_vocab_size": 1, "layer_norm_eps": 1e-2}
    _write_model(folder, _roberta, transformers.RobertaModel, rng, **keys)
    _write_modules(folder, _pooling("cls"))
    return {"embeddings": _embeddings(folder)}


def _bert_reranker(folder: Path, rng: Generator) -> Json:
    keys = {"max_position_embeddings": POSITIONS, "num_labels": 1}
    _write_model(folder, _wordpiece, transformers.BertForSequenceClassification, rng, **keys)
    return {"scores": _scores(_cross_encoder(folder))}


def _xlm_roberta_reranker(folder: Path, rng: Generator) -> Json:
    keys = {"max_position_embeddings": POSITIONS + 2, "type_vocab_size": 1, "num_labels": 1}
    _write_model(folder, _unigram, transformers.XLMRobertaForSequenceClassification, rng, **keys)
    return {"scores": _scores(_cross_encoder(folder))}


def _qwen3_reranker(folder: Path, rng: Generator) -> Json:
    keys = {"max_position_embeddings": 256, "num_key_value_heads": 1, "head_dim": 16, "tie_word_embeddings": True}
    _write_model(folder, _qwen, transformers.Qwen3ForCausalLM, rng, **keys)
    model = _cross_encoder(folder)
    _write_modules(folder, ("LogitScore", model[1].get_config_dict()))
    listed = (folder / "modules.json").read_text()
    (folder / "modules.json").write_text(listed.replace("models.LogitScore", "cross_encoder.modules.LogitScore"))
    # The converter knows this model by the heading of its card.
    (folder / "README.md").write_text("# Qwen3-Reranker\n\nA tiny model with random weights.\n")
    return {"scores": _scores(model), "instructed": _scores(model, prompt="Find the tower")}


def write_chat_embedder(case: Path, decoder: Path) -> None:
    """What sentence-transformers adds to a chat model to make it embed. Its other files are the `decoder`'s."""
    with tempfile.TemporaryDirectory() as scratch:
        chat = Path(shutil.copytree(decoder, Path(scratch, "chat"), ignore=shutil.ignore_patterns("modules.json")))
        (chat / "chat_template.jinja").write_text(CHAT_TEMPLATE)
        model = SentenceTransformer(str(chat))
        model[0].processing_kwargs = {"chat_template": {"add_generation_prompt": True}}
        saved = Path(scratch, "saved")
        model.save(str(saved), create_model_card=False)
        same = shutil.ignore_patterns("tokenizer*", "*.safetensors", "generation_config.json")
        shutil.copytree(saved, case / "files", ignore=same)
        (case / "files/config.json").unlink()
        arrays = {"embeddings": _embeddings(saved), "instructed": _embeddings(saved, prompt="Find the tower")}
    np.savez_compressed(case / "expected.npz", **arrays)


CASES = {
    "bert": (_bert, "bert-bge"),
    "bert-reranker": (_bert_reranker, None),  # The converter would drop its pooler.
    "roberta": (_roberta_embedder, "roberta-bpe"),
    "xlm-roberta-reranker": (_xlm_roberta_reranker, "default"),
    "qwen3-reranker": (_qwen3_reranker, "qwen2"),
}
"""Each case's builder, and the name of its pre-tokenizer in GGUF."""


@torch.no_grad()
def main(out: Path, llama_cpp: Path) -> None:
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    from .llamacpp import convert

    torch.set_num_threads(1)
    shutil.rmtree(out, ignore_errors=True)
    for number, (name, (build, pre_tokenizer)) in enumerate(CASES.items()):
        case = out / name
        np.savez_compressed(case / "expected.npz", **build(case / "hf", np.random.default_rng(number)))
        if pre_tokenizer:
            flags = ["--model-name", f"tiny-{name}", "--outtype", "bf16"]
            convert(llama_cpp, case / "hf", case / "model.gguf", pre_tokenizer, flags)
    write_chat_embedder(out / "qwen3-chat", out / "qwen3-reranker/hf")
    write_json(out / "texts.json", {"texts": TEXTS, "queries": QUERIES})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
