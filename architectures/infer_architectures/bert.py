"""BERT: learned positions, bidirectional attention, and a LayerNorm after each residual sum.

RoBERTa and XLM-RoBERTa are the same, but for where their positions start. Each is an embedder or a cross-encoder.
"""

from __future__ import annotations

import re
from dataclasses import replace

from infer import layers as nn
from infer.architecture import Architecture, Name, Tensors, Weights, check_shape
from infer.layers import Step, Tensor
from infer_architectures.bert_config import BertConfig

ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), nn.exact_gelu),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), nn.gelu),
    **dict.fromkeys(("silu", "swish"), nn.silu),
    "relu": nn.relu,
}


def attention(x: Tensor, w: Weights, config: BertConfig) -> Tensor:
    q, k, v = (nn.heads(x @ weight, config.width // config.heads) for weight in (w.q, w.k, w.v))
    return nn.attend(q, k, v, causal=False) @ w.out


def forward(w: Weights, config: BertConfig, step: Step) -> Tensor:
    x = nn.embed(step, w.embed) + nn.embed_token_types(step, w.types) + nn.embed_positions(step, w.positions)
    x = nn.layer_norm(x, w.embedding_norm, w.embedding_norm_bias, config.eps)
    for layer in w.layers:
        x += attention(x, layer, config)
        x = nn.layer_norm(x, layer.attention_norm, layer.attention_norm_bias, config.eps)
        x += ACTIVATIONS[config.hidden_act](x @ layer.up) @ layer.down
        x = nn.layer_norm(x, layer.mlp_norm, layer.mlp_norm_bias, config.eps)
    if config.pooling.classifier:
        return nn.pool(x, w, config.pooling, w.pooler)
    w.skip("pooler", "classifier")
    return nn.pool(x, w, config.pooling)


def linear(hf: str, gguf: str, *shape: str, part_of: nn.Joined | None = None) -> Name:
    names = f"encoder.layer.{{}}.{hf}.weight", f"blk.{{}}.{gguf}.weight"
    return Name(*names, shape, biased="has_biases", part_of=part_of)


def table(hf: str, gguf: str, rows: str) -> Name:
    """A small table, which llama.cpp reads only as float32."""
    return Name(f"embeddings.{hf}.weight", f"{gguf}.weight", (rows, "width"), precision="full")


def norm(entry: str, hf: str, gguf: str) -> dict[str, Name]:
    return {
        entry: Name(f"{hf}.LayerNorm.weight", f"{gguf}.weight", ("width",)),
        f"{entry}_bias": Name(f"{hf}.LayerNorm.bias", f"{gguf}.bias", ("width",), typical=0.0),
    }


QKV = nn.Joined("blk.{}.attn_qkv.weight", ("q", "k", "v"))
TENSORS = {
    "embed": Name("embeddings.word_embeddings.weight", "token_embd.weight", ("vocab", "width"), precision="high"),
    "types": table("token_type_embeddings", "token_types", "token_types"),
    "positions": table("position_embeddings", "position_embd", "context"),
    **norm("embedding_norm", "embeddings", "token_embd_norm"),
    "q": linear("attention.self.query", "attn_q", "width", "width", part_of=QKV),
    "k": linear("attention.self.key", "attn_k", "width", "width", part_of=QKV),
    "v": linear("attention.self.value", "attn_v", "width", "width", part_of=QKV),
    "out": linear("attention.output.dense", "attn_output", "width", "width"),
    **norm("attention_norm", "encoder.layer.{}.attention.output", "blk.{}.attn_output_norm"),
    "up": linear("intermediate.dense", "ffn_up", "mlp_width", "width"),
    "down": linear("output.dense", "ffn_down", "width", "mlp_width"),
    **norm("mlp_norm", "encoder.layer.{}.output", "blk.{}.layer_output_norm"),
    **nn.POOLING_TENSORS,
    "pooler": Name("pooler.dense.weight", "cls.weight", ("width", "width"), biased="has_biases", precision="high"),
    "classifier": replace(nn.POOLING_TENSORS["classifier"], hf="classifier.weight"),
}
_RENAMINGS = {
    r"^(bert|roberta)\.": "",
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
}
_ROBERTA_HEAD = {"classifier.dense.": "pooler.dense.", "classifier.out_proj.": "classifier."}
_UNUSED = re.compile(r"embeddings\.(position|token_type)_ids|cls\.(predictions|seq_relationship)\.|lm_head\.")
"""Buffers, and the heads from pretraining."""


def arrange(tensors: Tensors, config: BertConfig) -> Tensors:
    """The tensors as a bare BERT names them, with position 0 in the first row of its table."""
    named = nn.rename_tensors(tensors, _bare_name)
    used = {name: tensor for name, tensor in named.items() if not _UNUSED.match(name)}
    if "classifier.dense.weight" in used:  # RoBERTa's classifier has a pooler of its own.
        used = {name: tensor for name, tensor in used.items() if not name.startswith("pooler.")}
    positions = TENSORS["positions"].hf
    if positions in used and config.first_position:
        rows = config.first_position + config.context
        check_shape(used[positions], (rows, config.width))
        used[positions] = used[positions].rows(config.first_position, rows)
    return nn.rename_tensors(used, _bert_head_name)


def _bare_name(name: str) -> str:
    for pattern, replacement in _RENAMINGS.items():
        name = re.sub(pattern, replacement, name)
    return name


def _bert_head_name(name: str) -> str:
    for roberta, bert in _ROBERTA_HEAD.items():
        name = name.replace(roberta, bert)
    return name


BERT = Architecture(
    name="bert",
    model_types=("bert", "roberta", "xlm-roberta", "camembert"),
    config=BertConfig,
    tensors=TENSORS,
    forward=forward,
    arrange=arrange,
    tiny={
        "vocab_size": 131,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 128,
    },
    default_model="sentence-transformers/all-MiniLM-L6-v2",
)
