"""One request's answer, down to the bits of its logits, under everything that the engine may do to it."""

import infer
from backends import engine_of
from infer.engine.speculation import Speculator
from oracle_cases import MODELS
from random_models import random_ids

KINDS = ["llama", "gemma3", "qwen3moe", "qwen35", "lfm2"]
"""Dense, windowed, a mixture, and both kinds of hybrid."""


class Script:
    """A drafter that knows the answer, and is in turn wholly right (R), partly right (P), wrong (W) or silent (-)."""

    def __init__(self, tokens, moods):
        self._tokens, self._moods = tokens, iter(moods * 1000)

    def propose(self, wishes):
        drafts = []
        for job, count in wishes:
            truth, mood = self._tokens[len(job.tokens) :][:count], next(self._moods)
            wrong_from = {"R": count, "P": 1, "W": 0}.get(mood)
            drafts.append([] if mood == "-" else [token ^ (n >= wrong_from) for n, token in enumerate(truth)])
        return drafts


def check_sameness(case, backend, *, others=16, load=infer.load, **settings):
    # Log-probabilities of the 64 likeliest tokens move with any bit of any logit.
    options = {"max_tokens": 24, "ignore_eos": True, "logprobs": 64, "temperature": 0}
    prompt, crowd = random_ids(75), [random_ids(3 + 5 * n, seed=n + 1) for n in range(others)]
    with load(MODELS / case / "model.gguf", backend, context=256, prefill_chunk=48, **settings) as model:
        batcher, engine = model._batcher, engine_of(model)

        def forget():
            while batcher.scheduler.cache.evict():
                pass

        alone = model.generate(prompt, **options)
        cached = model.generate(prompt, **options)
        assert (alone.usage.cached_tokens, cached.usage.cached_tokens, cached) == (0, 74, alone)

        forget()
        assert model.generate_batch([*crowd[:2], prompt, *crowd[2:]], **options)[2] == alone

        forget()
        stream = model.stream(prompt, **options)
        for _ in range(5):
            next(stream.deltas)
        batcher.scheduler._preempt(*batcher.scheduler.running)
        assert stream.finish() == alone

        batcher.speculator = Speculator(Script(prompt + alone.token_ids, "RPWR-P"))
        assert model.generate(prompt, **options) == alone
        assert 0 < model.load.accepted_tokens < model.load.draft_tokens

        forget()
        assert engine.pages.in_use == 0
