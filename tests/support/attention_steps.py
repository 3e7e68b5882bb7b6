"""Attention sites, and trials of steps in which several sequences meet."""

from dataclasses import replace

import numpy as np

from cuda_sites import site
from infer import ops
from infer.compiler.trial import Trial
from infer.settings import Settings
from infer.step import Span, body_table
from infer.tensor import Pages, Rows, Vector, pages_for

ROWS = 80
MIXED = (
    {"long": 80},
    {"long": 75, "new": 1},
    {"draft": 40, "new": 1, "long": 19, "short": 3},
    {"long": 1, "draft": 5, "new": 70, "short": 1},
    {"long": 33},
    {"short": 1, "draft": 1, "long": 1},
)
"""The tokens that each sequence has in each step: prompts, their later chunks, drafts and decoding."""


def attention_site(heads, kv_heads, dim, rows=ROWS, kv_dtype="f16", norms=0, settings=None, window=None, **options):
    """With `norms` of 2 or 3 it rotates half of each head, after norms of queries and keys, or of values too."""
    rotary = ops.Rotary(ops.Rotate(dim, adjacent=False), 1e-3) if norms else None
    op = ops.Attend(heads, kv_heads, dim, dim**-0.5, window, 0, rotary, **options)
    keys = Rows(kv_heads * dim)
    pages = Pages.of(kv_dtype, kv_heads * dim, dim)
    extras = [Rows(dim // 2), *[Vector(dim)] * norms] if norms else []
    sinks = [Vector(heads)] if op.sinks else []
    where = site(op, [Rows(heads * dim), keys, keys, pages, pages, *sinks, *extras], [heads * dim], rows)
    return replace(where, settings=settings or Settings())


class StepsTrial(Trial):
    """A trial of the given steps. A token's inputs are the same however its sequence is cut into steps.

    `alter(name, tokens)` may change a sequence's inputs in place. `tokens` has an array for each operand.
    """

    def __init__(self, where, steps=MIXED, alter=lambda name, tokens: None):
        super().__init__(where)
        self.counts = steps
        names = sorted({name for step in steps for name in step})
        lengths = {name: sum(step.get(name, 0) for step in steps) for name in names}
        self._page_count = sum(map(pages_for, lengths.values()))
        shuffled = iter(np.random.default_rng(1).permutation(self._page_count).tolist())
        self._pages = {n: np.array([[next(shuffled)] for _ in range(pages_for(lengths[n]))], np.int32) for n in names}
        self._tokens = {}
        for name in names:
            self._tokens[name] = {
                operand: np.random.default_rng([n, *name.encode()]).standard_normal(
                    (lengths[name], operand.spec.width), np.float32
                )
                for n, operand in enumerate(where.inputs)
                if isinstance(operand.spec, Rows)
            }
            alter(name, self._tokens[name])
        self._current = {}

    def of_sequence(self, results, name):
        """The outputs for one sequence's tokens."""
        owners = np.array([each for step in self.counts for each, count in step.items() for _ in range(count)])
        return np.concatenate([out for (out,) in results])[owners == name]

    def _sequences(self):
        starts = dict.fromkeys(self._pages, 0)
        for step in self.counts:
            self._current = {name: slice(starts[name], starts[name] + count) for name, count in step.items()}
            yield body_table([Span([0] * count, starts[name], self._pages[name]) for name, count in step.items()])
            starts |= {name: span.stop for name, span in self._current.items()}

    def _activations(self):
        operands = next(iter(self._tokens.values()))
        joined = {o: np.concatenate([self._tokens[n][o][span] for n, span in self._current.items()]) for o in operands}
        return {o: np.resize(x, (self.site.max_rows, x.shape[1])) for o, x in joined.items()}
