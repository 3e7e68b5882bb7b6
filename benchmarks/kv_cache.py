"""What each type of KV cache takes in memory, and how far it moves predictions from float32's on real text."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click

import infer
from benchmarks import command
from benchmarks.accuracy import PROSE, mean_kl, our_logits
from benchmarks.report import report
from infer.graph.ir import KvCache, inputs_of
from infer.plugins import Plugins
from infer.tensor import Pages
from infer.tracing import trace


@dataclass(frozen=True)
class Result:
    """The size and the mean KL divergence of one type of cache on one model."""

    model: str
    tokens: int
    kv_dtype: str
    token_bytes: int
    kl: float

    def row(self) -> dict[str, str]:
        return {
            "Model": self.model,
            "Tokens": str(self.tokens),
            "KvCache": self.kv_dtype,
            "Bytes a token": str(self.token_bytes),
            "Mean KL": f"{self.kl:.1e}",
        }


def measure(model: Path, tokens: int, threads: int) -> Iterator[Result]:
    ids = infer.load_tokenizer(model).encode(PROSE, add_special_tokens=True)[:tokens]
    caches = inputs_of(trace(Plugins(), model, None).graph.nodes, KvCache)
    exact = our_logits(model, ids, threads, "exact")
    for kv_dtype in ("f16", "q8", "q4"):
        token_bytes = sum(Pages.of(kv_dtype, cache.width, cache.head_dim).token.itemsize for cache in caches)
        kl = mean_kl(exact, our_logits(model, ids, threads, "exact", kv_dtype))
        yield Result(model.stem, len(ids), kv_dtype, token_bytes, kl)


@click.command(cls=command.Command, help=__doc__)
@command.models
@click.option("-n", "--tokens", type=command.COUNT, default=1024, help="Most tokens to read.")
@command.threads
@command.json_path
def main(models: tuple[Path, ...], tokens: int, threads: int, json_path: Path | None) -> None:
    results = [result for model in models for result in measure(model, tokens, threads)]
    caption = "Mean KL divergence from the logits of the `exact` preset, in nats, with only the cache changed."
    report(caption, [result.row() for result in results], json_path, results=results)


if __name__ == "__main__":
    main()
