"""Replies whose tokens a GPU draws: what is read back, and that the way in which steps are taken changes none."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

import infer
from backends import engine_of, logits_in_steps
from devices import usable
from infer.engine import multi_step
from infer.engine.generation import Generation
from infer.engine.logits_processor import LogitsEdit, LogitsEdits, LogitsProcessor
from infer.engine.options import Options
from infer.engine.speculation import Speculator
from infer.runtime.program import Program
from infer.text.reply import Reader
from oclgrind import under_oclgrind
from oracle_cases import MODELS
from sameness import Script

SAMPLED = {"temperature": 1.5, "top_p": 0.95, "seed": 3, "frequency_penalty": 0.3}


@pytest.fixture(scope="module")
def loaded():
    path = MODELS / "llama/model.gguf"
    limit = {"memory_limit": "1GiB"}  # As each model has in a server of several.
    with usable("vulkan"), infer.load(path, "vulkan", preset="deterministic", prefill_chunk=64, **limit) as model:
        yield model


@pytest.fixture
def model(loaded, monkeypatch):
    monkeypatch.setattr(multi_step, "SECONDS", 1e9)
    monkeypatch.setattr(loaded._batcher, "speculator", None)
    return loaded


@pytest.fixture
def events(monkeypatch):
    """What happens, in order: the rows and steps of each multi-step decode, logits that are read, and text."""
    log = []
    start, read, push = Program.start_multi_step, Program.read, Reader.push

    def started(program, body, head, steps):
        log.append(("queued", int(head[0]), steps))
        return start(program, body, head, steps)

    def was_read(program, activation, rows):
        log.extend([("logits", rows)] if activation is program.graph.result else [])
        return read(program, activation, rows)

    monkeypatch.setattr(Program, "start_multi_step", started)
    monkeypatch.setattr(Program, "read", was_read)
    monkeypatch.setattr(Reader, "push", lambda reader, token: log.append(("text",)) or push(reader, token))
    return log


def of_kind(events, kind):
    return [event[1:] for event in events if event[0] == kind]


def test_64_streams_share_queued_steps_and_get_the_replies_that_they_would_alone(model, events):
    options = {"max_tokens": 4, "ignore_eos": True, **SAMPLED}
    replies = model.generate_batch([[5 + n] for n in range(64)], **options)
    assert (of_kind(events, "queued"), of_kind(events, "logits")) == ([(64, 3)], [])
    assert [model.generate([5 + n], **options) for n in (0, 63)] == [replies[0], replies[63]]


def test_only_the_rows_that_need_their_logits_are_read_back(model, events):
    given = [SAMPLED, SAMPLED | {"logprobs": 1}, {}]
    jobs = [Generation([5], Options(max_tokens=3, **options), 64) for options in given]
    model._batcher.finish(jobs)
    assert of_kind(events, "logits") == [(1,)] * 3
    assert jobs[0].tokens == jobs[1].tokens != jobs[2].tokens  # The host draws the second's, in float64.


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_a_grammar_is_applied_on_the_device_and_drafts_do_not_change_its_reply(model, events, temperature):
    options = {"regex": "[a-m]{9}[0-9]", **SAMPLED, "temperature": temperature}
    plain = model.generate([5], **options)
    model._batcher.speculator = Speculator(Script([5, *plain.token_ids], "R"))
    assert model.generate([5], **options) == plain
    assert re.fullmatch(options["regex"], plain.text) and not of_kind(events, "logits")
    assert model._batcher.speculator.drafted
    assert model.generate([5], **options, logprobs=0).token_ids == plain.token_ids


def test_queued_steps_are_taken_again_from_where_a_mask_begins(model, events):
    def reply(**options):
        accepted = []
        only_nine = np.arange(engine_of(model).width) == 9
        constraint = SimpleNamespace(accept=accepted.append, allowed=lambda: only_nine if len(accepted) == 4 else None)
        job = Generation([5], Options(max_tokens=8, **SAMPLED, **options), 64, constraint=constraint)
        model._batcher.finish([job])
        return job.completion().token_ids

    tokens = reply()
    assert (tokens[4], of_kind(events, "queued")) == (9, [(1, 7), (1, 3)])
    assert tokens == reply(logprobs=0)


def test_the_next_steps_are_queued_before_the_last_ones_become_text(model, events, monkeypatch):
    monkeypatch.setattr(multi_step, "MAX_DECODE_STEPS", 3)
    model.generate([5], max_tokens=7, ignore_eos=True, **SAMPLED)
    assert [event[0] for event in events] == ["text", "queued", "queued", *["text"] * 6]


@pytest.mark.parametrize("seconds", [0, 1e9])
def test_a_step_that_was_left_running_keeps_its_results_when_the_engine_is_used_meanwhile(model, monkeypatch, seconds):
    monkeypatch.setattr(multi_step, "SECONDS", seconds)
    monkeypatch.setattr(multi_step, "MAX_DECODE_STEPS", 2)
    options = {"max_tokens": 8, "ignore_eos": True, **SAMPLED}
    stream = model.stream([5], **options)
    left_running = 0
    for _ in stream.deltas:
        left_running += bool(model._batcher.scheduler.in_flight)
        logits_in_steps(model, [7], first=1)
    assert left_running and stream.completion == model.generate([5], **options)


def test_only_deterministic_sampling_under_a_mask_keeps_a_draft_from_the_host():
    constraint = SimpleNamespace(allowed=lambda: np.ones(9, bool))
    job = Generation([5], Options(temperature=1), 64, constraint=constraint)
    job.draft = [1, 2]
    assert [len(job.sampling_requests(deterministic=each)) for each in (False, True)] == [0, 3]


def test_a_draft_ends_where_a_logits_processor_does():
    edits = LogitsEdits()
    edits.start(LogitsProcessor("early", lambda reply: LogitsEdit(apply=lambda *_: None, until=6)), None)
    jobs = [Generation([5] * length, Options(), 64, edits=edits) for length in (3, 6)]
    assert [job.max_draft for job in jobs] == [2, 57]  # The first draws at lengths 3, 4 and 5.


UNDER_OCLGRIND = """
import infer
from infer.conformance import Suite
from infer.engine import multi_step
from oracle_cases import MODELS

cell = Suite().cell("opencl", "pick")
assert cell.status == "pass", cell.detail
multi_step.SECONDS = 1e9
with infer.load(MODELS / "llama/model.gguf", "opencl", prefill_chunk=2) as model:
    model.generate_batch([[5], [6]], max_tokens=4, ignore_eos=True, temperature=1, top_p=0.9, repetition_penalty=0.1)
"""


@pytest.mark.thorough
def test_sampling_and_queued_steps_have_no_race_or_stray_access(tmp_path):
    assert under_oclgrind(UNDER_OCLGRIND, tmp_path) == ""
