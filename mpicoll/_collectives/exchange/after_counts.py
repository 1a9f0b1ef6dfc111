"""`exchange` as two operations: a round of counts, and then a message for each peer.

Among neighbours, its cost does not depend on the size of the group.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from mpicoll import _tuning
from mpicoll._arrays.lazy import Afterwards, lazy_result
from mpicoll._calls import entry, planning
from mpicoll._calls.collective import Collective
from mpicoll._calls.count_round import as_round, count_round
from mpicoll._calls.describing import as_written, common_fields, same_shape
from mpicoll._collectives.exchange import wide
from mpicoll._collectives.exchange.arguments import (
    CALL,
    Neighbourhood,
    RowType,
    bad_destination,
    neighbourhood,
)
from mpicoll._config import Config, default_config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._model.pattern import Flow, Movement, Pattern, Spec, cut, with_entry
from mpicoll._native.loader import load
from mpicoll._native.memory import pool
from mpicoll._native.row_layout import SortedRows, work_words

_BYTE, _INT64 = np.dtype(np.uint8), np.dtype(np.int64)
_LEAVING = SortedRows._fields.index("leaving")


def exchange(
    columns: Sequence[np.ndarray],
    dest: np.ndarray,
    rows: RowType,
    group: ProcessGroup,
    tag: str,
    neighbours: tuple[int, ...] | None,
    config: Config | None,
) -> tuple[list[Any], Any]:
    channel, agreement, kernels = group._channel, rows.agreement, _kernels()
    near = None if neighbours is None else neighbourhood(group, neighbours)
    peers, own = (len(near.ranks), near.own_place) if near else (channel.size, channel.rank)
    work = pool.empty((work_words(len(dest), peers),), _INT64)
    counts, marked = np.empty(peers, _INT64), np.empty(peers, _INT64)
    arrays = dest, near.as_array if near else counts, work, counts, marked
    bad_row = kernels.sort_rows(arrays, channel.rank, channel.size, agreement.mark)
    if bad_row >= 0:
        raise bad_destination(dest, bad_row, channel.rank, channel.size, near.text if near else "")
    leaving, is_lone = work.item(_LEAVING), len(columns) == 1
    row, dtype = (columns[0].shape[1:], columns[0].dtype) if is_lone else ((rows.nbytes,), _BYTE)
    messages = pool.empty((leaving, *row), dtype)
    kernels.pack_rows((*columns, work, messages))
    staying, is_wide = len(dest) - leaving, not near and channel.size > _tuning.WIDE_GROUP
    if is_wide:
        wide.check_sent(leaving)

    sent, since = counts.tolist(), channel.started  # the round replaces them by those that arrive
    try:  # `keeping_step` would add a tenth to a small call
        if near:
            options = group, tag, _for_roll_call(config), near.ranks, near
            received = count_round(_ROUND, marked, counts, agreement, *options)
        elif is_wide:
            received = count_round(wide.ROUND, marked, counts, agreement, group, tag, config)
        else:
            received = count_round(_ROUND, marked, counts, agreement, group, tag, config, (), None)
        counts[own], first_own = staying, sum(received[:own])
        # A lone column arrives in its result, around a gap for the rows that stay.
        received[own] = staying if is_lone else 0
        sending = group, tag, planning.for_temporary(config, messages.nbytes // peers)
        if is_wide:
            arriving = wide.launch(messages, sent, received, *sending)
        else:
            arriving = entry.launch(_ROWS, messages, None, *sending, near, received, sent)
        results = [arriving] if is_lone else _unpacked(columns, arriving, counts, own)
        kernels.keep_rows((*columns, *[x._array for x in results], work), first_own)
    except BaseException as error:
        channel.note_failure(since, error)
        raise
    if near and peers < channel.size:
        counts, by_place = np.zeros(channel.size, _INT64), counts
        counts[near.as_array] = by_place
    return results, lazy_result(counts, None)


@functools.cache
def _kernels() -> SimpleNamespace:
    names = "sort_rows", "pack_rows", "keep_rows", "unpack_rows"
    return SimpleNamespace(**{name: load(f"rows.{name}").call for name in names})


def _unpacked(
    columns: Sequence[np.ndarray], arriving: Any, counts: np.ndarray, own: int
) -> list[Any]:
    """Lazy results, into which the first wait for any of them copies the messages."""
    length = len(arriving._array) + counts.item(own)
    outputs = [pool.empty((length, *column.shape[1:]), column.dtype) for column in columns]
    by_peer, unpack = counts.copy(), _kernels().unpack_rows  # the caller gets `counts`
    pending = Afterwards(arriving, lambda messages: unpack((*outputs, messages, by_peer), own))
    return [lazy_result(output, pending) for output in outputs]


def _for_roll_call(config: Any) -> Any:
    """MPI alone could not tell a rank that its neighbour does not list it."""
    return (
        _on_any_transport(own) if (own := config or default_config()).transport == "mpi" else config
    )


@functools.lru_cache
def _on_any_transport(config: Config) -> Config:
    return dataclasses.replace(config, transport="auto")


def _movement(
    spec: Spec,
    group: ProcessGroup,
    near: Neighbourhood | None,
    received: Sequence[int],
    sent: Sequence[int],
) -> Movement:
    ranks = near.ranks if near else range(group.size())
    joined = with_entry(spec.shape, 0, sum(received))
    sends, receives = (
        {rank: [box] for rank, box in zip(ranks, cut(shape, 0, lengths), strict=True)}
        for shape, lengths in ((spec.shape, sent), (joined, received))
    )
    counts = f"rows to each={list(sent)}, rows from each={list(received)}"
    return Movement(
        **common_fields(CALL, spec, group),
        agreed=f"among neighbours, {spec.text(0)}" if near else spec.text(0),
        local=f"{near.text}, {counts}" if near else counts,
        outputs=(Spec(joined, spec.dtype),),
        uniform=False,
        flow=Flow.NEIGHBOURS if near else Flow.ALL_TO_ALL,
        sends=sends,
        receives=receives,
    )


def _describe_round(
    spec: Spec, group: ProcessGroup, call: str, rows: str, near: Neighbourhood | None
) -> Pattern:
    ones = [1] * (len(near.ranks) if near else group.size())
    agreed = f"counts among neighbours for {rows}" if near else f"counts for {rows}"
    counts = _movement(spec, group, near, ones, ones)
    return as_round(counts, rows, agreed=agreed, local=near.text if near else "")


def _describe_rows(spec: Spec, group: ProcessGroup, *arguments: Any) -> Movement:
    """The rows that stay are no message, so the pattern leaves their place alone."""
    movement = _movement(spec, group, *arguments)
    del movement.sends[group.rank()], movement.receives[group.rank()]
    return movement


_ROUND = Collective("counts of exchange", as_written, _describe_round, same_shape, adjoint=None)
_ROWS = Collective(
    "rows of exchange",
    lambda near, received, sent: (near, tuple(received), tuple(sent)),
    _describe_rows,
    lambda shape, rank, size, near, received, sent: with_entry(shape, 0, sum(received)),
    adjoint=None,
)
