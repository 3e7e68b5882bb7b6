"""Decode speed of one stream through `infer serve`, as its client sees it, beside `infer bench`'s."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import click

from benchmarks import command
from benchmarks.processes import INFER, run
from benchmarks.report import report
from benchmarks.rounds import Spread, alternate
from infer.errors import InferError


@dataclass(frozen=True)
class Server:
    """A running `infer serve` on loopback."""

    process: subprocess.Popen[str]
    port: int

    def connect(self) -> closing[HTTPConnection]:
        return closing(HTTPConnection("127.0.0.1", self.port, timeout=600))


@contextmanager
def serving(*flags: object, environment: Mapping[str, str] | None = None) -> Iterator[Server]:
    """`infer serve` on a free port of loopback. Whatever it says once it is ready is passed on to stderr."""
    words = [INFER, "serve", "--port", "0", "--no-log-requests", *map(str, flags)]
    inherited = {name: value for name, value in os.environ.items() if name != "INFER_API_KEY"}
    with (
        subprocess.Popen(words, env={**inherited, **(environment or {})}, stderr=subprocess.PIPE, text=True) as process,
        ThreadPoolExecutor(1) as forwarder,
    ):
        assert process.stderr
        try:
            port = _port_in(process.stderr)
            forwarder.submit(sys.stderr.writelines, process.stderr)
            yield Server(process, port)
        finally:
            process.terminate()


def _port_in(lines: Iterable[str]) -> int:
    said = ""
    for line in lines:
        ready = re.match(r"serving .*:(\d+)$", line)
        if ready:
            return int(ready[1])
        said += line
    raise InferError(f"the server did not start:\n{said}")


def alone(model: Path, threads: int, tokens: int) -> float:
    sizes = "--threads", threads, "-p", 0, "-n", tokens, "-r", 1
    result = run(INFER, "bench", "-m", model, "--backend", "cpu", *sizes, "--json")
    return float(json.loads(result.output)["decode_tokens_per_s"])


def served(model: Path, threads: int, tokens: int) -> float:
    """The same work: a prompt of one token, and the second of two runs. The clock runs for the whole request."""
    body = {"prompt": [100], "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    with serving("-m", model, "--backend", "cpu", "--threads", threads) as server, server.connect() as connection:
        for _ in range(2):
            started = time.perf_counter()
            connection.request("POST", "/v1/completions", json.dumps(body))
            events = connection.getresponse().read()
            seconds = time.perf_counter() - started
    if b'"finish_reason":"length"' not in events:
        raise InferError(f"the server did not finish its reply: {events[-300:]!r}")
    return tokens / seconds


@click.command(cls=command.Command, help=__doc__)
@command.models
@command.threads
@click.option("-n", "--tokens", type=command.COUNT, default=256, help="Tokens of decode.")
@command.rounds
@command.json_path
def main(models: tuple[Path, ...], rounds: int, json_path: Path | None, **sizes: int) -> None:
    results = {}
    rows = []
    for model in models:
        runs = alternate(rounds, partial(served, model, **sizes), partial(alone, model, **sizes))
        results[model.stem] = server, bench = tuple(map(Spread.of, runs))
        speeds = {"Server, tokens/s": f"{server.median:.1f}", "infer bench, tokens/s": f"{bench.median:.1f}"}
        rows.append({"Model": model.stem, **speeds, "Speed kept": f"{server / bench:.0%}"})
    caption = "One stream of {tokens} tokens, on {threads} threads, with its client on the same machine.".format(
        **sizes
    )
    report(f"{caption} Medians of {rounds} rounds.", rows, json_path, sizes=sizes, results=results)


if __name__ == "__main__":
    main()
