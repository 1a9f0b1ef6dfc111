"""The blocking round in which a call first exchanges its counts, even inside `batch()`.

A digest of what the ranks must agree on rides in the counts' spare bits. So the round catches a
mismatch on any transport, for free.
"""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple

import numpy as np

from mpicoll._calls import entry
from mpicoll._calls.collective import Collective
from mpicoll._config import Config
from mpicoll._diagnosis import reports
from mpicoll._errors import CollectiveMismatch
from mpicoll._groups.process_group import ProcessGroup

_COUNT_BITS = 40  # enough for 10**12 rows on a rank


class Agreement(NamedTuple):
    call: str
    text: str
    mark: int  # to be added to each count

    @classmethod
    def on(cls, call: str, text: str) -> Agreement:
        digest = zlib.crc32(f"{call} {text}".encode()) >> (_COUNT_BITS - 31)
        return cls(call, text, digest << _COUNT_BITS)


def count_round(
    collective: Collective,
    marked: Any,
    agreement: Agreement,
    group: ProcessGroup,
    tag: str,
    config: Config | None,
) -> list[int]:
    """A count from each rank. The collective takes the agreement's call and text as arguments."""
    (call, text, mark), channel = agreement, group._channel
    received = np.empty(channel.size, np.int64)
    operation = entry.launch(collective, marked, (received,), group, tag, config, call, text)
    try:
        operation.wait()
    except BaseException as error:
        if not isinstance(error, CollectiveMismatch):
            channel.fall_out_of_step(error)
        raise
    counts = [count ^ mark for count in received.tolist()]
    if max(counts) >> _COUNT_BITS:
        others = [rank for rank, count in enumerate(counts) if count >> _COUNT_BITS]
        calls = {channel.rank: f"{call}({text})", **dict.fromkeys(others, "something else")}
        subject = reports.headline(call, tag, channel)
        raise reports.mismatch(subject, channel, calls, operation.call_site)
    return counts
