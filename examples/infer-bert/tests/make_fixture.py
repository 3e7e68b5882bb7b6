"""Writes `fixture/`: a tiny random BERT as sentence-transformers lays it out, and its embeddings by transformers.

python make_fixture.py    # with torch and transformers installed
"""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import BertConfig, BertModel

FIXTURE = Path(__file__).parent / "fixture"
FOLDER = FIXTURE / "hf"
CONFIG = BertConfig(
    vocab_size=96,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    max_position_embeddings=40,
)
MODULES = [
    {"path": "", "type": "sentence_transformers.models.Transformer"},
    {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
]


def write_model():
    model = BertModel(CONFIG)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, 1.0 if name.endswith("LayerNorm.weight") else 0.0, 0.2)
    model.bfloat16().save_pretrained(FOLDER)
    # Published checkpoints have this table of integers, which transformers no longer writes.
    position_ids = torch.arange(CONFIG.max_position_embeddings)[None]
    save_file(model.state_dict() | {"embeddings.position_ids": position_ids}, FOLDER / "model.safetensors")
    (FOLDER / "modules.json").write_text(json.dumps(MODULES, indent=2) + "\n")
    (FOLDER / "1_Pooling").mkdir(exist_ok=True)
    (FOLDER / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}) + "\n")


def write_embeddings():
    model = BertModel.from_pretrained(FOLDER, dtype=torch.float32, attn_implementation="eager")
    lengths = [7, CONFIG.max_position_embeddings, 1]
    ids = torch.randint(CONFIG.vocab_size, (sum(lengths),))
    states = [model(text[None]).last_hidden_state[0].detach() for text in ids.split(lengths)]
    pooled = {"mean_tokens": [each.mean(0) for each in states], "cls_token": [each[0] for each in states]}
    embeddings = {mode: torch.nn.functional.normalize(torch.stack(rows)).numpy() for mode, rows in pooled.items()}
    np.savez(FIXTURE / "expected.npz", ids=ids.numpy(), lengths=lengths, **embeddings)


if __name__ == "__main__":
    torch.manual_seed(0)
    write_model()
    write_embeddings()
