"""The five collectives as cases: a new result at any size, beside each baseline."""

from __future__ import annotations

import functools

import numpy as np

from mpicoll._bench import communicators
from mpicoll._bench.case import (
    BLOCKING,
    HAND_WRITTEN,
    SUBJECT,
    Case,
    Contender,
    Settings,
    Trial,
    equal_to,
)
from mpicoll._bench.collectives import FIVE


def _build(name: str, settings: Settings, nbytes: int) -> Trial:
    collective = FIVE[name](nbytes, settings.dtype)
    x, like = collective.ramp.array, collective.out
    start = getattr(communicators.duplicate(), f"I{collective.method.lower()}")

    def hand_written() -> np.ndarray:
        out = x if like is x else np.empty(len(like), like.dtype)
        start(*collective.buffers(out)).Wait()
        return out

    contenders = [
        Contender(SUBJECT, collective.ours(settings.config)),
        Contender(HAND_WRITTEN, hand_written),
        Contender(BLOCKING, collective.blocking()),
    ]
    if name == "all_reduce":  # the machine's limit
        ones, added, is_right = np.ones_like(x), np.empty_like(x), equal_to(lambda _: x + 1)
        contenders.append(Contender("np.add", lambda: np.add(x, ones, added), is_right=is_right))
    is_right = equal_to(collective.expected)
    return Trial(contenders, collective.ramp.rewrite, is_right, collective.bus_bytes)


CASES = tuple(Case(name, "into a new result", functools.partial(_build, name)) for name in FIVE)
