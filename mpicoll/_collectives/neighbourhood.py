"""`exchange` among neighbours, whose cost does not depend on the size of the group."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll._arguments import check_group_rank, integers
from mpicoll._calls import entry
from mpicoll._calls.collective import Coalesced, Collective, Inputs, Shared
from mpicoll._calls.count_round import Agreement, as_round, count_round
from mpicoll._calls.describing import as_written, common_fields, same_shape
from mpicoll._config import Config, default_config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._model.pattern import Flow, Movement, Pattern, Spec, cut, with_entry
from mpicoll._native.loader import load

_CALL = "exchange"
_INT64 = np.dtype(np.int64)


class _Neighbourhood(Shared):
    def __init__(self, group: ProcessGroup, listed: tuple[int, ...]) -> None:
        for rank in listed:
            check_group_rank(_CALL, "an entry of neighbours", rank, group.size())
        #: With this rank among them.
        self.ranks = sorted({group.rank(), *listed})
        self.as_array = np.array(self.ranks, _INT64)
        self.text = f"neighbours={[rank for rank in self.ranks if rank != group.rank()]}"


neighbourhood = functools.lru_cache(_Neighbourhood)
_INT = frozenset([int])


def exchange_among(
    neighbours: Any,
    inputs: Inputs,
    agreement: Agreement,
    group: ProcessGroup,
    tag: str,
    config: Any,
) -> tuple[list[Any], np.ndarray]:
    """`inputs` holds each array followed by `dest`. Gives the lazy rows, and the counts."""
    is_plain = type(neighbours) in (list, tuple) and _INT.issuperset(map(type, neighbours))
    near = neighbourhood(group, tuple(neighbours) if is_plain else listed(neighbours))
    dest, channel, count = inputs[1], group._channel, len(near.ranks)
    places, counts, marked = (
        np.empty(len(dest), _INT64),
        np.empty(count, _INT64),
        np.empty(count, _INT64),
    )
    arrays = places, counts, marked, dest, near.as_array
    if (bad := load("routing.count_among").call(arrays, agreement.mark)) >= 0:
        raise bad_destination(dest, bad, channel.rank, channel.size, near.text)
    sent = counts.tolist()
    options = group, tag, _for_roll_call(config), near.ranks, near
    received = count_round(_ROLL_CALL, marked, counts, agreement, *options)
    inputs = Inputs(
        (inputs[0], places)
        if len(inputs) == 2
        else [x for rows in inputs[::2] for x in (rows, places)]
    )
    results = entry.launch(_EACH, inputs, None, group, tag, config, near, received, sent)
    if count < channel.size:
        counts, by_place = np.zeros(channel.size, _INT64), counts
        counts[near.as_array] = by_place
    return results, counts


def bad_destination(dest: np.ndarray, row: int, rank: int, size: int, near: str = "") -> ValueError:
    subject = f"{_CALL}: dest[{row}]={dest[row]}"
    if not near:
        return ValueError(f"{subject} must be a rank within the group, 0 to {size - 1}")
    return ValueError(
        f"{subject} is neither this rank, {rank}, nor among {near}; "
        "list that rank, and this one in its list"
    )


def listed(neighbours: Any) -> tuple[int, ...]:
    is_set = isinstance(neighbours, set | frozenset)
    return integers(_CALL, "neighbours", list(neighbours) if is_set else neighbours)


def _for_roll_call(config: Any) -> Any:
    """MPI alone could not tell a rank that its neighbour does not list it."""
    own = config or default_config()
    return _on_any_transport(own) if getattr(own, "transport", "") == "mpi" else config


@functools.lru_cache
def _on_any_transport(config: Config) -> Config:
    return dataclasses.replace(config, transport="auto")


def _movement(
    spec: Spec,
    group: ProcessGroup,
    near: _Neighbourhood,
    received: Sequence[int],
    sent: Sequence[int],
) -> Movement:
    joined = with_entry(spec.shape, 0, sum(received))
    sends, receives = (
        {rank: [box] for rank, box in zip(near.ranks, cut(shape, 0, lengths), strict=True)}
        for shape, lengths in ((spec.shape, sent), (joined, received))
    )
    return Movement(
        **common_fields(_CALL, spec, group),
        agreed=f"among neighbours, {spec.text(0)}",
        local=f"{near.text}, rows to each={list(sent)}, rows from each={list(received)}",
        outputs=(Spec(joined, spec.dtype),),
        uniform=False,
        flow=Flow.NEIGHBOURS,
        sends=sends,
        receives=receives,
    )


def _describe_roll_call(
    spec: Spec, group: ProcessGroup, call: str, rows: str, near: _Neighbourhood
) -> Pattern:
    ones = [1] * len(near.ranks)
    counts, agreed = _movement(spec, group, near, ones, ones), f"counts among neighbours for {rows}"
    return as_round(counts, rows, agreed=agreed, local=near.text)


_ROLL_CALL = Collective("roll call", as_written, _describe_roll_call, same_shape, adjoint=None)
_ROWS = Collective(
    "exchange among neighbours",
    as_written,
    _movement,
    lambda shape, rank, size, near, received, sent: with_entry(shape, 0, sum(received)),
    adjoint=None,
)
_EACH = Coalesced(
    _CALL,
    _ROWS,
    lambda count, near, *lists: [(near, *map(tuple, lists))] * (count // 2),
    is_paired=True,
)
