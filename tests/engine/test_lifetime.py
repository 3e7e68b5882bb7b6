"""Threads, streams that are left unfinished, and what is given back."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import infer
from backends import BACKENDS, engine_of
from infer.buffers import PoolError
from random_models import random_ids, write_model

LETTERS = {"logit_bias": dict.fromkeys(range(97, 123), 100)}
"""Every token is then a piece of text, and none ends the reply."""


def test_threads_that_call_at_once_get_their_own_replies(gemma_file):
    def call(index):
        ids = random_ids(5 + 23 * index, seed=index)
        if index % 3 == 0:
            return model.logits(ids).tobytes()
        return model.generate(ids, max_tokens=40, temperature=index % 2, seed=index, **LETTERS)

    with infer.load(gemma_file, "cpu", prefill_chunk=32) as model, ThreadPoolExecutor(6) as workers:
        assert list(workers.map(call, range(12))) == list(map(call, range(12)))


def test_streams_on_one_thread_can_take_turns(model):
    prompts = [random_ids(60, seed=seed) for seed in range(3)]
    turns = list(zip(*(model.stream(ids, max_tokens=30, **LETTERS) for ids in prompts), strict=True))
    texts = ["".join(pieces) for pieces in zip(*turns, strict=True)]
    assert texts == [model.generate(ids, max_tokens=30, **LETTERS).text for ids in prompts]


@pytest.mark.parametrize("ending", ["dropped", "closed"])
def test_an_abandoned_stream_frees_its_pages(model, ending):
    kept, model._batcher.scheduler.cache.budget = [], 0
    for _ in range(5):
        stream = model.stream(random_ids(200), **LETTERS)
        next(stream)
        assert engine_of(model).pages.in_use == 4
        if ending == "closed":
            stream.close()
            kept.append(stream)
        del stream


def test_a_failed_request_frees_its_pages_and_the_model_goes_on(model):
    before = model.generate("Hi", max_tokens=5)
    with pytest.raises(infer.InferError, match="forbidden"):
        model.generate(random_ids(200), logit_bias=dict.fromkeys(range(model.vocab_size), -np.inf))
    assert model.generate("Hi", max_tokens=5) == before
    assert engine_of(model).pages.in_use <= 1


def test_a_closed_model_says_so(model):
    logits, stream = model.logits([1, 2]), model.stream("Hi", **LETTERS)
    next(stream)
    copy = logits.copy()
    model.close()
    model.close()
    for call in (lambda: next(stream), lambda: model.generate("Hi"), lambda: model.logits([1])):
        with pytest.raises(infer.InferError, match="closed"):
            call()
    np.testing.assert_array_equal(logits, copy)


def test_closing_ends_a_reply_on_another_thread(model):
    started, closed = threading.Event(), threading.Event()

    def read():
        for count, _ in enumerate(model.stream("Hi", **LETTERS)):
            started.set()
            if count == 1000:
                closed.wait()

    with ThreadPoolExecutor(1) as worker:
        reading = worker.submit(read)
        assert started.wait(60)
        model.close()
        closed.set()
        with pytest.raises(infer.InferError, match="closed"):
            reading.result()


@pytest.mark.parametrize("backend", BACKENDS)
def test_requests_hold_no_memory_and_closing_frees_it_all(gemma_file, backend):
    with infer.load(gemma_file, backend, prefix_cache=0) as model:
        pool, held = engine_of(model).program.device.pool, set()
        for seed in range(3):
            model.generate(random_ids(260, seed=seed), max_tokens=3, ignore_eos=True)
            held.add(pool.held)
    assert len(held) == 1
    assert (pool.in_use, pool.held) == (0, 0)


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="threads are counted through /proc")
@pytest.mark.parametrize("ending", ["closed", "dropped", "out of memory", "bad tokenizer"])
def test_no_thread_outlives_its_model(llama_file, tmp_path, ending):
    def threads():
        return set(os.listdir("/proc/self/task"))

    before = threads()
    if ending == "out of memory":
        with pytest.raises(infer.InferError):
            infer.load(llama_file, "cpu", threads=3, memory_limit=1)
    elif ending == "bad tokenizer":
        with pytest.raises(infer.InferError):
            infer.load(write_model(tmp_path / "m.gguf", metadata={"tokenizer.ggml.model": "new"}), "cpu", threads=3)
    else:
        model = infer.load(llama_file, "cpu", threads=3)
        model.logits([1])
        assert len(threads() - before) >= 2
        if ending == "closed":
            model.close()
        else:
            del model
            gc.collect()
    for _ in range(1000):  # The system lists a thread for a moment after it is joined.
        if threads() - before:
            threading.Event().wait(0.01)
    assert not threads() - before


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_recorded_program_notices_a_released_buffer(llama_file, backend):
    model = infer.load(llama_file, backend)
    model.logits([1])
    program = engine_of(model).program
    owned = program.device_states[0]._owned
    buffer = owned[program.lowered.constants[0]]
    program.device.pool.release(buffer)
    with pytest.raises(PoolError, match="after its release"):
        model.logits([1])
    owned[program.lowered.constants[0]] = program.device.pool.acquire(buffer.nbytes, "stand-in")
    model.close()


@pytest.mark.parametrize("backend", BACKENDS)
def test_closing_reports_a_leak(llama_file, backend):
    model = infer.load(llama_file, backend)
    engine_of(model).program.device.pool.acquire(8, "forgotten")
    with pytest.raises(PoolError, match="forgotten"):
        model.close()


def test_a_stream_can_be_closed_while_another_thread_reads_it(tmp_path, monkeypatch):
    with (
        infer.load(write_model(tmp_path / "model.gguf"), "reference") as model,
        model.stream([1], ignore_eos=True) as stream,
    ):
        program = engine_of(model).program
        run, steps = program.run, []

        def run_and_cancel(**tables):
            steps.append(run(**tables))
            if len(steps) == 3:
                canceller = threading.Thread(target=stream.close)
                canceller.start()
                canceller.join()

        monkeypatch.setattr(program, "run", run_and_cancel)
        list(stream)
        assert (len(steps), stream.completion) == (3, None)
