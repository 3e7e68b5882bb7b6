from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from infer.cli.choice import ModelChoice, model_flags
from infer.cli.flags import json_flag
from infer.cli.help import Command
from infer.cli.output import progress, show, show_json
from infer.cli.prompt import name_of, read_text
from infer.errors import UsageError

if TYPE_CHECKING:
    from infer.checkpoints.imatrix import ImportanceMatrix
    from infer.text import Tokenizer
    from infer.tools.quantize.runner import Runner
    from infer.tracing import TracedModel


@click.command(cls=Command)
@click.argument("sources", nargs=-1, metavar="[FILE]...")
@model_flags
@click.option("-f", "--file", "files", metavar="FILE", multiple=True, help="Another file of text; - is stdin.")
@click.option("-o", "--output", metavar="FILE", required=True, help="The GGUF file to write, such as imatrix.gguf.")
@click.option("--chunks", type=click.IntRange(1), metavar="N", help="Most chunks to read. Default: the whole text.")
@click.option("--chunk-size", type=click.IntRange(2), metavar="N", help="Tokens read together. Default: 512.")
@json_flag
def imatrix(
    *,
    sources: tuple[str, ...],
    files: tuple[str, ...],
    choice: ModelChoice,
    output: str,
    chunks: int | None,
    chunk_size: int | None,
    as_json: bool,
) -> None:
    """Compute an importance matrix from text files.

    `infer quantize --imatrix` and llama-quantize both read it.
    """
    from infer.checkpoints.imatrix import write_imatrix
    from infer.cli.model_files import protect_inputs
    from infer.model.quantize.at_load import converted
    from infer.model.quantize.conversion import as_gguf
    from infer.placement.devices import first_device
    from infer.preset_search import resolve_settings
    from infer.text import read_tokenizer
    from infer.tools.quantize.runner import Runner
    from infer.tracing import trace
    from infer.user_files import replacing

    names = (*sources, *files)
    if not names:
        raise UsageError("there is no text. Name a file, or - for stdin.")
    text = calibration_text(names)
    plugins = choice.plugins
    settings = resolve_settings(plugins, choice.preset, choice.settings)
    if settings.lora:
        raise UsageError("an importance matrix is of a model's own weights, without an adapter. Leave out --lora.")
    runner = Runner(plugins, first_device(plugins, choice.backend, settings), settings)
    with choice.opening() as source:
        model = trace(plugins, source, choice.arch)
    protect_inputs(choice, [output])
    tokenizer = read_tokenizer(model.checkpoint, plugins.dialects.all)
    if model.checkpoint.convention == "hf":
        model = as_gguf(plugins, model)
    if settings.quantize:
        model = converted(plugins, model, settings.quantize, settings.threads)
    with replacing(output) as file:  # It is opened first, so that a bad path is found before the long run.
        result = calibrate(runner, model, tokenizer, text, names, chunks=chunks, chunk_size=chunk_size)
        write_imatrix(file, result, plugins.formats["F32"])
    if as_json:
        sizes = {"entries": len(result.entries), "chunks": result.chunk_count, "chunk_size": result.chunk_size}
        show_json({"path": output, **sizes})
    else:
        show(
            f"{output}: {len(result.entries)} matrices, from {result.chunk_count} chunks of {result.chunk_size} tokens"
        )


def calibration_text(files: Sequence[str]) -> str:
    text = "\n\n".join(filter(None, map(read_text, files)))
    if not text.strip():
        raise UsageError(f"{name_of(files[0])} has no text to compute an importance matrix from. Give another.")
    return text


def calibrate(
    runner: Runner,
    model: TracedModel,
    tokenizer: Tokenizer,
    text: str,
    files: Sequence[str],
    *,
    chunks: int | None = None,
    chunk_size: int | None = None,
) -> ImportanceMatrix:
    """Compute an importance matrix, and show its progress. It names the text's files without their folders."""
    from infer.tools.quantize.calibration import chunks_of, compute_imatrix

    texts = chunks_of(runner, model, tokenizer, text, chunk_size, chunks)
    datasets = [os.fsencode(Path(name_of(file)).name).decode(errors="replace") for file in files]
    with progress("chunks", len(texts)) as advance:
        return compute_imatrix(runner, model, texts, datasets, advance)
