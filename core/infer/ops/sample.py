"""The next token, drawn on the device so that a row of logits need not leave it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from infer.kernels import Launch, Site
from infer.lang import Schedule
from infer.ops.base import Floats, Op
from infer.ops.sample_kernels import ALL_FORBIDDEN, NAN_LOGITS, SampleKernels
from infer.ops.sampling_table import (
    FORBIDDEN,
    LARGEST_SCORE,
    NOT_FINITE,
    ONLY_BIASED,
    SamplingParams,
    SamplingRequest,
    SamplingRow,
    mask_words,
)
from infer.step import StepTable
from infer.tensor import Rows, Spec

MASKS = "sampling masks"
"""The name of the external input that has a bit for each token that a row allows."""

_THREE_SLICES = 2081
_LIKELY_TOKENS = 200
_EXAMPLES = (
    SamplingParams(0.8, top_k=90, top_p=0.7, repetition_penalty=1.3, presence_penalty=0.5, frequency_penalty=0.25),
    SamplingParams(repetition_penalty=0.7),
    None,
    SamplingParams(1.5, top_p=0.9, min_p=0.01),
    SamplingParams(4.0, min_p=0.05),
    SamplingParams(30.0, top_k=5),
)


@dataclass(frozen=True)
class Sample(Op):
    """Gives one token id for each row of logits, as the row's request in the step table asks.

    Bias, penalties and the mask come first, and then temperature, top-k, top-p and min-p. Ties go to the lower id.
    In place of an id it may give `ALL_FORBIDDEN` or `NAN_LOGITS`. A row without a request gets 0.
    """

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return (1,)

    def compute(self, step: StepTable, logits: Floats, masks: Floats) -> list[Floats]:
        out = np.zeros((step.rows, 1), np.float32)
        for row in range(step.rows):
            request = SamplingRow(step.words, row, logits.shape[1])
            if request.is_wanted:
                out[row] = _drawn(request, _scores(request, logits[row], masks[row]))
        return [out]

    def launches(self, site: Site[Sample], schedule: Schedule) -> list[Launch]:
        kernels = SampleKernels(site, schedule)
        return [kernels.summarise_slices(), kernels.sort_slices(), kernels.search()]

    def legal(self, index: int, values: Floats) -> Floats:
        """Logits with ties, and with so few likely tokens that a draw is hardly ever within rounding of another."""
        if index:
            return values
        is_likely = np.arange(values.shape[1]) % -(-values.shape[1] // _LIKELY_TOKENS) == 0
        return np.where(is_likely, np.round(4 * values) / 4, values - 1e4)

    def shrunk(self, inputs: Sequence[Spec]) -> tuple[Op, Sequence[Spec]]:
        logits = inputs[0]
        assert isinstance(logits, Rows)
        vocab = min(logits.width, _THREE_SLICES)
        return self, [Rows(vocab), Rows(mask_words(vocab))]


def example_requests(rows: int, vocab: int, rng: np.random.Generator) -> list[SamplingRequest | None]:
    """For conformance: requests that take each path through the kernels. The masks are the op's second input."""
    requests: list[SamplingRequest | None] = []
    for row in range(rows):
        params = _EXAMPLES[row % len(_EXAMPLES)]
        tokens = rng.permutation(vocab)[: vocab // 3]
        biases = rng.integers(-8, 8, len(tokens)).astype(np.float32) / 4
        biases[::5] = FORBIDDEN
        counts = rng.integers(ONLY_BIASED, 4, len(tokens))
        adjustments = np.column_stack([tokens, biases.view(np.int32), counts]).astype(np.int32)
        allowed = np.ones(vocab, np.bool_) if row % 4 < 2 else None
        requests.append(SamplingRequest(params, rng.random(1, np.float32), adjustments, allowed) if params else None)
    return requests


def _scores(request: SamplingRow, logits: Floats, mask: Floats) -> Floats:
    scores = np.clip(np.nan_to_num(logits, nan=NOT_FINITE), FORBIDDEN, NOT_FINITE)
    each = np.arange(request.adjustments)
    tokens = request.adjusted_token(each)
    scores[tokens] = np.clip(request.adjusted(each, scores[tokens]), FORBIDDEN, NOT_FINITE)
    if request.is_masked:
        scores[np.unpackbits(mask.view(np.uint8), count=len(scores), bitorder="little") == 0] = FORBIDDEN
    return np.asarray(scores, np.float64)


def _drawn(request: SamplingRow, scores: Floats) -> int:
    best = scores.max()
    if abs(best) > LARGEST_SCORE:
        return NAN_LOGITS if best > 0 else ALL_FORBIDDEN
    if not request.is_drawn:
        return int(scores.argmax())
    tokens = np.argsort(-scores, kind="stable") if request.is_ranked else np.arange(len(scores))
    if request.has_top_k:
        tokens = tokens[: request.top_k]
    gaps = scores[tokens] - best
    weights = np.exp(gaps / request.temperature)
    is_kept = gaps >= request.min_p_gap
    if request.top_p < 1:
        is_kept[weights.cumsum().searchsorted(request.top_p * weights.sum()) + 1 :] = False
    totals = weights[is_kept].cumsum()
    return int(tokens[is_kept][totals.searchsorted(request.uniform * totals[-1])])
