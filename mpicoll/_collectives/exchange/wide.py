"""The operations of `after_counts` on a wide group, whose plans have no steps for single peers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll import _tuning
from mpicoll._calls import entry
from mpicoll._calls.collective import Collective, Inputs, OnHost
from mpicoll._calls.count_round import as_round
from mpicoll._calls.describing import as_written, common_fields, same_shape
from mpicoll._collectives.exchange.arguments import CALL
from mpicoll._config import Config
from mpicoll._errors import CollectiveError
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._model.pattern import Pattern, Spec, WideAllToAll, with_entry


def check_sent(rows: int) -> None:
    if rows > _tuning.MAX_COUNT:
        raise ValueError(_too_many(rows))


def launch(
    messages: np.ndarray,
    sent: list[int],
    received: list[int],
    group: ProcessGroup,
    tag: str,
    config: Config | None,
) -> Any:
    """The lazy result has room for `received[rank]` rows of this rank's own, which are not sent."""
    if (total := sum(received)) > _tuning.MAX_COUNT:
        raise CollectiveError(_too_many(total))
    table = np.empty((4, len(sent)), np.intc)
    counts, offsets = table[::2], table[1::2]
    counts[0], counts[1] = sent, received
    offsets[:] = counts.cumsum(1) - counts
    counts[1, group._channel.rank] = 0
    return entry.launch(_ROWS, Inputs((messages, table)), None, group, tag, config, [total])[0]


def _too_many(rows: int) -> str:
    return (
        f"{CALL}: on more than {_tuning.WIDE_GROUP} ranks, each may send and get at most "
        f"{_tuning.MAX_COUNT} rows, not {rows}; make several calls"
    )


def _describe_round(spec: Spec, group: ProcessGroup, call: str, rows: str) -> Pattern:
    # The marks tell whether the rows agree, and leave nothing in flight if they do not.
    fields = {"agreed": "counts", "local": f"for {rows}", "outputs": (spec,), "uniform": False}
    return as_round(WideAllToAll(**common_fields(call, spec, group), **fields), rows)  # type: ignore[arg-type]


def _describe(specs: tuple[Spec, ...], group: ProcessGroup, total: Sequence[int]) -> Pattern:
    rows = specs[0]
    return WideAllToAll(
        name=CALL,
        rank=group.rank(),
        size=group.size(),
        inputs=specs,
        agreed=rows.text(0),
        local=f"{rows.shape[0]} rows to send, and {total[0]} to come",
        outputs=(Spec(with_entry(rows.shape, 0, total[0]), rows.dtype),),
        uniform=False,
    )


ROUND = Collective("counts of a wide exchange", as_written, _describe_round, same_shape, None)
_ROWS = OnHost(
    "wide exchange",
    lambda total: (tuple(total),),
    _describe,
    lambda shape, rank, size, total: with_entry(shape, 0, total[0]),
    adjoint=None,
    arity=2,
)
