"""Speculation on models with random weights, which say nothing about acceptance. A script decides it instead."""

from __future__ import annotations

import random
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import infer
from infer.architecture import Name
from infer.checkpoints import StoredTensor
from infer.checkpoints.gguf_writer import write_to
from infer.config import keys_under
from infer.conformance.heads import run_step
from infer.engine.draft_head import DraftHead, HeadSpeculator
from infer.engine.draft_policy import Acceptance, RoundTimes
from infer.engine.job import Job
from infer.engine.scheduler import ScheduledChunk
from infer.graph.draft_log import LOGGED_TOKENS
from infer.plugins import Plugins
from infer.synthetic import random_weights
from infer.tracing import find_head, trace

DEPTH = 128
_STEPS = 8


class Script:
    """Makes guesses that are each right with some probability, from a text that is known beforehand."""

    def __init__(self, tokens: Sequence[int], rate: float) -> None:
        self._tokens = tokens
        self._rate = rate
        self._rng = random.Random(0)

    def propose(self, requests: Sequence[tuple[Job, int]]) -> list[list[int]]:
        truths = (self._tokens[len(job.tokens) :][:count] for job, count in requests)
        return [[token ^ (self._rng.random() >= self._rate) for token in truth] for truth in truths]


class ScriptedHead(DraftHead):
    """A head that does all its work, and whose guesses a script then replaces."""

    def __init__(self, head: DraftHead, script: Script) -> None:
        super().__init__(head.program)
        self._script = script

    def fill(self, jobs: Sequence[Job]) -> None:
        super().fill(jobs)
        for job, draft in zip(jobs, self._script.propose([(job, len(job.draft)) for job in jobs]), strict=True):
            job.draft = draft


class FreeDrafts:
    """A script's drafts for one stream, at no cost, and as long as a head's policy would make them."""

    def __init__(self, script: Script) -> None:
        self.drafted = self.accepted = 0
        self._script = script
        self._acceptance = Acceptance()
        self._times = RoundTimes()

    def draft(self, jobs: Sequence[Job]) -> bool:
        length = self._times.choose(self._acceptance, LOGGED_TOKENS)
        for job in jobs:
            if job.table and job.table.length == len(job.tokens) - 1:
                (job.draft,) = self._script.propose([(job, min(length, job.max_draft))])
        return True

    def complete(self, chunks: Sequence[ScheduledChunk]) -> None:
        """Its drafts are never blank."""

    def record_outcome(self, job: Job, accepted: int) -> None:
        self.drafted += len(job.draft)
        self.accepted += accepted
        self._acceptance.record(len(job.draft), accepted)

    def record_round(self, jobs: Sequence[Job], length: int, seconds: float, steps: int) -> None:
        self._times.record(length, seconds / steps)
        if not length:
            self._acceptance.record(0, 0)


def follow(model: infer.Model, script: Script) -> None:
    """From now on, the model's drafts are the script's. They cost what its head takes, or nothing if it has none."""
    speculator = model._batcher.speculator
    if isinstance(speculator, HeadSpeculator):
        model._batcher.speculator = HeadSpeculator(ScriptedHead(speculator.head, script), is_batch_invariant=True)
    else:
        model._batcher.speculator = FreeDrafts(script)


def step_seconds(model: infer.Model, drafted: int) -> float:
    """The time of a step that has one token and a draft. All of the last draft was accepted, and is applied in it."""
    engine = model._engine
    tokens: list[int] = np.random.default_rng(0).integers(0, engine.width, DEPTH + 4 * _STEPS + 4).tolist()
    times = []
    with engine.sequence() as table:
        run_step(engine, table, tokens[:DEPTH])
        for _ in range(_STEPS + 1):
            started = time.perf_counter()
            run_step(engine, table, tokens[table.length :][: 1 + drafted], drafted, drafted)
            times.append(time.perf_counter() - started)
    return float(np.median(times[1:]))


def drafter_for(path: Path, scratch: Path) -> str:
    """The `speculate` for a model: its own head, or a random one if its files may hold one, or else `ngram`."""
    plugins = Plugins()
    model = trace(plugins, path, None)
    head = model.architecture.multi_token_head
    if find_head(plugins, path, model, other_repos=False):
        return "mtp"
    if head is None or head.name or model.checkpoint.convention != "gguf":
        return "ngram"

    prefix = f"{model.architecture.name}."
    keys = keys_under(model.checkpoint, prefix) | model.config.to_gguf()
    metadata = {prefix + key: value for key, value in (keys | head.gguf_keys(keys)).items()}
    metadata["general.architecture"] = model.architecture.name
    formats = {name.split(".")[-2]: tensor.format for name, tensor in model.checkpoint.tensors.items()}
    rng = np.random.default_rng(0)
    tensors = []

    def invent(name: str, listed: Name, shape: tuple[int, ...]) -> StoredTensor:
        if listed.is_constant:
            tensors.append(StoredTensor(name, shape, plugins.formats["F32"], np.ones(shape, "<f4").tobytes()))
        else:
            format = formats.get(name.split(".")[-2], formats["attn_output"])
            data = random_weights(format, shape, shape[-1] ** -0.5, rng).tobytes()
            tensors.append(StoredTensor(name, shape, format, data))
        return tensors[-1]

    empty = replace(model.checkpoint, metadata=metadata, tensors={})
    head.drafting_for(model.architecture, model.graph).trace(empty, head.config.read(empty), invent=invent)
    file = scratch / f"mtp-{path.name}"
    with file.open("wb") as stream:
        write_to(stream, metadata, tensors, advance=lambda count: None)
    return str(file)
