"""`exchange` within a node, where a rank can see how many rows its peers hold for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll._arrays.lazy import Afterwards, lazy_result
from mpicoll._calls import entry
from mpicoll._calls.batch import Bucket, current_scope
from mpicoll._calls.collective import Inputs, OnHost
from mpicoll._calls.describing import same_shape
from mpicoll._collectives.neighbourhood import bad_destination, listed, neighbourhood
from mpicoll._engine.operation import Operation
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._model.dtypes import dtype_text, is_native
from mpicoll._model.pattern import Migration, Spec

_CALL = "exchange"


def migrate(inputs: Inputs, *call: Any) -> tuple[Any, Any]:
    """The rows and the counts.

    `call` holds the group, tag, config and neighbours, and the text of a list of several arrays.
    """
    rows, counts = entry.start_into(MIGRATION, inputs, (), *call)
    if not is_native(dtype := inputs[0].dtype):
        rows = lazy_result(rows.wait().astype(dtype), None)
    if (scope := current_scope()) is not None:  # it must fail as it would across nodes
        rows = lazy_result(rows.wait(), Bucket(scope, Afterwards(rows, lambda _: None)))
    return rows, counts


def rows_text(kinds: Sequence[tuple[np.dtype[Any], Sequence[int]]]) -> str:
    """From the dtype and the shape of a row, for each array."""
    fields = (f"{dtype_text(x.newbyteorder('='))}{list(map(int, shape))}" for x, shape in kinds)
    return f"rows of {', '.join(fields)}"


def _describe(
    specs: tuple[Spec, Spec], group: ProcessGroup, neighbours: Any, text: str | None
) -> Migration:
    near = None if neighbours is None else neighbourhood(group, tuple(map(int, neighbours)))
    rows = text or rows_text([(specs[0].dtype, specs[0].shape[1:])])
    return Migration(
        name=_CALL,
        agreed=f"among neighbours, {rows}" if near else rows,
        local=near.text if near else "",
        rank=group.rank(),
        size=group.size(),
        inputs=specs,
        outputs=(),
        is_round=True,
        uniform=False,
        ranks=near.ranks if near else None,
    )


def refuse_destination(operation: Operation, row: int) -> None:
    pattern = operation.pattern
    raise bad_destination(operation.inputs[1], row, pattern.rank, pattern.size, pattern.local)


MIGRATION = OnHost(
    "migration",
    lambda neighbours, text: (None if neighbours is None else listed(neighbours), text),
    _describe,
    same_shape,
    adjoint=None,
    arity=2,
)
