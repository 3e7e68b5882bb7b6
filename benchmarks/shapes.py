"""Writes a GGUF file of random weights in the shape of a published model, for both infer and llama.cpp to run."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

from benchmarks import vocabulary
from benchmarks.command import COUNT, Command
from benchmarks.mix import q4_k_m
from benchmarks.published import SHAPES, Shape
from infer.checkpoints.gguf_writer import LazyTensor, write_gguf
from infer.errors import format_bytes
from infer.formats import Format
from infer.layers import Rope
from infer.plugins import Plugins
from infer.synthetic import random_weights

_SLAB = 2**24
"""Most weights drawn at a time, which bounds the memory that a large table takes."""


def write_shape(path: Path, shape: Shape, format: str) -> None:
    """`format` is that of every matrix, or the mix Q4_K_M."""
    plugins, rng = Plugins(), np.random.default_rng(0)
    f32, tensors = plugins.formats["F32"], []
    for name, size in tensor_sizes(shape).items():
        if len(size) == 1:
            tensors.append(LazyTensor(name, size, f32, partial(np.ones, size, np.float32)))
        else:
            chosen = plugins.formats[q4_k_m(shape, name, size[1]) if format == "Q4_K_M" else format]
            tensors.append(LazyTensor(name, size, chosen, partial(_matrix, chosen, size[0], size[1], rng)))
    if shape.rope.rope_type == "llama3":  # GGUF carries this scaling as a tensor, with a divisor for each pair.
        pairs = shape.head_dim // 2
        divisors = Rope(rope_theta=shape.rope.rope_theta).frequencies(pairs) / shape.rope.frequencies(pairs)
        tensors.append(LazyTensor("rope_freqs.weight", (pairs,), f32, lambda: divisors))
    write_gguf(path, _config(shape) | _tokenizer(shape), tensors)


def tensor_sizes(shape: Shape) -> dict[str, tuple[int, ...]]:
    """Every parameter, under its name in GGUF."""
    table = Plugins().architectures[shape.arch].tensors.values()
    return {
        name.gguf.format(layer): tuple(getattr(shape, size) for size in name.shape)
        for layer in range(shape.layers)
        for name in table
        if not (name.tied_to and shape.tied)
    }


def _matrix(format: Format, rows: int, columns: int, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Scaled so that a product is about as large as its input."""
    data = np.empty((rows, format.size_of((columns,))), np.uint8)
    for slab in np.array_split(data, math.ceil(rows * columns / _SLAB)):
        slab[:] = random_weights(format, (len(slab), columns), columns**-0.5, rng).reshape(slab.shape)
    return data


def _config(shape: Shape) -> dict[str, Any]:
    values: dict[str, Any] = {
        "block_count": shape.layers,
        "context_length": shape.context,
        "embedding_length": shape.width,
        "feed_forward_length": shape.mlp_width,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_dim,
        "attention.value_length": shape.head_dim,
        "attention.layer_norm_rms_epsilon": shape.eps,
        "rope.freq_base": shape.rope.rope_theta,
    }
    if shape.window:
        values["attention.sliding_window"] = shape.window
    if shape.rope.rope_type == "yarn":
        values["rope.scaling.type"] = "yarn"
        values["rope.scaling.factor"] = shape.rope.factor
        values["rope.scaling.original_context_length"] = int(shape.rope.original_max_position_embeddings)
    return {"general.architecture": shape.arch} | {f"{shape.arch}.{key}": value for key, value in values.items()}


def _tokenizer(shape: Shape) -> dict[str, Any]:
    if shape.arch == "gemma3":
        return vocabulary.sentencepiece(shape.vocab)
    return vocabulary.byte_level(shape.vocab, "llama-bpe" if shape.arch == "llama" else "qwen2")


@click.command(cls=Command, help=__doc__)
@click.argument("name", type=click.Choice(list(SHAPES), case_sensitive=False))
@click.argument("path", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--format", default="Q4_K_M", help="The format of every matrix, or the mix Q4_K_M.")
@click.option("--layers", type=COUNT, help="Make this many layers, in place of the published number.")
def main(name: str, path: Path, format: str, layers: int | None) -> None:
    shape = replace(SHAPES[name], layers=layers or SHAPES[name].layers)
    write_shape(path, shape, format.upper())
    parameters = sum(map(math.prod, tensor_sizes(shape).values()))
    click.echo(f"{path}: {parameters:,} parameters, {format_bytes(path.stat().st_size)}")


if __name__ == "__main__":
    main()
