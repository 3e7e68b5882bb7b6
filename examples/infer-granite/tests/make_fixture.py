"""Writes `fixture/`: a tiny random Granite, its GGUF by llama.cpp's converter, and its logits by transformers.

python make_fixture.py LLAMA_CPP_SOURCE    # with torch and transformers installed
"""

import importlib
import runpy
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import GraniteConfig, GraniteForCausalLM

FIXTURE = Path(__file__).parent / "fixture"
CONFIG = GraniteConfig(
    vocab_size=96,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=128,
    rope_parameters={"rope_type": "default", "rope_theta": 100.0},
    tie_word_embeddings=True,
    embedding_multiplier=6.0,
    attention_multiplier=0.4,
    residual_multiplier=0.7,
    logits_scaling=3.0,
)


def write_model():
    model = GraniteForCausalLM(CONFIG)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, *((1.0, 0.2) if parameter.ndim == 1 else (0.0, parameter.shape[1] ** -0.5)))
    model.bfloat16().save_pretrained(FIXTURE / "hf")


def write_logits():
    model = GraniteForCausalLM.from_pretrained(FIXTURE / "hf", dtype=torch.float32, attn_implementation="eager")
    ids = torch.randint(CONFIG.vocab_size, (1, 24))
    np.savez(FIXTURE / "expected.npz", ids=ids[0].numpy(), logits=model(ids).logits[0].detach().numpy())


def write_gguf(llama_cpp):
    sys.path[:0] = str(llama_cpp), str(llama_cpp / "gguf-py")
    converter = importlib.import_module("conversion.granite").GraniteModel
    converter.set_vocab = converter._set_vocab_none  # The model has no tokenizer.
    sys.argv[1:] = str(FIXTURE / "hf"), "--outfile", str(FIXTURE / "model.gguf"), "--outtype", "bf16"
    runpy.run_path(str(llama_cpp / "convert_hf_to_gguf.py"), run_name="__main__")


if __name__ == "__main__":
    source = Path(sys.argv[1])
    torch.manual_seed(0)
    write_model()
    write_logits()
    write_gguf(source)
