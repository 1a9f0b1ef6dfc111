"""The public function, and the choice of its route."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll._arrays.adapters import as_array, library_of, like_input, on_host
from mpicoll._arrays.lazy import AsyncCollectiveTensor, wait_tensor
from mpicoll._calls import byte_order, entry, planning
from mpicoll._calls.batch import open_scopes
from mpicoll._calls.collective import Inputs
from mpicoll._collectives.exchange import after_counts, on_window
from mpicoll._collectives.exchange.arguments import CALL, agreement_on, listed, plain_dest
from mpicoll._collectives.exchange.on_window import MIGRATION
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike, resolve_group

_ARRAYS = frozenset([np.ndarray, AsyncCollectiveTensor])


def exchange(
    self: Any,
    dest: Any,
    group: GroupLike,
    tag: str = "",
    *,
    neighbours: Sequence[int] | None = None,
    config: Config | None = None,
) -> tuple[Any, Any]:
    """Send row i to group rank `dest[i]`. The call waits for its peers.

    Parameters
    ----------
    self : array or list of arrays
        The rows, along dimension 0. Ranks may hold any number. The arrays of a list are equally
        long, may differ in dtype and in the shape of a row, and travel together.
    dest : array of integers
        The group rank for each row.
    group : GroupLike
        The ranks that make the call.
    tag : str
        Names the call. All ranks pass the same.
    neighbours : list of int, optional
        Group ranks that list each other. Rows go only to them or stay, and only they wait for
        each other.
    config : Config, optional
        Its timeout and transport.

    Returns
    -------
    rows : lazy array or list of lazy arrays
        Ordered by their source rank, then as they were ordered there.
    counts : lazy array
        `counts[r]` of the rows came from rank r.

    Raises
    ------
    TypeError, ValueError
        If `dest` does not give a valid rank for each row. Nothing has been sent then.
    CollectiveMismatch
        If the ranks' rows differ in dtype or shape, or their `neighbours` are not mutual.

    Examples
    --------
    >>> rows, counts = exchange(np.array([1, 2, 3]) + 10 * rank, [1, 0, 0], WORLD)
    >>> rows.tolist(), counts.tolist()  # on rank 0
    ([2, 3, 12, 13], [2, 2])
    """
    # Only a call that passed all checks, and took the window, has left a plan to be found here.
    if type(dest) is np.ndarray and not open_scopes:
        if type(self) in _ARRAYS:
            inputs = Inputs((self, dest))
            if found := entry.start_if_planned(
                MIGRATION, inputs, (), group, tag, config, neighbours
            ):
                return found  # type: ignore[no-any-return]
        elif type(self) in (list, tuple) and _ARRAYS.issuperset(map(type, self)):
            inputs = Inputs((*self, dest))
            if found := entry.start_if_planned(
                MIGRATION, inputs, (), group, tag, config, neighbours
            ):
                *columns, counts = found
                return columns, counts
    is_list = isinstance(self, list | tuple) and bool(self) and all(map(_has_rows, self))
    columns, counts = _exchange(self if is_list else [self], dest, group, tag, neighbours, config)
    return columns if is_list else columns[0], counts


def _has_rows(value: Any) -> bool:
    return len(getattr(value, "shape", ())) > 0


def _exchange(
    values: Sequence[Any], dest: Any, group: GroupLike, tag: str, neighbours: Any, config: Any
) -> tuple[list[Any], Any]:
    own_group = resolve_group(CALL, group)
    arrays = given = [as_array(CALL, value)[0] for value in values]
    if not _ARRAYS.issuperset(map(type, given)):
        if any(getattr(array, "requires_grad", False) for array in given):
            return _with_gradients(given, dest, own_group, tag, neighbours, config)
        first, *others = set(map(library_of, given))
        if not others and (on_device := getattr(first, "exchange", None)):
            return on_device(given, dest, own_group, tag, neighbours, config)  # type: ignore[no-any-return]
        arrays = [on_host(CALL, array) for array in given]
    ranks, columns = plain_dest(arrays, dest), list(map(byte_order.native, arrays))
    agreement, near = agreement_on(columns), None if neighbours is None else listed(neighbours)

    if planning.may_block_on_window(CALL, agreement.text, own_group, tag, config, near is not None):
        written = neighbours if isinstance(neighbours, Sequence | np.ndarray) else near
        results, counts = on_window.exchange(columns, ranks, group, tag, written, config)
    else:
        options = own_group, tag, near, config
        results, counts = after_counts.exchange(columns, ranks, agreement, *options)
    results = list(map(byte_order.in_dtype_of, results, arrays))
    if arrays is given:
        return results, counts
    return list(map(like_input, results, given)), like_input(counts, given[0])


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
