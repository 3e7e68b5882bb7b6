"""Times one long prompt through `generate`, and the decode after it. It prints both speeds as JSON."""

from __future__ import annotations

import json
import time
from pathlib import Path

import click

import infer
from benchmarks import command


@click.command(cls=command.Command, help=__doc__)
@click.argument("path", type=command.FILE)
@click.argument("threads", type=command.COUNT)
@click.argument("prompt", type=command.COUNT)
@click.argument("tokens", type=command.COUNT)
def main(path: Path, threads: int, prompt: int, tokens: int) -> None:
    with infer.load(path, "cpu", threads=threads, kv_dtype="f16", speculate="off") as model:

        def seconds(ids: list[int], count: int) -> tuple[float, int]:
            started = time.perf_counter()
            usage = model.generate(ids, max_tokens=count, temperature=0, ignore_eos=True).usage
            return time.perf_counter() - started, usage.cached_tokens

        seconds([1] * 64, 8)
        ids = [2 + n % 997 for n in range(prompt)]
        prefill, _ = seconds(ids, 1)
        # The prefix cache holds the whole prompt, so one more token starts the decode at that depth.
        decode, cached = seconds([*ids, 1], tokens)
    if cached < prompt:
        raise infer.InferError(f"only {cached} of the prompt's {prompt} tokens were cached. Use a multiple of 256.")
    click.echo(json.dumps({"prefill": prompt / prefill, "decode": tokens / decode}))


if __name__ == "__main__":
    main()
