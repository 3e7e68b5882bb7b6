"""Each option against arithmetic done by hand."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infer import InferError
from infer.engine.options import Options, published_defaults, resolve
from infer.engine.sampling import Sampler, candidates

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

LOGITS = np.log([0.1, 0.4, 0.2, 0.3], dtype=np.float32)


def picks(logits, count, prompt=(), **options):
    sampler, row = Sampler(Options.check("option", options), prompt), np.array(logits, np.float32)
    chosen = [sampler.pick(row) for _ in range(count)]
    np.testing.assert_array_equal(row, np.float32(logits))
    return chosen


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1e30}, [1, 1, 1, 1]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 99}, [1, 4, 2, 3]),
        ({"top_p": 0.69}, [0, 4, 0, 3]),
        ({"top_p": 0.71}, [0, 4, 2, 3]),
        ({"min_p": 0.49}, [0, 4, 2, 3]),
        ({"min_p": 0.51}, [0, 4, 0, 3]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),  # 7/9 of what top-k leaves, though only 7/10 of all.
        ({"temperature": 0.5, "top_p": 0.5}, [0, 1, 0, 0]),
        ({"logit_bias": {0: math.log(5), 1: -math.inf}}, [5, 0, 2, 3]),
    ],
)
def test_tokens_come_in_their_shares(options, shares):
    draws, wanted = 3000, np.array(shares) / sum(shares)
    counts = Counter(picks(LOGITS, draws, **{"temperature": 1, "seed": 0, **options}))
    for token, share in enumerate(wanted):
        assert abs(counts[token] / draws - share) <= 4 * math.sqrt(share * (1 - share) / draws)


@settings(deadline=None)
@given(st.integers(1, 3000), st.integers(0, 99), st.integers(0, 400), st.floats(0, 0.999), st.floats(0, 1))
def test_the_filters_equal_a_full_sort(vocab, seed, top_k, top_p, min_p):
    logits = np.random.default_rng(seed).normal(0, 3, vocab).round(1).astype(np.float32)  # Rounded, for ties.
    order = sorted(range(vocab), key=lambda token: -logits[token])[: top_k or None]
    weights = np.exp(logits[order].astype(float) - logits.max())
    before = np.cumsum(weights) - weights
    kept = (before < top_p * weights.sum()) & (weights >= min_p)
    tokens, _ = candidates(logits, Options(temperature=1, top_k=top_k, top_p=top_p, min_p=min_p))
    assert set(tokens.tolist()) == {order[0], *np.array(order)[kept].tolist()}


@pytest.mark.parametrize(
    "options",
    [{"temperature": t} for t in (0, 1e-8, 5e-324)] + [{"top_p": 1e-8}, {"top_p": 0}, {"min_p": 1}, {"top_k": 1}],
)
def test_the_narrowest_options_are_greedy(options):
    assert picks([-math.inf, 30, 31, -math.inf, -3e38], 20, **{"temperature": 1, **options}) == [2] * 20


@pytest.mark.parametrize(
    ("logits", "prompt", "options", "wanted"),
    [
        ([3, 2, 1.4], [0], {"repetition_penalty": 2}, [1, 0, 0]),  # 3 → 1.5, and then 2 → 1.
        ([-1, -1.5, -2.5], [0], {"repetition_penalty": 2}, [1, 0, 0]),  # −1 → −2, and then −1.5 → −3.
        ([3, 2.5, 1], [0], {"presence_penalty": 1}, [0, 1, 0, 0, 0]),
        ([3, 2.5, 1.2], [0], {"frequency_penalty": 1}, [0, 1, 0, 1, 2, 0]),
        ([3, 2, 0], [0], {"logit_bias": {0: 0.8}, "repetition_penalty": 2}, [1, 0]),  # (3 + 0.8) / 2 < 2
    ],
)
def test_penalties(logits, prompt, options, wanted):
    assert picks(logits, len(wanted), prompt, **options) == wanted


@pytest.mark.parametrize("name", ["repetition_penalty", "presence_penalty", "frequency_penalty"])
@pytest.mark.parametrize("value", [5e-324, 1e-30, 1e30, -1e30, 1.7e308, -1.7e308])
def test_an_extreme_penalty_works_or_is_refused_by_name(name, value):
    try:
        picks([3, 0, -2], 8, [0, 1, 2], temperature=1, **{name: value})
    except InferError as error:
        assert name in str(error)


def test_a_seed_repeats_its_draws():
    first, again, *others = (picks(LOGITS, 50, temperature=1, seed=seed) for seed in (7, 7, 8, -1, 2**70, None, None))
    assert first == again
    assert len({tuple(draws) for draws in (first, *others)}) == 6


@pytest.mark.parametrize(("logits", "message"), [([0, math.nan], "not finite"), ([-math.inf] * 2, "forbidden")])
def test_logits_with_no_best_token_are_an_error(logits, message):
    with pytest.raises(InferError, match=message):
        picks(logits, 1)


SAMPLED = {"do_sample": True, "temperature": 0.6, "top_k": 0}


@pytest.mark.parametrize(
    ("published", "chosen", "wanted"),
    [
        ({}, {}, {}),
        ({}, {"top_k": 5}, {"temperature": 1, "top_k": 5}),
        ({"do_sample": True}, {}, {"temperature": 1, "top_k": 50}),
        ({"do_sample": True, "top_k": None}, {}, {"temperature": 1}),
        ({"temperature": 0.6, "top_k": 5}, {}, {"top_k": 5}),
        ({"stop_strings": "END"}, {}, {"stop": ("END",)}),
        ({"stop_strings": ["END"]}, {"regex": "a"}, {"regex": "a"}),
        ({"do_sample": False, "temperature": 0.6, "top_k": 5}, {}, {"top_k": 5}),
        (SAMPLED | {"top_p": 0.9}, {"top_p": 0.5}, {"temperature": 0.6, "top_p": 0.5}),
        (SAMPLED, {"temperature": 0}, {}),
        (SAMPLED, {"temperature": None}, {"temperature": 0.6}),
        (SAMPLED | {"top_k": -1}, {}, {"temperature": 0.6}),
        ({"top_p": 7, "top_k": np.arange(2), "min_p": "x", "repetition_penalty": 2}, {}, {"repetition_penalty": 2}),
    ],
)
def test_the_users_options_lie_over_the_models(published, chosen, wanted):
    assert resolve(chosen, published_defaults(published)).model_dump(exclude_defaults=True) == wanted
