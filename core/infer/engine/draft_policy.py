"""How long a multi-token head's drafts are, and whether there are any. This is policy only: it has no clock.

A round is the drafting and the step that verifies it. If each guess is right with probability a, given that the ones
before it were, a round with k guesses gives 1 + a + … + aᵏ tokens. The k with the most tokens a second is taken.
"""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass, field

_PRIOR_RATE = 0.7
_PRIOR_GUESSES = 2.0
_DECAY_IN_ROUND = 0.97
_DECAY_IN_PLAIN_STEP = 0.99
_MARGIN = 1.03
"""A longer draft must promise so much more than a shorter one."""
_LEAST_COST_OF_GUESS = 0.08
"""What a guess is taken to add to a round that has not been timed, as a share of a plain step."""
_NOMINAL_COST_OF_GUESS = 0.25
_SAMPLES = 3
_PROBE_INTERVAL = 48
"""After so many rounds, a neighbour of the best length is timed again, since costs change with the context.

One that takes longer than the best waits longer in proportion, so probing costs at most a fiftieth of the time.
"""


@dataclass
class Acceptance:
    """The share of guesses that are right. Old outcomes fade, so a head that was given up on gets another try."""

    right: float = 0.0
    checked: float = 0.0

    @property
    def rate(self) -> float:
        return (self.right + _PRIOR_RATE * _PRIOR_GUESSES) / (self.checked + _PRIOR_GUESSES)

    def record(self, drafted: int, accepted: int) -> None:
        """Only the guesses up to the first wrong one count. A step without a draft has none."""
        decay = _DECAY_IN_ROUND if drafted else _DECAY_IN_PLAIN_STEP
        self.right = self.right * decay + accepted
        self.checked = self.checked * decay + min(accepted + 1, drafted)

    def tokens(self, length: int) -> float:
        """The tokens that a round with a draft of this length is expected to give."""
        return sum(self.rate**count for count in range(length + 1))


@dataclass
class RoundTimes:
    """The latest times of the rounds of each draft length, for one number of streams. A plain step has length 0."""

    _samples: defaultdict[int, deque[float]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=_SAMPLES))
    )
    _last_run: dict[int, int] = field(default_factory=dict)
    _rounds: int = 0
    _last_probe: int = 0

    def record(self, length: int, seconds: float) -> None:
        self._rounds += 1
        if self._rounds - self._last_run.get(length, 0) > _PROBE_INTERVAL:
            self._last_probe = self._rounds
        self._last_run[length] = self._rounds
        self._samples[length].append(max(seconds, 1e-9))

    def choose(self, acceptance: Acceptance, longest: int) -> int:
        """The length of the next drafts. It changes nothing, so it may be asked again."""
        if len(self._samples[0]) < _SAMPLES:
            return 0
        costs = self._costs(longest)
        best = _best_length(acceptance, costs)
        others = {0, best - 1, best + 1} & set(range(len(costs))) - {best}
        stalest = min(others, key=lambda length: (self._last_run.get(length, 0), length), default=best)
        waited = self._rounds - max(self._last_probe, self._last_run.get(stalest, 0))
        is_due = waited > _PROBE_INTERVAL * max(costs[stalest] / costs[best], 1)
        # With no draft in use, a short one is timed again only while it could pay at its least cost.
        may_pay = best or acceptance.tokens(1) > _MARGIN * (1 + _LEAST_COST_OF_GUESS)
        return stalest if is_due and may_pay else best

    def _costs(self, longest: int) -> list[float]:
        """The fastest of the latest times counts, since a first run compiles and others are disturbed."""
        costs = [min(self._samples[0])]
        for length in range(1, longest + 1):
            samples = self._samples[length]
            # One that has not been timed twice is taken to add what the last guess did.
            increase = max(costs[-1] - costs[-2] if length > 1 else 0, _LEAST_COST_OF_GUESS * costs[0])
            costs.append(max(min(samples), costs[0]) if len(samples) > 1 else costs[-1] + increase)
            if len(samples) < 2:  # Drafts grow by one guess at a time.
                break
        return costs


def untimed_length(acceptance: Acceptance, longest: int) -> int:
    """A length that follows from the outcomes alone, at a GPU's usual costs, and so is the same in every run."""
    return _best_length(acceptance, [1 + _NOMINAL_COST_OF_GUESS * length for length in range(longest + 1)])


def _best_length(acceptance: Acceptance, costs: list[float]) -> int:
    speeds = [acceptance.tokens(length) / cost for length, cost in enumerate(costs)]
    return next(length for length, speed in enumerate(speeds) if speed * _MARGIN >= max(speeds))
