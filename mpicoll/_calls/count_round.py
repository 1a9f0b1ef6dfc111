"""The blocking round in which a call first exchanges its counts, even inside `batch()`.

A digest of what the ranks must agree on rides in the counts' spare bits. So the round catches a
mismatch on any transport, for free.
"""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mpicoll._calls import entry
from mpicoll._calls.collective import Collective
from mpicoll._config import Config
from mpicoll._diagnosis import reports
from mpicoll._errors import CollectiveMismatch
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._model.pattern import Epilogue, Pattern
from mpicoll._native.layout import COUNT_BITS


class Agreement(NamedTuple):
    call: str
    text: str
    mark: int  # to be added to each count

    @classmethod
    def on(cls, call: str, text: str) -> Agreement:
        digest = zlib.crc32(f"{call} {text}".encode()) >> (COUNT_BITS - 31)
        return cls(call, text, digest << COUNT_BITS)


def as_round(pattern: Pattern, text: str, **changes: Any) -> Pattern:
    mark = Agreement.on(pattern.name, text).mark
    unmarking = Epilogue("counting.unmark", (0,), (pattern.outputs[0].shape[0], mark))
    return dataclasses.replace(pattern, is_round=True, epilogues=(unmarking,), **changes)


def count_round(
    collective: Collective,
    marked: Any,
    received: np.ndarray,
    agreement: Agreement,
    group: ProcessGroup,
    tag: str,
    config: Config | None,
    ranks: Sequence[int] = (),
    *arguments: Any,
) -> list[int]:
    """Fill `received` with a count from each of `ranks`, or of all, and give it as a list too.

    The collective takes the agreement's call and text before `arguments`, and describes itself
    with `as_round`. The caller guards the whole call, as `Channel.keeping_step` does.
    """
    call, text, _ = agreement
    operation = entry.start_into(
        collective, marked, (received,), group, tag, config, call, text, *arguments
    )
    try:
        operation.wait()
    except CollectiveMismatch as error:
        if ranks:  # or else all ranks stop here
            group._channel.fall_out_of_step(error)
        raise
    counts: list[int] = received.tolist()
    if -1 in counts:
        channel, others = (
            group._channel,
            [ranks[at] if ranks else at for at, count in enumerate(counts) if count < 0],
        )
        calls = {channel.rank: f"{call}({text})", **dict.fromkeys(others, "something else")}
        subject = reports.headline(call, tag, channel)
        mismatch = reports.mismatch(subject, channel, calls, operation.call_site)
        if ranks:
            channel.fall_out_of_step(mismatch)
        raise mismatch
    return counts
