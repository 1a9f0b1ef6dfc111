"""Choosing between two ways to touch shared memory, by timing both.

The best way depends on whether the ranks share a last-level cache. They may move, and a virtual
machine hides where they are, so the choice is measured. It is local, and never affects a result.
"""

from __future__ import annotations

import math

from mpicoll._tuning import CALLS_PER_TRIAL

_STEEPEST_RISE = 1.25  # so that one interrupted call does not flip the choice


class TimedChoice:
    """`apart` is True for the way that suits ranks on different dies, whose worst case is mild."""

    __slots__ = ("_calls", "_handicap", "_next_trial", "_seconds", "apart")

    def __init__(self, handicap: float = 1.0) -> None:
        """That way must be `handicap` times as fast to win, for costs that the timing misses."""
        self.apart, self._handicap = True, handicap
        self._seconds = [math.inf, math.inf]  # indexed by `apart`
        self._calls, self._next_trial = 0, 2

    def record(self, seconds: float) -> None:
        """Note how long the last call took, and choose for the next."""
        known = self._seconds
        known[self.apart] = min(seconds, known[self.apart] * _STEEPEST_RISE)
        self.apart = known[True] * self._handicap <= known[False]
        self._calls += 1
        if self._calls == self._next_trial:
            self._next_trial += min(self._calls, CALLS_PER_TRIAL)
            self.apart = not self.apart
            known[self.apart] = math.inf
