"""The heads' logits, and their drafts under everything that the engine may do to a request."""

import itertools

import numpy as np
import pytest

import infer
from devices import GPU_BACKENDS, usable
from infer.conformance.heads import draft_logits, run_step
from infer.plugins import Plugins
from infer.tools.quantize.plan import plan_for
from infer.tools.quantize.writing import write
from oracle_cases import MODELS, assert_close, expected
from plain_heads import HEADS, QwenHead, gemma_head_logits, qwen35moe_with_head
from random_models import random_ids

GREEDY = {"max_tokens": 16, "ignore_eos": True, "temperature": 0}
QWEN = MODELS / "qwen35/model.gguf"
GEMMA = MODELS / "gemma4/model.gguf"
ASSISTANT = HEADS / "gemma4/mtp-model.gguf"
EVERYWHERE = ["reference", *(pytest.param(name, marks=pytest.mark.thorough) for name in ("cpu", *GPU_BACKENDS))]


def head_logits(source, case, backend="reference", **settings):
    """After the case's prompt, which comes in two chunks, and after each of the first tokens of its reply."""
    prompt = expected(case)["input_ids"].tolist()
    with usable(backend), infer.load(source, backend, preset="exact", **settings) as model:
        engine = model._engine
        with engine.sequence() as table:
            run_step(engine, table, prompt[:7])
            while table.length < len(prompt):
                run_step(engine, table, prompt[table.length :][: engine.token_budget(table.length)])
            return draft_logits(
                engine, model._batcher.speculator.head, table, expected(case)["greedy_ids"][:3].tolist()
            )


def qwen_logits(case, folder):
    arrays = expected(case)
    return QwenHead(case, folder).logits(len(arrays["input_ids"]), arrays["greedy_ids"][:3])


def as_gguf(source, out):
    plugins = Plugins()
    write(plugins, plan_for(plugins, source, out, "F32"))
    return out


def script(model, truth, moods="RPW", length=3):
    """The head drafts so far each time, and its drafts are listed. They are then made right, partly right or wrong."""
    speculator = model._batcher.speculator
    fill = speculator.head.fill
    drafts = []
    right_guesses = itertools.cycle({"R": length, "P": 1, "W": 0}[mood] for mood in moods)

    def scripted(jobs):
        fill(jobs)
        for job in jobs:
            if job.tokens == truth[: len(job.tokens)]:
                drafts.append((len(job.tokens), job.draft.copy()))
                right = next(right_guesses)
                job.draft = [token ^ (n >= right) for n, token in enumerate(truth[len(job.tokens) :][: len(job.draft)])]

    speculator.head.fill = scripted
    speculator.length_for = lambda jobs: length
    return drafts


@pytest.mark.parametrize("file", ["model.gguf", "hf"])
def test_qwens_head_gives_the_logits_of_a_plain_forward(file):
    assert_close(head_logits(MODELS / "qwen35" / file, "qwen35"), qwen_logits("qwen35", MODELS / "qwen35/hf"))


def test_qwens_head_with_experts_does_too_and_survives_conversion(tmp_path):
    folder = qwen35moe_with_head(tmp_path / "hf")
    wanted = qwen_logits("qwen35moe", folder)
    assert_close(head_logits(folder, "qwen35moe"), wanted)
    assert_close(head_logits(as_gguf(folder, tmp_path / "m.gguf"), "qwen35moe"), wanted)


@pytest.mark.parametrize("backend", EVERYWHERE)
def test_gemmas_head_gives_the_logits_of_transformers_and_of_a_plain_forward(backend):
    logits = head_logits(GEMMA, "gemma4", backend, speculate=ASSISTANT)
    assert_close(logits, np.load(HEADS / "gemma4/expected.npz")["logits"])
    assert_close(logits, gemma_head_logits(expected("gemma4")["greedy_ids"][:3]))


def test_gemmas_head_is_found_beside_a_folder_and_beside_what_that_is_converted_to(tmp_path):
    (tmp_path / "g").symlink_to(MODELS / "gemma4/hf")
    (tmp_path / "g-assistant").symlink_to(HEADS / "gemma4/hf")
    wanted = np.load(HEADS / "gemma4/expected.npz")["logits"]
    assert_close(head_logits(tmp_path / "g", "gemma4"), wanted)
    assert_close(head_logits(as_gguf(tmp_path / "g", tmp_path / "m.gguf"), "gemma4"), wanted)
    assert_close(head_logits(as_gguf(tmp_path / "m.gguf", tmp_path / "n.gguf"), "gemma4"), wanted)


@pytest.mark.parametrize("backend", EVERYWHERE)
def test_the_heads_cache_stays_right_through_chunks_rejections_the_prefix_cache_and_preemption(backend):
    plain = QwenHead("qwen35", MODELS / "qwen35/hf")
    prompt = plain.tokens[:-16]
    with usable(backend), infer.load(QWEN, backend, preset="exact", prefill_chunk=16) as model:
        drafts = script(model, plain.tokens)
        assert model.generate(prompt, **GREEDY).token_ids == plain.tokens[-16:]

        longer = model.generate([*plain.tokens[:-1], 5, 6], **GREEDY)  # It starts from a state with a log.
        assert longer.usage.cached_tokens == len(plain.tokens) - 1

        stream = model.stream(prompt, logprobs=0, **GREEDY)
        for _ in range(6):
            next(stream.deltas)
        model._batcher.scheduler._preempt(*model._batcher.scheduler.running)
        reply = stream.finish()
        assert (reply.token_ids, reply.usage.cached_tokens) == (plain.tokens[-16:], len(prompt) - 1)

        crowd = [random_ids(count, seed=count) for count in (3, 40)]
        assert model.generate_batch([*crowd, prompt], **GREEDY)[2].token_ids == plain.tokens[-16:]
        assert 0 < model.load.accepted_tokens < model.load.draft_tokens
    with infer.load(QWEN, "reference", preset="exact", speculate="off") as model:
        assert model.generate([*plain.tokens[:-1], 5, 6], **GREEDY) == longer
    assert len(drafts) > 10
    for length, draft in drafts:
        assert draft == plain.logits(length - 1, [plain.tokens[length - 1], *draft[:-1]]).argmax(axis=1).tolist()


@pytest.mark.thorough
@pytest.mark.parametrize(("source", "speculate"), [(QWEN, "mtp"), (GEMMA, ASSISTANT)])
def test_a_seeded_reply_keeps_every_bit_whatever_is_drafted(source, speculate):
    options = {"max_tokens": 150, "ignore_eos": True, "temperature": 1.2, "seed": 3, "logprobs": 20}
    with infer.load(source, "cpu", speculate="off") as model:
        plain = model.generate([7, 8, 9], **options)
    with infer.load(source, "cpu", speculate=speculate) as model:
        assert model.generate([7, 8, 9], **options) == plain
        script(model, [7, 8, 9, *plain.token_ids], "RRPWP", length=7)
        assert model.generate([7, 8, 9], **options) == plain
        assert model.load.accepted_tokens > 100


@pytest.mark.thorough
def test_on_a_gpu_drafts_alternate_with_multi_step_decode(monkeypatch):
    monkeypatch.setattr("infer.engine.multi_step.SECONDS", 1e9)
    monkeypatch.setattr("infer.engine.multi_step.MAX_DECODE_STEPS", 3)
    plain = QwenHead("qwen35", MODELS / "qwen35/hf")
    with usable("vulkan"), infer.load(QWEN, "vulkan", preset="exact") as model:
        drafts = script(model, plain.tokens, "P")
        lengths = itertools.cycle([3, 3, 0])
        model._batcher.speculator.length_for = lambda jobs: next(lengths)
        steps = []
        start = model._engine.start_multi_step
        monkeypatch.setattr(model._engine, "start_multi_step", lambda batch: steps.append(batch) or start(batch))
        assert model.generate(plain.tokens[:-16], **GREEDY).token_ids == plain.tokens[-16:]
    assert len(steps) > 1 and len(drafts) > 2
    for length, draft in drafts:
        assert draft == plain.logits(length - 1, [plain.tokens[length - 1], *draft[:-1]]).argmax(axis=1).tolist()


@pytest.mark.parametrize(
    ("backend", "limits"),
    [("reference", ""), *(pytest.param("vulkan", x, marks=pytest.mark.thorough) for x in ("", "binding=40000"))],
)
@pytest.mark.parametrize(("source", "speculate"), [(QWEN, "mtp"), (GEMMA, ASSISTANT)])
def test_the_models_table_is_held_once_and_nothing_leaks(backend, limits, source, speculate):
    settings = {"speculate": speculate, "limits": limits, "context": 64, "prefill_chunk": 16}
    with usable(backend), infer.load(source, backend, **settings) as model:
        (target,) = model._engine.program.device_states.values()
        (head,) = model._batcher.speculator.head.program.device_states.values()
        borrowed = {head.buffer(weight) for weight in head.lowered.matrices if weight.borrowed}
        assert len(borrowed) > bool(limits) and borrowed <= set(map(target.buffer, target.lowered.matrices))
    assert target.device.pool.held == 0
