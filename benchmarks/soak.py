"""Mixed requests from many clients to a server of our own, some malformed and some hanging up.

It fails on a 5xx, on any other wrong answer, on work that is left behind, and on resident memory that keeps growing.
A model that writes text must have a chat template. Memory is measured on Linux only.

Several models, of which some may embed or rerank, become the library of a server that names none. OpenAI's,
Anthropic's and Ollama's clients then ask for them at random, and memory is measured with all of them unloaded.
"""

from __future__ import annotations

import json
import random
import re
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click

from benchmarks import command
from benchmarks.report import report
from benchmarks.server import Server, serving
from infer.errors import InferError

_WORDS = ("red", "fox", "jumps", "over", "seven", "lazy", "dogs", "été", "猫", "\n")
_NONSENSE: list[object] = [
    None,
    -1,
    1e308,
    10**30,
    True,
    "",
    "x",
    "\ud800",
    [],
    [[]],
    [None],
    [10**9],
    {},
    {"type": "x"},
]
_TOOL = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "boolean"}}}}
_FATES = {"sound": 14, "mutated": 3, "cut short": 1, "hangs up": 2}


@dataclass(frozen=True)
class Stage:
    """How things stand after part of the run, once the server is idle."""

    requests: int
    resident_mib: float


def request(rng: random.Random) -> tuple[str, dict[str, Any]]:
    text = " ".join(rng.choices(_WORDS, k=rng.randint(1, 40)))
    tokens = rng.randint(1, 24)
    messages = [{"role": "user", "content": text}]
    sampled = {"stream": rng.random() < 0.5, "temperature": rng.choice([0, 1]), "seed": rng.randrange(100)}
    chat = {**sampled, "messages": messages, "max_tokens": tokens}
    requests: list[tuple[str, dict[str, Any]]] = [
        ("/v1/chat/completions", chat | {"n": rng.randint(1, 3), "stop": ["x"]}),
        ("/v1/chat/completions", chat | {"response_format": {"type": "json_object"}}),
        (
            "/v1/chat/completions",
            chat | {"tools": [{"type": "function", "function": _TOOL}], "tool_choice": "required"},
        ),
        ("/v1/completions", sampled | {"prompt": [text, "a"], "max_tokens": tokens, "echo": True, "logprobs": 2}),
        ("/v1/responses", sampled | {"input": messages, "max_output_tokens": tokens}),
        ("/v1/messages", chat | {"system": "Be brief."}),
        ("/score", {"prompt": text, "continuations": [" yes", " no"]}),
        ("/tokenize", {"messages": messages}),
    ]
    return rng.choice(requests)


def mutated(value: Any, rng: random.Random) -> Any:
    """A copy with nonsense in one place, at any depth."""
    if not isinstance(value, dict | list) or rng.random() < 0.2:
        return rng.choice(_NONSENSE)
    copy: Any = value.copy()
    place = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[place] = mutated(copy[place], rng)
    return copy


def visit(server: Server, seed: int) -> str:
    """Make one request, and say how it went. What should never happen is in capitals."""
    rng = random.Random(seed)
    path, body = request(rng)
    (fate,) = rng.choices(list(_FATES), list(_FATES.values()))
    if fate == "hangs up":
        body |= {name: 1000 for name in ("max_tokens", "max_output_tokens") if name in body}
    data = json.dumps(mutated(body, rng) if fate == "mutated" else body)
    with server.connect() as connection:
        connection.request("POST", path, data[: len(data) // 2] if fate == "cut short" else data)
        if fate == "hangs up":
            time.sleep(rng.uniform(0, 0.1))
            return fate
        response = connection.getresponse()
        answer = response.read()
    has_error = re.search(rb'"error":\{', answer) is not None
    allowed = {"sound": (200,), "cut short": (400,), "mutated": (200, 400, 413)}[fate]
    if response.status not in allowed or has_error != (response.status != 200):
        return f"WRONG: {path} with {data} gave {response.status}, {answer[-300:]!r}"
    return f"{fate}: {response.status}"


def idle_memory(server: Server) -> float:
    """Resident MiB, once nothing is running or waiting."""
    for _ in range(600):
        with server.connect() as connection:
            connection.request("GET", "/metrics")
            metrics = connection.getresponse().read().decode()
        failed = re.search(r'^infer_requests_total.*status="5.*', metrics, re.MULTILINE)
        if failed:
            raise InferError(f"the server has counted a failure: {failed[0]}")
        if not re.search(r"^infer_(running|waiting)\S* [1-9]", metrics, re.MULTILINE):
            resident = re.search(r"^process_resident_memory_bytes (\S+)", metrics, re.MULTILINE)
            return float(resident[1]) / 2**20 if resident else 0.0
        time.sleep(0.05)
    raise InferError("the server is still at work, though all of its clients have gone.")


def soak(server: Server, requests: int, clients: int, stages: int) -> tuple[Counter[str], list[Stage]]:
    return in_stages(partial(visit, server), partial(idle_memory, server), requests, clients, stages)


def soak_library(server: Server, requests: int, clients: int, stages: int) -> tuple[Counter[str], list[Stage]]:
    from benchmarks.soak_library import Clients

    def empty_memory() -> float:
        idle_memory(server)
        official.unload_all()
        return idle_memory(server)

    with closing(Clients(server)) as official:
        if official.all_are_loaded():
            raise InferError("all of the models fit, so none would make room. Give a lower --memory-limit.")
        return in_stages(official.visit, empty_memory, requests, clients, stages)


def in_stages(
    make_request: Callable[[int], str], measure: Callable[[], float], requests: int, clients: int, stages: int
) -> tuple[Counter[str], list[Stage]]:
    outcomes = Counter[str]()
    history: list[Stage] = []
    with ThreadPoolExecutor(clients) as pool:
        for stage in range(stages):
            seeds = range(requests * stage // stages, requests * (stage + 1) // stages)
            outcomes.update(pool.map(make_request, seeds))
            history.append(Stage(seeds.stop, measure()))
    return outcomes, history


@click.command(cls=command.Command, help=__doc__)
@click.argument("models", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--requests", type=command.COUNT, default=2000, help="In all.")
@click.option("--clients", type=command.COUNT, default=32, help="Requests at once.")
@click.option("--prefix-cache", default="8MiB", help="Small enough to be full early, so that later growth is a leak.")
@click.option("--memory-limit", help="The server's. Several models need one that they do not all fit in.")
@click.option("--growth", default=5.0, help="The percentage by which memory may grow in the second half.")
@command.threads
@command.json_path
def main(
    models: tuple[Path, ...],
    requests: int,
    clients: int,
    prefix_cache: str,
    memory_limit: str | None,
    growth: float,
    threads: int,
    json_path: Path | None,
) -> None:
    limit = ["--memory-limit", memory_limit] if memory_limit else []
    flags = ["--backend", "cpu", "--threads", threads, "--prefix-cache", prefix_cache, *limit]
    flags += ["--response-store", "256KiB"]  # It too should be full early.
    if len(models) == 1:
        with serving("-m", *models, *flags) as server:
            outcomes, history = soak(server, requests, clients, stages=8)
    else:
        from benchmarks.soak_library import serving_library

        with serving_library(models, *flags) as server:
            outcomes, history = soak_library(server, requests, clients, stages=8)
    rows = [{"Requests": str(stage.requests), "Resident, MiB": f"{stage.resident_mib:.1f}"} for stage in history]
    caption = "\n".join(f"{count:6} {outcome}" for outcome, count in sorted(outcomes.items()))
    report(
        f"{requests} requests from {clients} clients:\n{caption}", rows, json_path, outcomes=outcomes, history=history
    )
    if any(outcome.startswith("WRONG") for outcome in outcomes):
        raise InferError("some answers were wrong.")
    if history[-1].resident_mib > history[3].resident_mib * (1 + growth / 100):
        raise InferError(f"resident memory grew by more than {growth}% in the second half.")


if __name__ == "__main__":
    main()
