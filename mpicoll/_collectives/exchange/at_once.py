"""`exchange` as one operation, in which each rank tells its peers how many rows it has for them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll._calls import entry
from mpicoll._calls.batch import as_if_pending
from mpicoll._calls.collective import Inputs, OnHost, Part
from mpicoll._calls.describing import same_shape
from mpicoll._collectives.exchange.arguments import (
    CALL,
    bad_destination,
    listed,
    neighbourhood,
    row_type,
)
from mpicoll._config import Config
from mpicoll._engine.operation import Operation
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._model.pattern import Migration, Spec
from mpicoll._transports.topology import Topology


def serves(transport: str, topology: Topology, has_neighbours: bool) -> bool:
    """All ranks answer alike. Between larger nodes, a message for each rank would be too many."""
    if transport == "shm":
        return has_neighbours or topology.has_room_for_any_size
    return transport != "mpi" and topology.may_mix and (has_neighbours or transport == "pairs")


def exchange(
    columns: Sequence[np.ndarray],
    dest: np.ndarray,
    group: GroupLike,
    tag: str,
    neighbours: Any,
    config: Config | None,
) -> tuple[list[Any], Any]:
    """`group` and `neighbours` are as written, which is how the next call looks for the plan."""
    inputs = Inputs((*columns, dest))
    *results, counts = entry.start_into(MIGRATION, inputs, (), group, tag, config, neighbours)
    return list(map(as_if_pending, results)), counts


def refuse_destination(operation: Operation, row: int) -> None:
    pattern = operation.pattern
    raise bad_destination(operation.inputs[-1], row, pattern.rank, pattern.size, pattern.local)


def _check(neighbours: Any) -> tuple[Any]:
    return (None if neighbours is None else listed(neighbours),)


def _describe(specs: tuple[Spec, ...], group: ProcessGroup, neighbours: Any) -> Migration:
    *columns, dest = specs
    # Asking makes it a requirement of the plan, which so serves no call that should be refused.
    if any(column.shape[0] != dest.shape[0] for column in columns):
        raise AssertionError("the inputs of a Migration must be equally long")
    near = None if neighbours is None else neighbourhood(group, tuple(map(int, neighbours)))
    rows = row_type(Spec((0, *map(int, x.shape[1:])), x.dtype) for x in columns).agreement.text
    return Migration(
        name=CALL,
        agreed=f"among neighbours, {rows}" if near else rows,
        local=near.text if near else "",
        rank=group.rank(),
        size=group.size(),
        inputs=specs,
        is_round=True,
        ranks=near.ranks if near else None,
    )


@functools.cache
def _with_arity(count: int) -> OnHost:
    return OnHost(CALL, _check, _describe, same_shape, adjoint=None, arity=count)


class _OnAllInputs(OnHost):
    """However many inputs a call has, they make one pattern."""

    def parts(self, count: int, *arguments: Any) -> tuple[Part, ...]:
        return _with_arity(count).parts(count, *arguments)


MIGRATION = _OnAllInputs(CALL, _check, _describe, same_shape, adjoint=None)
