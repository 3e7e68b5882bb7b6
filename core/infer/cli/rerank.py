"""`infer rerank`."""

from __future__ import annotations

import click

from infer.cli.choice import ModelChoice, model_flags
from infer.cli.embed import gather_texts, pooling_flags
from infer.cli.flags import json_flag
from infer.cli.help import Command
from infer.cli.output import show, show_json


@click.command(cls=Command)
@click.argument("query")
@click.argument("documents", nargs=-1, metavar="[DOCUMENT]...")
@model_flags
@click.option("-f", "--file", "files", metavar="FILE", multiple=True, help="Each line is a document; - is stdin.")
@click.option("--top-n", type=click.IntRange(1), metavar="N", help="Show only the best N documents.")
@pooling_flags
@json_flag
def rerank(
    *,
    query: str,
    documents: tuple[str, ...],
    choice: ModelChoice,
    files: tuple[str, ...],
    top_n: int | None,
    truncate: bool,
    prompt_name: str | None,
    prompt: str | None,
    as_json: bool,
) -> None:
    """Sort documents by how well they answer a query.

    Each further argument is a document, and so is each line of the files, or of stdin, that is not blank. They are
    printed from the best down, each after its raw score and a tab. --json prints one list of {index, score, document},
    where the index counts the documents from 0.
    """
    from infer.model.pooling_inputs import PoolingRequest

    texts, places = gather_texts(documents, files, "rerank")
    request = PoolingRequest(texts, places, query, truncate=truncate, prompt_name=prompt_name, prompt=prompt)
    with choice.load()[0] as model:
        scores = model.run_pooling(list(model.pooling_inputs(request)))[:, 0]
    best = sorted(range(len(texts)), key=lambda index: -scores[index])[:top_n]
    if as_json:
        show_json([{"index": index, "score": float(str(scores[index])), "document": texts[index]} for index in best])
        return
    for index in best:
        show(f"{scores[index]:.4f}\t{' '.join(texts[index].splitlines())}")
