"""The public function, and the choice of its route."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, overload

import numpy as np

from mpicoll._arrays.adapters import as_array, holds_arrays, library_of, like_input, on_host
from mpicoll._arrays.lazy import AsyncCollectiveTensor, wait_tensor
from mpicoll._calls import byte_order, entry, planning
from mpicoll._calls.batch import open_scopes
from mpicoll._calls.collective import Inputs
from mpicoll._collectives.exchange import after_counts, at_once
from mpicoll._collectives.exchange.arguments import CALL, RowType, listed, plain_dest, row_type
from mpicoll._collectives.exchange.at_once import MIGRATION
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike, resolve_group
from mpicoll._hints import (
    ArrayOfAnyDtype,
    ArrayT,
    InputOfAnyDtype,
    Integers,
    LazyTensor,
    TorchTensor,
)

_ARRAYS = frozenset([np.ndarray, AsyncCollectiveTensor])
_NDARRAY = frozenset([np.ndarray])


@overload
def exchange(
    self: TorchTensor,
    dest: Integers,
    group: GroupLike,
    tag: str = "",
    *,
    neighbours: Integers | None = None,
    config: Config | None = None,
) -> tuple[LazyTensor, LazyTensor]: ...
@overload
def exchange(
    self: Sequence[TorchTensor],
    dest: Integers,
    group: GroupLike,
    tag: str = "",
    *,
    neighbours: Integers | None = None,
    config: Config | None = None,
) -> tuple[list[LazyTensor], LazyTensor]: ...
@overload
def exchange(
    self: Sequence[ArrayOfAnyDtype[ArrayT]],
    dest: Integers,
    group: GroupLike,
    tag: str = "",
    *,
    neighbours: Integers | None = None,
    config: Config | None = None,
) -> tuple[list[AsyncCollectiveTensor[ArrayT]], AsyncCollectiveTensor[ArrayT]]: ...
@overload
def exchange(
    self: InputOfAnyDtype[ArrayT],
    dest: Integers,
    group: GroupLike,
    tag: str = "",
    *,
    neighbours: Integers | None = None,
    config: Config | None = None,
) -> tuple[AsyncCollectiveTensor[ArrayT], AsyncCollectiveTensor[ArrayT]]: ...
def exchange(
    self: Any,
    dest: Integers,
    group: GroupLike,
    tag: str = "",
    *,
    neighbours: Integers | None = None,
    config: Config | None = None,
) -> tuple[Any, AsyncCollectiveTensor]:
    """Send each row to the rank that `dest` names for it, as when particles migrate.

    No rank needs to know how many rows it will receive. To find that out, the call waits for the
    other ranks. It copies every row that it is given, so it is quickest if you pass only the rows
    that leave.

    Parameters
    ----------
    self : array or list of arrays
        The rows, along axis 0. Each rank may have any number of them. The arrays of a list travel
        together. They must be equally long, but may differ in dtype and in their other axes.
    dest : array of int
        Entry i is the rank within the group to which row i goes.
    group : group
        The ranks that make the call, in any form that `ProcessGroup` lists.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    neighbours : list of int, optional
        The only other ranks to which rows may go, such as `DeviceMesh.neighbours` returns. This
        rank then waits only for them, although all ranks of the group still make the call. If rank
        A lists B, then B must list A.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    rows : lazy array or list of lazy arrays
        The rows that arrived, ordered by the rank that sent them. Those from one rank keep their
        order. A list of arrays gives a list.
    counts : lazy array
        Entry r is the number of rows that came from rank r.

    Raises
    ------
    TypeError, ValueError
        If `dest` does not give a valid rank for each row. Nothing has been sent then.
    CollectiveMismatch
        If the ranks' rows differ in dtype or shape, or their `neighbours` are not mutual.

    Notes
    -----
    Suppose that rank A lists B as a neighbour, but B does not list A. If they share a node, A
    raises at once. Otherwise B raises at its next long wait in mpicoll or at its exit, and the
    group refuses further calls.

    On more than 256 ranks, a rank may send or receive at most 2³¹ - 1 rows.

    Examples
    --------
    >>> rows, counts = exchange(np.array([1, 2, 3]) + 10 * rank, [1, 0, 0], WORLD)
    >>> rows.tolist(), counts.tolist()  # on rank 0
    ([2, 3, 12, 13], [2, 2])
    """
    is_array = type(self) in _ARRAYS
    is_list = not is_array and isinstance(self, (list, tuple)) and holds_arrays(self)
    # Only a call that passed all checks, and took one operation, has left a plan to be found here.
    if type(dest) is np.ndarray and not open_scopes and (is_array or is_list):
        inputs = Inputs((*self, dest) if is_list else (self, dest))
        if found := entry.start_if_planned(MIGRATION, inputs, (), group, tag, config, neighbours):
            return (list(found[:-1]), found[-1]) if is_list else found
    columns, counts = _exchange(self if is_list else [self], dest, group, tag, neighbours, config)
    return columns if is_list else columns[0], counts


def _exchange(
    values: Sequence[Any], dest: Any, group: GroupLike, tag: str, neighbours: Any, config: Any
) -> tuple[list[Any], Any]:
    options = group, tag, neighbours, config
    if _NDARRAY.issuperset(map(type, values)) and (rows := row_type(values)).is_plain:
        return _on_route(values, dest, rows, *options)
    own_group, given = resolve_group(CALL, group), [as_array(CALL, x)[0] for x in values]
    if any(getattr(array, "requires_grad", False) for array in given):
        return _with_gradients(given, dest, own_group, tag, neighbours, config)
    first, *others = set(map(library_of, given))
    if not others and (on_device := getattr(first, "exchange", None)):
        return on_device(given, dest, own_group, tag, neighbours, config)
    arrays = [on_host(CALL, array) for array in given]
    columns = list(map(byte_order.native, arrays))
    results, counts = _on_route(columns, dest, row_type(columns), *options)
    converted = map(byte_order.in_dtype_of, results, arrays)
    return list(map(like_input, converted, given)), like_input(counts, given[0])


def _on_route(
    columns: Sequence[np.ndarray],
    dest: Any,
    rows: RowType,
    group: GroupLike,
    tag: str,
    neighbours: Any,
    config: Config | None,
) -> tuple[list[Any], Any]:
    own_group, ranks = resolve_group(CALL, group), plain_dest(columns, dest)
    near, text = None if neighbours is None else listed(neighbours), rows.agreement.text
    transport = planning.transport_for(CALL, text, own_group, tag, config, near is not None)
    if at_once.serves(transport, own_group._channel.topology, near is not None):
        written = neighbours if isinstance(neighbours, Sequence | np.ndarray) else near
        return at_once.exchange(columns, ranks, group, tag, written, config)
    return after_counts.exchange(columns, ranks, rows, own_group, tag, near, config)


def _with_gradients(
    arrays: list[Any], dest: Any, group: ProcessGroup, tag: str, neighbours: Any, config: Any
) -> tuple[list[Any], Any]:
    """The adjoint is an exchange too: each row's gradient goes back to where the row came from."""
    tracked = [at for at, rows in enumerate(arrays) if getattr(rows, "requires_grad", False)]
    library: Any = library_of(arrays[tracked[0]])
    plain = [library.detached(CALL, x) if at in tracked else x for at, x in enumerate(arrays)]
    near = None if neighbours is None else listed(neighbours)
    results, counts = _exchange(plain, dest, group, tag, near, config)
    # These are copies, since the caller may overwrite what it has passed and got.
    ranks, received = np.array(on_host(CALL, dest)), np.array(on_host(CALL, counts))

    def adjoint(gradients: list[Any]) -> list[Any]:
        sources = np.repeat(np.arange(len(received)), received)
        label = f"backward of {CALL} {tag}".strip()
        returned, _ = _exchange(gradients, sources, group, label, near, config)
        places = np.empty(len(ranks), np.int64)
        places[ranks.argsort(kind="stable")] = np.arange(len(ranks))
        return [wait_tensor(rows)[places] for rows in returned]

    connected = library.connect(
        [results[at] for at in tracked], [arrays[at] for at in tracked], adjoint
    )
    for at, result in zip(tracked, connected, strict=True):
        results[at] = result
    return results, counts
