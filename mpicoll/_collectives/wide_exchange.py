"""`exchange` on a wide group, whose plans have no steps for single peers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll import _tuning
from mpicoll._calls import entry
from mpicoll._calls.collective import Collective, Inputs, OnHost
from mpicoll._calls.count_round import Agreement, as_round, count_round
from mpicoll._calls.describing import as_written, common_fields, same_shape
from mpicoll._errors import CollectiveError
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._model.pattern import Pattern, Sorting, Spec, with_entry

_CALL = "exchange"


def exchange_widely(
    inputs: Inputs, counts: np.ndarray, marked: np.ndarray, agreement: Agreement, *options: Any
) -> list[Any]:
    """`counts` holds the rows for each rank, and is given those from each."""
    if len(inputs[0]) > _tuning.MAX_COUNT:
        raise ValueError(_too_many(len(inputs[0])))
    sent, dest = counts.copy(), inputs[1]
    total = sum(count_round(WIDE_ROUND, marked, counts, agreement, *options))
    if total > _tuning.MAX_COUNT:
        raise CollectiveError(_too_many(total))
    calls = (Inputs((rows, dest, sent, counts)) for rows in inputs[::2])
    return [entry.launch(WIDE_ROWS, arrays, None, *options, [total])[0] for arrays in calls]


def _too_many(rows: int) -> str:
    return (
        f"{_CALL}: on more than {_tuning.WIDE_GROUP} ranks, each may send and get at most "
        f"{_tuning.MAX_COUNT} rows, not {rows}; make several calls"
    )


def _describe_round(spec: Spec, group: ProcessGroup, call: str, rows: str) -> Pattern:
    # The marks tell whether the rows agree, and leave nothing in flight if they do not.
    fields = {"agreed": "counts", "local": f"for {rows}", "outputs": (spec,), "uniform": False}
    return as_round(Sorting(**common_fields(call, spec, group), **fields), rows)  # type: ignore[arg-type]


def _describe(specs: tuple[Spec, ...], group: ProcessGroup, total: Sequence[int]) -> Pattern:
    rows = specs[0]
    return Sorting(
        name=_CALL,
        rank=group.rank(),
        size=group.size(),
        inputs=specs,
        agreed=rows.text(0),
        local=f"{rows.shape[0]} rows in all, and {total[0]} to come",
        outputs=(Spec(with_entry(rows.shape, 0, total[0]), rows.dtype),),
        uniform=False,
    )


WIDE_ROUND = Collective("counts of a wide exchange", as_written, _describe_round, same_shape, None)
WIDE_ROWS = OnHost(
    "wide exchange",
    lambda total: (tuple(total),),
    _describe,
    lambda shape, rank, size, total: with_entry(shape, 0, total[0]),
    adjoint=None,
    arity=4,
)
