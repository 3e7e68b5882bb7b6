import pytest
from PIL import Image

import infer
from backends import engine_of
from infer.model.vision.encoder import VisionEncoder
from oracle_cases import MODELS, edited_gguf
from random_models import random_ids

OPTIONS = {"max_tokens": 6, "ignore_eos": True, "logprobs": 8, "temperature": 0}
# Like Qwen's, it opens a reasoning block for the reply, and has none in the history.
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nLet me think.\n{% endif %}"
)


def load(case, **settings):
    return infer.load(MODELS / case / "model.gguf", "cpu", **settings)


@pytest.mark.parametrize(("case", "reused"), [("llama", 150), ("gemma3", 150), ("qwen35", 0), ("lfm2", 0)])
def test_an_edit_resumes_only_where_all_state_survives_and_the_next_one_from_the_edit(case, reused):
    a, (b, c, d) = random_ids(150), ([n, *random_ids(20, seed=n)] for n in (1, 2, 3))
    with load(case) as model, load(case, prefix_cache=0) as fresh:
        replies = [model.generate(a + end, **OPTIONS) for end in (b, c, d)]
        assert replies == [fresh.generate(a + end, **OPTIONS) for end in (b, c, d)]
        assert fresh.generate(a + d, **OPTIONS).usage.cached_tokens == 0
    assert [reply.usage.cached_tokens for reply in replies] == [0, reused, 150]


def test_a_window_that_has_moved_on_cannot_be_resumed():
    with load("gemma3") as model:
        model.generate(random_ids(400), **OPTIONS)
        assert model.generate([*random_ids(400)[:100], 1, 2], **OPTIONS).usage.cached_tokens == 0


@pytest.mark.parametrize("case", ["llama", "gemma3", "qwen35"])
def test_a_reply_that_is_sent_back_is_not_read_again(case):
    with load(case) as model:
        first = model.generate(prompt := random_ids(100), **OPTIONS)
        assert model.generate([*prompt, *first.token_ids, 7], **OPTIONS).usage.cached_tokens == 105


@pytest.mark.parametrize("case", ["qwen35", "lfm2"])
def test_the_second_turn_of_a_long_hybrid_chat_reads_only_what_is_new(case, tmp_path):
    path = edited_gguf(MODELS / case / "model.gguf", tmp_path / "m.gguf", {"tokenizer.chat_template": FORGETFUL})
    question = [{"role": "user", "content": "Who built the tower? " * 230}]
    with infer.load(path, "cpu", context=4096) as model:
        history = len(model.tokenizer.encode_chat(question, add_generation_prompt=False))
        assert history > 2000
        messages = [*question, {"role": "assistant", "content": "They did."}, {"role": "user", "content": "When?"}]
        model.chat(question, **OPTIONS)
        stream = model.stream(messages, **OPTIONS)
        second = stream.finish()
    assert second.usage.cached_tokens == history
    assert stream.timings.prefill_tokens == second.usage.prompt_tokens - history < 80
    with infer.load(path, "cpu", context=4096) as model:
        assert model.chat(messages, **OPTIONS) == second


@pytest.mark.parametrize("case", ["llama", "qwen35"])
def test_requests_that_arrive_together_read_their_common_start_once(case):
    with load(case, prefill_chunk=512) as model:
        replies = model.generate_batch([[*random_ids(200), n, n] for n in range(4)], **OPTIONS)
    assert [reply.usage.cached_tokens for reply in replies] == [0, 200, 200, 200]


def test_an_image_is_part_of_the_key_and_is_not_looked_at_twice(monkeypatch):
    looks, encode = [], VisionEncoder._encode
    monkeypatch.setattr(VisionEncoder, "_encode", lambda *arguments: looks.append(1) or encode(*arguments))
    red, blue = (Image.new("RGB", (96, 64), colour) for colour in ("red", "blue"))
    prompt = [*random_ids(20), 373, *random_ids(20)]
    with load("qwen3vl") as model:
        first, other, again = (model.generate(prompt, images=[image], **OPTIONS) for image in (red, blue, red))
    assert (first == again != other, len(looks)) == (True, 2)
    assert [reply.usage.cached_tokens for reply in (first, other, again)] == [0, 20, 45]


@pytest.mark.parametrize("case", ["llama", "qwen35"])
def test_memory_stops_growing_at_the_budget(case):
    with load(case, prefix_cache="200KiB") as model:
        pool, held = engine_of(model).program.device.pool, []
        for seed in range(60):
            model.generate(random_ids(100, seed=seed), max_tokens=1)
            held.append(pool.held)
        assert model.generate(random_ids(100, seed=59), max_tokens=1).usage.cached_tokens == 99
    assert held[20] == held[-1]


def test_scopes_share_nothing_and_lose_nothing(model):
    prompt = list(range(1, 100))
    scopes = ("alice", "bob", "", "alice", "bob", None)
    replies = [model.generate(prompt, max_tokens=2, cache_scope=scope) for scope in scopes]
    assert [reply.usage.cached_tokens for reply in replies] == [0, 0, 0, 98, 98, 98]
    assert all(reply == replies[0] for reply in replies)
    model.score(prompt[::-1], [[1]], cache_scope="alice")
    assert [
        model.generate(prompt[::-1], max_tokens=1, cache_scope=each).usage.cached_tokens for each in ("", "alice")
    ] == [0, 98]
