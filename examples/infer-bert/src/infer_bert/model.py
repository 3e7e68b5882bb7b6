"""BERT: learned positions, bidirectional attention, and a LayerNorm after each residual sum."""

from typing import Any, ClassVar, Literal, Self

from infer import layers as nn
from infer.architecture import Architecture, Name, Tensors, Weights
from infer.checkpoints import Checkpoint
from infer.config import Config, key, size
from pydantic import model_validator


class BertConfig(Config):
    """BERT's settings. `layers`, `context` and `vocab` are inherited."""

    has_biases: ClassVar[bool] = True

    width: int = size("hidden_size", "embedding_length")
    mlp_width: int = size("intermediate_size", "feed_forward_length")
    heads: int = size("num_attention_heads", "attention.head_count")
    token_types: int = size("type_vocab_size", default=2)
    eps: float = key("layer_norm_eps", "attention.layer_norm_epsilon", default=1e-12, gt=0)
    pooling: nn.Pooling
    # A file with any other value of these is refused by name.
    hidden_act: Literal["gelu"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint)
        # For a folder with no modules.json, sentence-transformers takes the mean.
        return values | {"pooling": nn.Pooling.gather(checkpoint, values, implied="mean")}

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"its hidden_size, {self.width}, is not {self.heads} equal heads")
        return self


def linear(hf: str, gguf: str, outputs: str, inputs: str) -> Name:
    return Name(f"encoder.layer.{{}}.{hf}.weight", f"blk.{{}}.{gguf}.weight", (outputs, inputs), biased="has_biases")


def norm(entry: str, hf: str, gguf: str) -> dict[str, Name]:
    return {
        entry: Name(f"{hf}.LayerNorm.weight", f"{gguf}.weight", ("width",)),
        f"{entry}_bias": Name(f"{hf}.LayerNorm.bias", f"{gguf}.bias", ("width",), typical=0.0),
    }


TENSORS = {
    "words": Name("embeddings.word_embeddings.weight", "token_embd.weight", ("vocab", "width")),
    "positions": Name("embeddings.position_embeddings.weight", "position_embd.weight", ("context", "width")),
    "types": Name(
        "embeddings.token_type_embeddings.weight", "token_types.weight", ("token_types", "width"), flat=True, typical=0
    ),
    **norm("embedding_norm", "embeddings", "token_embd_norm"),
    "q": linear("attention.self.query", "attn_q", "width", "width"),
    "k": linear("attention.self.key", "attn_k", "width", "width"),
    "v": linear("attention.self.value", "attn_v", "width", "width"),
    "out": linear("attention.output.dense", "attn_output", "width", "width"),
    **norm("attention_norm", "encoder.layer.{}.attention.output", "blk.{}.attn_output_norm"),
    "up": linear("intermediate.dense", "ffn_up", "mlp_width", "width"),
    "down": linear("output.dense", "ffn_down", "width", "mlp_width"),
    **norm("mlp_norm", "encoder.layer.{}.output", "blk.{}.layer_output_norm"),
    **nn.POOLING_TENSORS,
}


def arrange(tensors: Tensors, config: BertConfig) -> Tensors:
    """Drop the prefix that a model with a task head has, and the tensors that no embedding depends on."""
    named = nn.rename_tensors(tensors, lambda name: name.removeprefix("bert."))
    unused = ("embeddings.position_ids", "pooler.", "cls.")
    return {name: tensor for name, tensor in named.items() if not name.startswith(unused)}


def attention(x: nn.Tensor, w: Weights, config: BertConfig) -> nn.Tensor:
    q, k, v = (nn.heads(x @ weight, config.width // config.heads) for weight in (w.q, w.k, w.v))
    return nn.attend(q, k, v, causal=False) @ w.out


def forward(w: Weights, config: BertConfig, step: nn.Step) -> nn.Tensor:
    # Every token of a single text has type 0, so that row of the table is a constant.
    first_type = w.types.map(lambda table: table[: config.width], config.width)
    x = nn.embed(step, w.words) + nn.embed_positions(step, w.positions) + first_type
    x = nn.layer_norm(x, w.embedding_norm, w.embedding_norm_bias, config.eps)
    for layer in w.layers:
        x += attention(x, layer, config)
        x = nn.layer_norm(x, layer.attention_norm, layer.attention_norm_bias, config.eps)
        x += nn.exact_gelu(x @ layer.up) @ layer.down
        x = nn.layer_norm(x, layer.mlp_norm, layer.mlp_norm_bias, config.eps)
    return nn.pool(x, w, config.pooling)


BERT = Architecture(
    name="example-bert",
    model_types=("bert",),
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
