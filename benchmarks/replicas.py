"""Two replicas against one, and two stages against one, on two local Ray nodes with a core each. It needs Linux."""

from __future__ import annotations

import json
import os
import random
import secrets
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click

from benchmarks import command
from benchmarks.nodes import cluster
from benchmarks.report import report
from benchmarks.rounds import Spread, alternate
from benchmarks.server import Server, serving
from infer.errors import InferError

_SYSTEM = "You keep the log of a lighthouse. Answer each entry briefly, and in the order of the watch. " * 4
_WORDS = "ship lamp fog tide rope gull north rock oil bell storm sail dawn harbour keeper wave"
_GREEDY = {"temperature": 0, "ignore_eos": True}
_TURNS = 3
_REWRITTEN = 8
"""Tokens at the end of a prompt that a template may write another way once the turn is past."""


@dataclass(frozen=True)
class Client:
    """Calls the server's JSON routes with its key."""

    server: Server
    key: str

    def call(self, path: str, **body: object) -> Any:
        with self.server.connect() as connection:
            method, data = ("POST", json.dumps(body)) if body else ("GET", None)
            connection.request(method, path, data, {"x-api-key": self.key})
            response = connection.getresponse()
            if response.status != 200:
                raise InferError(f"{path} answered {response.status}: {response.read().decode()}")
            return json.load(response)

    def requests(self) -> list[int]:
        return [replica["requests"] for replica in self.call("/v1/models/model")["replicas"]]


@dataclass(frozen=True)
class Served:
    """How the replicas coped with one mixed load."""

    tokens_per_s: float
    """New tokens, over the time of the whole load."""
    least_share: float
    """The smallest share of the requests that any replica had."""
    turns_at_their_prefix: float


@dataclass(frozen=True)
class Step:
    """The time and the network traffic of one decode step."""

    ms: float
    bytes: float
    """On loopback, with Ray's own framing."""


@contextmanager
def served(model: Path, address: str, stages: int) -> Iterator[Client]:
    key = secrets.token_hex()
    admin = "--admin", "--model-dir", model.parent, "--api-key", key
    ours = "--name", "model", "--backend", "cpu", "--threads", 1, "--ray", address, "--stages", stages
    with serving("-m", model.absolute(), *ours, *admin) as server:
        yield Client(server, key)


def mixed_load(client: Client, replicas: int, clients: int, seeds: random.Random) -> Served:
    """Each client has a chat under a shared system prompt, a completion and a score, in an order of its own."""
    client.call("/admin/models/scale", model="model", replicas=replicas)
    before = client.requests()
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        results = list(threads.map(partial(_one_client, client, seeds.random()), range(clients)))
    seconds = time.perf_counter() - started
    shares = [b - a for a, b in zip(before, client.requests(), strict=True)]
    tokens, hits = map(sum, zip(*results, strict=True))
    return Served(tokens / seconds, min(shares) / sum(shares), hits / (clients * (_TURNS - 1)))


def _one_client(client: Client, seed: float, number: int) -> tuple[int, int]:
    """Its new tokens, and how many of its later turns found the one before in the cache.

    Every load has the same sizes, and new words.
    """
    chance = random.Random(number)
    words = random.Random(seed + number)
    messages = [{"role": "system", "content": _SYSTEM}]
    tokens = hits = known = 0
    for kind in chance.sample([*["turn"] * _TURNS, "completion", "score"], _TURNS + 2):
        text = " ".join(words.choices(_WORDS.split(), k=chance.randint(16, 40)))
        options = {**_GREEDY, "max_tokens": chance.randint(12, 36)}
        if kind == "score":
            client.call("/score", prompt=text, continuations=[" yes", " no"])
        elif kind == "completion":
            tokens += client.call("/v1/completions", prompt=text, **options)["usage"]["completion_tokens"]
        else:
            messages.append({"role": "user", "content": text})
            reply = client.call("/v1/chat/completions", messages=messages, **options)
            usage = reply["usage"]
            messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"] or ""})
            hits += 0 < known - _REWRITTEN <= usage["prompt_tokens_details"]["cached_tokens"]
            tokens += usage["completion_tokens"]
            known = usage["prompt_tokens"]
    return tokens, hits


def decode_steps(model: Path, address: str, stages: int, tokens: int, rounds: int) -> list[Step]:
    """Time one request at a time, so that nothing hides a hop."""
    steps = []
    with served(model, address, stages) as client:
        for _ in range(1 + rounds):
            sent = _loopback_bytes()
            started = time.perf_counter()
            client.call("/v1/completions", prompt=[100], max_tokens=tokens, **_GREEDY)
            steps.append(Step(1e3 * (time.perf_counter() - started) / tokens, (_loopback_bytes() - sent) / tokens))
    return steps[1:]


def _loopback_bytes() -> int:
    rows = (line.partition(":") for line in Path("/proc/net/dev").read_text().splitlines())
    return next(int(counts.split()[0]) for name, _, counts in rows if name.strip() == "lo")


def _added(ours: list[Step], theirs: list[Step], field: str) -> Spread:
    return Spread.of(getattr(a, field) - getattr(b, field) for a, b in zip(ours, theirs, strict=True))


@click.command(cls=command.Command, help=__doc__)
@click.argument("model", type=command.FILE)
@click.option("-c", "--clients", type=command.COUNT, default=16, help="Clients of the mixed load, all at once.")
@click.option("-n", "--tokens", type=command.COUNT, default=128, help="Tokens of decode, for the cost of a hop.")
@command.rounds
@command.json_path
def main(model: Path, clients: int, tokens: int, rounds: int, json_path: Path | None) -> None:
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise InferError("each of two nodes needs a core, and there is one. Use a larger machine.")
    with cluster() as nodes:
        for core in cores[:2]:
            nodes.add(core=core)
        with served(model, nodes.address, 1) as client:
            load = partial(mixed_load, client, clients=clients, seeds=random.Random(0))
            one, two = alternate(rounds, partial(load, 1), partial(load, 2))
        single, staged = (decode_steps(model, nodes.address, stages, tokens, rounds) for stages in (1, 2))
    slow, fast = (Spread.of(run.tokens_per_s for run in runs) for runs in (one, two))
    figures = {
        "One replica, new tokens/s": f"{slow:.0f}",
        "Two replicas, new tokens/s": f"{fast:.0f}",
        "Two against one": f"{fast / slow:.2f}",
        "Share of the less used replica": f"{Spread.of(run.least_share for run in two):.0%}",
        "Later turns that reach their prefix": f"{Spread.of(run.turns_at_their_prefix for run in two):.0%}",
        "Decode step in one process, ms": f"{Spread.of(step.ms for step in single):.1f}",
        "Decode step in two stages, ms": f"{Spread.of(step.ms for step in staged):.1f}",
        "Added by the hop, ms": f"{_added(staged, single, 'ms'):.1f}",
        "Added by the hop, bytes per token": f"{_added(staged, single, 'bytes'):.0f}",
    }
    caption = f"{model.stem}, with {clients} clients on the same cores. Medians and ranges of {rounds} rounds."
    rows = [{"Measure": name, "Result": figure} for name, figure in figures.items()]
    report(caption, rows, json_path, one=one, two=two, whole=single, staged=staged)


if __name__ == "__main__":
    main()
