"""Writes a GGUF file of random weights in the shape of a published model, for both infer and llama.cpp to run."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

from benchmarks import vocabulary
from benchmarks.command import COUNT, Command
from benchmarks.mix import format_of
from benchmarks.published import SHAPES, Shape
from infer.architecture import Name
from infer.checkpoints import Checkpoint, StoredTensor
from infer.checkpoints.gguf_writer import write_to
from infer.checkpoints.views import by_rows, computed
from infer.errors import UsageError, format_bytes
from infer.formats import Format
from infer.graph.ir import Graph
from infer.plugins import Plugins
from infer.synthetic import random_weights
from infer.tracing import members
from infer.user_files import replacing

_SLAB = 2**24
"""Most weights drawn at a time, which bounds the memory that a large table takes."""
_ROTATED = re.compile(r"(blk\.\d+\.(attn_(qkv|gate|q|k|v|output)|ssm_out|ffn_(gate|up|down))|output)\.weight")


def write_shape(path: Path, shape: Shape, format: str, hadamard: int | None = None, *, quick: bool = False) -> None:
    """`format` is that of every matrix, or a mix. `hadamard` is the block size of Bonsai's transform.

    A `quick` file has no tokenizer, and its layers have the same weights as each other. It is as good for timing.
    """
    plugins = Plugins()
    rng = np.random.default_rng(0)
    f32 = plugins.formats["F32"]
    tensors = []
    found = _tensors(shape)
    draws: dict[object, Callable[[], NDArray[np.uint8]]] = {}
    for name, (listed, size) in found.items():
        gain = _gain(name, shape)
        if listed.is_constant:
            tensors.append(_lazy(name, size, f32, partial(np.full, size, gain * listed.typical, np.float32)))
        else:
            chosen = plugins.formats[format_of(format, name, size[-1], found.keys())]
            draw: Callable[[], NDArray[np.uint8]] = partial(_matrix, chosen, math.prod(size[:-1]), size[-1], gain, rng)
            if quick and name.startswith("blk."):
                draw = draws.setdefault((name.split(".")[2], size, chosen), cache(draw))
            tensors.append(_lazy(name, size, chosen, draw))
    divisors = shape.rope.gguf_divisors(shape.head_dim)
    if (divisors != 1).any():  # GGUF carries some kinds of scaling as a tensor, with a divisor for each pair.
        tensors.append(_lazy("rope_freqs.weight", divisors.shape, f32, lambda: divisors))
    rotation = _rotation(shape, hadamard, rng) if hadamard else {}
    tokenizer = {} if quick else _tokenizer(shape)
    with replacing(path) as file:
        write_to(file, _config(shape) | tokenizer | rotation, tensors, advance=lambda count: None)


def tensor_sizes(shape: Shape) -> dict[str, tuple[int, ...]]:
    """Every parameter, under its name in GGUF."""
    return {name: size for name, (_, size) in _tensors(shape).items()}


def graph_of(shape: Shape, format: str) -> Graph:
    """The forward over the tensors that `write_shape` would write. Matrices have no bytes, and constants are zeros."""
    formats = Plugins().formats
    names = _tensors(shape).keys()

    def empty(name: str, listed: Name, size: tuple[int, ...]) -> StoredTensor:
        if listed.is_constant:
            return StoredTensor(name, size, formats["F32"], bytes(4 * math.prod(size)))
        return StoredTensor(name, size, formats[format_of(format, name, size[-1], names)], b"")

    return _trace(shape, empty)


def _tensors(shape: Shape) -> dict[str, tuple[Name, tuple[int, ...]]]:
    """What the architecture's forward asks for."""
    f32 = Plugins().formats["F32"]
    found = {}

    def note(name: str, listed: Name, size: tuple[int, ...]) -> StoredTensor:
        found[name] = listed, size
        return StoredTensor(name, size, f32, b"")

    _trace(shape, note)
    return found


def _trace(shape: Shape, invent: Callable[[str, Name, tuple[int, ...]], StoredTensor]) -> Graph:
    plugins = Plugins()
    (architecture,) = members(plugins, plugins.architectures[shape.arch])
    checkpoint = Checkpoint(Path(shape.arch), "gguf", shape.arch, _config(shape), {})
    implied = {"vocab": shape.vocab, "tied": shape.tied, **shape.implied}
    config = architecture.config.read(checkpoint).model_copy(update=implied)
    return architecture.trace(checkpoint, config, invent=invent)


def _gain(name: str, shape: Shape) -> float:
    """A token's own row stays a good part of the residual stream, as in a trained model.

    Otherwise every token comes to look alike and picks the same experts, and the layers amplify each other's rounding.
    """
    if name == "token_embd.weight":
        return math.sqrt(shape.width)
    if shape.tied and name in ("output_norm.weight", "token_embd_norm.weight"):
        return 1 / math.sqrt(shape.width)
    return 1 / math.sqrt(shape.layers) if re.search(r"attn_output|ffn_down|ssm_out|out_proj", name) else 1.0


def _lazy(name: str, size: tuple[int, ...], format: Format, produce: Callable[[], NDArray[Any]]) -> StoredTensor:
    """A tensor that is produced when its first row is read, and leaves memory after its last."""
    produced = computed(StoredTensor(name, size, format, b""), size, lambda: produce().ravel().view(np.uint8))

    def fill(first: int, stop: int, out: NDArray[np.uint8]) -> None:
        row_bytes = out.shape[1]
        out[:] = produced.data.reshape(-1, row_bytes)[first:stop]
        produced.evict(stop=stop * row_bytes)

    return by_rows(produced, format, fill)


def _matrix(format: Format, rows: int, columns: int, gain: float, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Scaled so that a product is about `gain` times as large as its input."""
    data = np.empty((rows, format.size_of((columns,))), np.uint8)
    for slab in np.array_split(data, math.ceil(rows * columns / _SLAB)):
        slab[:] = random_weights(format, (len(slab), columns), gain * columns**-0.5, rng).reshape(slab.shape)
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
    values |= {key: _listed(v) if isinstance(v, list) else v for key, v in shape.keys.items()}
    if shape.rope.mrope_section:
        values["rope.dimension_count"] = shape.rope.dimensions
        values["rope.dimension_sections"] = np.array(shape.rope.mrope_section, np.int32)
    if shape.rope.rope_type == "yarn":
        values["rope.scaling.type"] = "yarn"
        values["rope.scaling.factor"] = shape.rope.factor
        values["rope.scaling.original_context_length"] = int(shape.rope.original_max_position_embeddings)
    return {"general.architecture": shape.arch} | {f"{shape.arch}.{key}": value for key, value in values.items()}


def _listed(values: list[int]) -> NDArray[Any]:
    return np.array(values, bool if isinstance(values[0], bool) else np.int32)


def _rotation(shape: Shape, block: int, rng: np.random.Generator) -> dict[str, Any]:
    """The keys that have a matrix's input transformed. Random weights are as good in one basis as in another."""
    inputs = {name: size[-1] for name, size in tensor_sizes(shape).items() if _ROTATED.fullmatch(name)}
    widths = sorted(set(inputs.values()))
    if block.bit_count() != 1 or any(width % block for width in widths):
        raise UsageError(f"--hadamard is {block}. Give a power of two that divides each of the widths {widths}.")
    values = {
        "version": 2 if shape.tied else 1,
        "tied_output": shape.tied,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "block_size": block,
        "sign_mode": "explicit",
        "sign_widths": widths,
        "sign_values": rng.choice(np.array([-1, 1], np.int32), sum(widths)),
        "weight_names": list(inputs),
        "inverse_weight_names": ["token_embd.weight"],
        "gdn_v_grouped": "ssm.group_count" in shape.keys,
    }
    return {f"prism.hadamard.{key}": value for key, value in values.items()}


def _tokenizer(shape: Shape) -> dict[str, Any]:
    if shape.arch.startswith("gemma"):
        return vocabulary.sentencepiece(shape.vocab)
    return vocabulary.byte_level(shape.vocab, "llama-bpe" if shape.arch == "llama" else "qwen2")


@click.command(cls=Command, help=__doc__)
@click.argument("name", type=click.Choice(list(SHAPES), case_sensitive=False))
@click.argument("path", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--format", default="Q4_K_M", help="The format of every matrix, or the mix Q4_K_M or MXFP4_MOE.")
@click.option("--layers", type=COUNT, help="Make this many layers, in place of the published number.")
@click.option("--hadamard", type=COUNT, help="Add Bonsai 2's transform, in blocks of this size. The 27B's is 1024.")
def main(name: str, path: Path, format: str, layers: int | None, hadamard: int | None) -> None:
    shape = SHAPES[name].cut(layers or SHAPES[name].layers)
    write_shape(path, shape, format.upper(), hadamard)
    parameters = sum(map(math.prod, tensor_sizes(shape).values()))
    click.echo(f"{path}: {parameters:,} parameters, {format_bytes(path.stat().st_size)}")


if __name__ == "__main__":
    main()
