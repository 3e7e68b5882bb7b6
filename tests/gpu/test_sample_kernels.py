"""The tokens that a GPU draws, against distributions that are worked out here with a plain sort."""

import itertools
import math
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import pytest

from devices import usable, usually_on
from infer.backend import Part
from infer.compiler.segment import bind
from infer.engine.options import Options
from infer.engine.sampling import Sampler
from infer.gpu import schedule_for
from infer.kernels import STEP, Operand, Site
from infer.ops import Sample
from infer.ops.sample_kernels import ALL_FORBIDDEN, NAN_LOGITS
from infer.ops.sampling_table import mask_words, packed_masks, with_sampling
from infer.placement.devices import open_device
from infer.plugins import Plugins
from infer.settings import Settings
from infer.step import head_table
from infer.tensor import Rows

VOCAB = 2500
ROWS = 16
UNIFORMS = [0.0, 1.0, *((np.arange(ROWS - 2) + 0.37) / (ROWS - 2))]


@contextmanager
def sampler_on(backend, vocab):
    """Gives a function that draws from one row of logits with each of some random numbers."""
    settings = Settings()
    with usable(backend) as info, closing(open_device(Plugins(), info, settings)) as device, ExitStack() as held:
        logits_in, masks_in = Operand("logits", Rows(vocab)), Operand("masks", Rows(mask_words(vocab)))
        out = Operand("out", Rows(1))
        launches = Sample().launches(Site(Sample(), (logits_in, masks_in), (out,), ROWS, settings), schedule_for(info))
        operands = {each for launch in launches for each in launch.arguments}
        sizes = {each: 1 << 16 if each is STEP else ROWS * each.spec.row_bytes for each in operands}
        buffers = {each: held.enter_context(device.pool.lease(size, each.name)) for each, size in sizes.items()}
        bound = [bind(launch, Operand, buffers.__getitem__) for launch in launches]
        replay = device.record([Part(bound, buffers[STEP], ROWS)])

        def draw(logits, uniforms=UNIFORMS, allowed=None, prompt=(), reply=(), **options):
            sampler = Sampler(Options.check("option", options), prompt)
            sampler.accept(reply)
            (request,) = sampler.requests((), allowed)
            requests = [request._replace(uniforms=np.float32([each])) for each in uniforms]
            buffers[STEP].memory.write(with_sampling(head_table(range(len(requests))), requests))
            buffers[logits_in].memory.write(np.tile(np.float32(logits), (len(requests), 1)))
            if allowed is not None:
                buffers[masks_in].memory.write(packed_masks(requests, vocab))
            replay()
            return buffers[out].memory.read(4 * len(requests)).view(np.float32).astype(int).tolist()

        yield draw


@pytest.fixture(scope="module")
def draw(request):
    with sampler_on(getattr(request, "param", "vulkan"), VOCAB) as function:
        yield function


def intervals(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    """For each token that may be drawn, the random numbers that lead to it. An interval's length is its probability."""
    scores = [float(each) for each in np.float32(logits)]
    best = max(scores)
    weights = [math.exp((score - best) / temperature) for score in scores]
    tokens = range(len(scores))
    if top_k or top_p < 1:
        tokens = sorted(tokens, key=lambda token: -scores[token])[: top_k or None]
        limit = top_p * math.fsum(weights[token] for token in tokens)
        ahead = itertools.accumulate((weights[token] for token in tokens), initial=0)
        tokens = [token for token, mass in zip(tokens, ahead, strict=False) if mass < limit or not mass]
    tokens = [token for token in tokens if weights[token] >= min_p and weights[token] > 0]
    total = math.fsum(weights[token] for token in tokens)
    edges = itertools.accumulate((weights[token] / total for token in tokens), initial=0)
    return dict(zip(tokens, itertools.pairwise(edges), strict=True))


def assert_drawn_from(expected, tokens, uniforms=UNIFORMS):
    """The slack is a few roundings of float32. A random number of 1 shows the last token that the filters keep."""
    for token, uniform in zip(tokens, uniforms, strict=True):
        assert token in expected
        start, end = expected[token]
        assert start - 2e-6 <= uniform <= end + 2e-6


def logits_of(shape, vocab=VOCAB):
    noise = np.random.default_rng(1).normal(size=vocab)
    return {"flat": 0.05 * noise, "peaked": 4 * noise, "ties": np.round(noise) * 0.5, "equal": np.full(vocab, -3.0)}[
        shape
    ]


FILTERS = [
    {"temperature": 1.0},
    {"temperature": 0.6, "top_p": 0.9001},
    {"temperature": 2.0, "top_k": 1300},
    {"temperature": 1.3, "top_k": 70, "top_p": 0.79},
    {"temperature": 0.1, "min_p": 0.2},
    {"temperature": 0.7, "top_k": 900, "top_p": 0.9501, "min_p": 0.3},
]
ON_EACH_GPU = [pytest.param(name, marks=pytest.mark.thorough) for name in ("webgpu", "opencl", "cuda")]


@pytest.mark.parametrize("draw", ["vulkan", *ON_EACH_GPU], indirect=True)
@pytest.mark.parametrize("shape", ["flat", "peaked", "ties", "equal"])
def test_each_random_number_gives_the_token_whose_share_it_falls_in(draw, shape):
    for options in FILTERS:
        assert_drawn_from(intervals(logits_of(shape), **options), draw(logits_of(shape), **options))


def test_a_cut_among_equal_tokens_keeps_the_lower_ids(draw):
    logits = np.full(VOCAB, -50.0)
    logits[[2400, 3, 1024, 1023]] = 0.0, -0.0, 0.0, -0.0
    assert draw(logits, [0.4, 0.6, 1.0], temperature=1, top_k=3) == [1023, 1023, 1024]
    assert draw(logits, [0.4, 0.6, 1.0], temperature=1, top_p=0.5) == [3, 1023, 1023]
    assert draw(logits, [0.9], temperature=0) == [3]


@pytest.mark.parametrize(
    "options",
    [{"temperature": t} for t in (0, 1e-8, 5e-324)] + [{"top_p": 1e-8}, {"top_p": 0}, {"min_p": 1}, {"top_k": 1}],
)
def test_the_narrowest_options_are_greedy(draw, options):
    logits = np.full(VOCAB, -np.inf)
    logits[[7, 2100, 2101]] = 30, 31, -3e38
    assert draw(logits, [0.0, 0.5, 1.0], **{"temperature": 1, **options}) == [2100] * 3


def test_bias_penalties_and_a_mask_come_before_the_filters(draw):
    logits = logits_of("flat") - 4
    logits[[5, 6, 1500, 2000, 2400, 2499]] = 4, 9, -1, 3, 8, 2
    allowed = np.arange(VOCAB) % 7 != 6  # This forbids 6 and 2400.
    changes = {"logit_bias": {5: 1.0, 9: 6.0, 2499: -math.inf, 6: 50.0}, "prompt": [5, 1500], "reply": [2000, 2000]}
    changes |= {"repetition_penalty": 2, "presence_penalty": 0.25, "frequency_penalty": 0.5}
    by_hand = np.where(allowed, logits, -np.inf)
    by_hand[[5, 9, 1500, 2000, 2499]] = (4 + 1) / 2, logits[9] + 6, -1 * 2, 3 / 2 - 0.25 - 2 * 0.5, -np.inf
    for options in ({"temperature": 2.0, "top_k": 4}, {"temperature": 0.8, "top_p": 0.7}, {"temperature": 1e9}):
        assert_drawn_from(intervals(by_hand, **options), draw(logits, allowed=allowed, **changes, **options))


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1}, {"temperature": 1, "top_p": 0.5}])
def test_logits_with_no_best_token_are_reported(draw, options):
    for bad in (np.nan, np.inf):
        logits = np.where(np.arange(VOCAB) == 2222, bad, 0)
        assert draw(logits, [0.5], logit_bias={2222: -math.inf}, **options) == [NAN_LOGITS]
    assert draw(np.full(VOCAB, -np.inf), [0.5], **options) == [ALL_FORBIDDEN]
    assert draw(np.zeros(VOCAB), [0.5], allowed=np.zeros(VOCAB, bool), **options) == [ALL_FORBIDDEN]


@pytest.mark.thorough
@usually_on()
@pytest.mark.parametrize("vocab", [3, 1024, 151_936])
def test_other_sizes_of_vocabulary(gpu, vocab):
    uniforms = [0.0, 0.31, 0.77]
    with sampler_on(gpu, vocab) as draw:
        for shape, options in zip(("flat", "peaked", "ties"), (FILTERS[0], FILTERS[1], FILTERS[3]), strict=True):
            kept = {name: value for name, value in options.items() if name != "top_k" or value < vocab}
            logits = logits_of(shape, vocab)
            assert_drawn_from(intervals(logits, **kept), draw(logits, uniforms, **options), uniforms)
