"""Choosing between ordinary and non-temporal stores for a payload, by timing both.

A payload's block was last read by the peers. If they share this core's last-level cache, an
ordinary copy is about 1.5 times faster. If they sit on another die or socket, it has to take
back every line from them and is up to 9 times slower. Ranks may move, and a virtual machine
hides where they are, so the choice is measured. It is local, and never affects a result.
"""

from __future__ import annotations

import math

from mpicoll._tuning import CALLS_PER_TRIAL

_STEEPEST_RISE = 1.25  # so that one interrupted copy does not flip the choice


class StoreChooser:
    __slots__ = ("_calls", "_next_trial", "_seconds", "streaming")

    def __init__(self) -> None:
        self.streaming = True  # the choice whose worst case is the milder
        self._seconds = [math.inf, math.inf]  # indexed by `streaming`
        self._calls, self._next_trial = 0, 2

    def record(self, seconds: float) -> None:
        """Note how long the last capture took, and choose for the next."""
        known = self._seconds
        known[self.streaming] = min(seconds, known[self.streaming] * _STEEPEST_RISE)
        self.streaming = known[True] <= known[False]
        self._calls += 1
        if self._calls == self._next_trial:
            self._next_trial += min(self._calls, CALLS_PER_TRIAL)
            self.streaming = not self.streaming
            known[self.streaming] = math.inf
