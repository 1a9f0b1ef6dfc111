"""Sending each row to a rank of its own, as particles migrate."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll import _tuning
from mpicoll._arrays.adapters import as_array, library_of, like_input, on_host
from mpicoll._arrays.lazy import lazy_result, wait_tensor
from mpicoll._calls import entry, planning
from mpicoll._calls.batch import open_scopes
from mpicoll._calls.collective import Coalesced, Collective, Inputs
from mpicoll._calls.count_round import Agreement, as_round, count_round
from mpicoll._calls.describing import Lengths, as_written, same_shape
from mpicoll._collectives.all_to_all import transpose
from mpicoll._collectives.all_to_all_single import rows_shape
from mpicoll._collectives.migration import MIGRATION, migrate, rows_text
from mpicoll._collectives.neighbourhood import bad_destination, exchange_among, listed
from mpicoll._collectives.wide_exchange import exchange_widely
from mpicoll._config import Config, default_config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike, resolve_group
from mpicoll._model.pattern import Movement, Pattern, Shape, Spec
from mpicoll._native.loader import load

_CALL = "exchange"
_INT64 = np.dtype(np.int64)
_LIST_NAMES = ("rows to each rank", "rows from each rank")


def exchange(
    self: Any,
    dest: Any,
    group: GroupLike,
    tag: str = "",
    *,
    neighbours: Sequence[int] | None = None,
    config: Config | None = None,
) -> tuple[Any, Any]:
    """Send row i to group rank `dest[i]`. Returns `(rows, counts)`.

    Rows arrive ordered by their source rank, then as they were ordered there. `counts[r]` of
    them came from rank r. A list of equally long arrays gives a list of results. The call waits
    for its peers while they exchange the counts. With `neighbours`, a list of group ranks that
    list each other, rows go only to them or stay, and only they wait for each other.

    >>> rows, counts = exchange(np.array([1, 2, 3]) + 10 * rank, [1, 0, 0], WORLD)
    >>> rows.tolist(), counts.tolist()  # on rank 0
    ([2, 3, 12, 13], [2, 2])
    """
    if type(self) is type(dest) is np.ndarray and not open_scopes:
        pair = Inputs((self, dest))
        if found := entry.start_if_planned(
            MIGRATION, pair, (), group, tag, config, neighbours, None
        ):
            return found  # type: ignore[no-any-return]
    return _exchange(self, dest, group, tag, neighbours, config)


def _exchange(
    self: Any, dest: Any, group: GroupLike, tag: str, neighbours: Any, config: Config | None
) -> tuple[Any, Any]:
    own_group = resolve_group(_CALL, group)
    channel, originals = own_group._channel, None
    if type(self) is np.ndarray and type(dest) is np.ndarray and _fit_together(self, dest):
        inputs = Inputs((np.asarray(self, None, "C"), np.asarray(dest, _INT64, "C")))
    else:
        is_list = isinstance(self, list | tuple) and bool(self) and all(map(_has_rows, self))
        originals = [as_array(_CALL, value)[0] for value in (self if is_list else [self])]
        if any(getattr(rows, "requires_grad", False) for rows in originals):
            results, counts = _with_gradients(originals, dest, group, tag, neighbours, config)
            return results if is_list else results[0], counts
        first, *others = set(map(library_of, originals))
        if not others and (on_device := getattr(first, "exchange", None)):
            rows, counts = on_device(originals, dest, own_group, tag, neighbours, config)
            return rows if is_list else rows[0], counts
        inputs = _plain_inputs(originals, dest)
    if not channel.is_open:
        _open(inputs, own_group, tag, config)
    on_window = channel.window and getattr(config or default_config(), "transport", "") != "mpi"
    on_window = on_window and (neighbours is not None or channel.topology.has_room_for_any_size)
    if on_window and originals is None:
        return migrate(inputs, group, tag, config, neighbours, None)
    since = channel.started
    try:  # `keeping_step` would add a tenth to a small call
        send = _one_by_one if on_window else _after_counts
        results, counts = send(inputs, neighbours, own_group, tag, config)
    except BaseException as error:
        if not on_window or len(inputs) > 2:
            channel.note_failure(since, error)
        raise
    if originals is None:
        return results[0], counts
    results = list(map(like_input, results, originals))
    return results if is_list else results[0], like_input(counts, originals[0])


def _with_gradients(
    arrays: list[Any], dest: Any, group: GroupLike, tag: str, neighbours: Any, config: Config | None
) -> tuple[list[Any], Any]:
    """The adjoint is an exchange too: each row's gradient goes back to where the row came from."""
    tracked = [at for at, rows in enumerate(arrays) if getattr(rows, "requires_grad", False)]
    library: Any = library_of(arrays[tracked[0]])
    plain = [library.detached(_CALL, x) if at in tracked else x for at, x in enumerate(arrays)]
    results, counts = _exchange(plain, dest, group, tag, neighbours, config)
    # These are copies, since the caller may overwrite what it has passed and got.
    ranks, near = np.array(on_host(_CALL, dest)), None if neighbours is None else listed(neighbours)
    received = np.array(on_host(_CALL, counts))

    def adjoint(gradients: list[Any]) -> list[Any]:
        sources = np.repeat(np.arange(len(received)), received)
        label = f"backward of {_CALL} {tag}".strip()
        returned, _ = _exchange(gradients, sources, group, label, near, config)
        places = np.empty(len(ranks), _INT64)
        places[ranks.argsort(kind="stable")] = np.arange(len(ranks))
        return [wait_tensor(rows)[places] for rows in returned]

    connected = library.connect(
        [results[at] for at in tracked], [arrays[at] for at in tracked], adjoint
    )
    for at, result in zip(tracked, connected, strict=True):
        results[at] = result
    return results, counts


def _open(inputs: Inputs, group: ProcessGroup, tag: str, config: Config | None) -> None:
    """The way of the rows depends on where the group's ranks lie."""
    planning.check_options(_CALL, tag, config)
    fields = {"rank": group.rank(), "size": group.size(), "inputs": (), "outputs": ()}
    call = Pattern(name=_CALL, agreed=_agreement_on(inputs).text, **fields)  # type: ignore[arg-type]
    planning.open_group(group, call, tag, config)


def _one_by_one(inputs: Inputs, neighbours: Any, *options: Any) -> tuple[list[Any], Any]:
    text = _agreement_on(inputs).text if len(inputs) > 2 else None
    near = None if neighbours is None else listed(neighbours)
    pairs = [migrate(Inputs((rows, inputs[1])), *options, near, text) for rows in inputs[::2]]
    return [rows for rows, _ in pairs], pairs[0][1]


def _after_counts(inputs: Inputs, neighbours: Any, *options: Any) -> tuple[list[Any], Any]:
    if neighbours is None:
        results, counts = _among_all(inputs, _agreement_on(inputs), *options)
    else:
        results, counts = exchange_among(neighbours, inputs, _agreement_on(inputs), *options)
    return results, lazy_result(counts, None)


def _among_all(
    inputs: Inputs, agreement: Agreement, group: ProcessGroup, tag: str, config: Config | None
) -> tuple[list[Any], np.ndarray]:
    size, dest = group._channel.size, inputs[1]
    counts, marked = np.empty(size, _INT64), np.empty(size, _INT64)
    bad = load("routing.count_rows").call((dest, counts, marked), agreement.mark)
    if bad >= 0:
        raise bad_destination(dest, bad, group.rank(), size)
    if size > _tuning.WIDE_GROUP:
        return exchange_widely(inputs, counts, marked, agreement, group, tag, config), counts
    sent = counts.tolist()
    received = count_round(_COUNT_ROUND, marked, counts, agreement, group, tag, config)
    return entry.launch(_EACH, inputs, None, group, tag, config, received, sent), counts


def _fit_together(rows: np.ndarray, dest: np.ndarray) -> bool:
    """Whether `_plain_inputs` would find nothing to refuse."""
    is_usual = dest.ndim == 1 and dest.dtype.kind in "iu" and not rows.dtype.hasobject
    return is_usual and rows.shape[:1] == dest.shape


def check_dest(arrays: list[Any], ranks: Any) -> None:
    if ranks.dtype.kind not in "iu" and ranks.size:
        raise TypeError(f"{_CALL}: dest has dtype {ranks.dtype}, but must hold ranks as integers")
    for array in arrays:
        if ranks.ndim != 1 or tuple(array.shape[:1]) != ranks.shape:
            raise ValueError(
                f"{_CALL}: dest has shape {ranks.shape}, but must give one rank for each row "
                f"of an input of shape {tuple(array.shape)}"
            )


def _plain_inputs(arrays: list[Any], dest: Any) -> Inputs:
    """Each array followed by the ranks of its rows, as `Pattern.paired` wants them."""
    check_dest(arrays, ranks := on_host(_CALL, dest, "dest"))
    order = np.asarray(ranks, _INT64, "C")
    return Inputs(
        x for rows in arrays for x in (np.asarray(on_host(_CALL, rows), None, "C"), order)
    )


def _has_rows(value: Any) -> bool:
    return len(getattr(value, "shape", ())) > 0


def _agreement_on(inputs: Inputs) -> Agreement:
    return _agreement(*[(rows.dtype, rows.shape[1:]) for rows in inputs[::2]])


@functools.lru_cache
def _agreement(*kinds: tuple[np.dtype[Any], Shape]) -> Agreement:
    for dtype, _ in kinds:
        as_array(_CALL, np.empty(0, dtype))  # refuses Python objects
    return Agreement.on(_CALL, rows_text(kinds))


def _describe_round(spec: Spec, group: ProcessGroup, call: str, rows: str) -> Pattern:
    counts = transpose(call, spec, group, (0, 0), _LIST_NAMES, None, None)
    return as_round(counts, rows, agreed=f"counts for {rows}", local="")


def _describe(spec: Spec, group: ProcessGroup, received: Lengths, sent: Lengths) -> Movement:
    return transpose(_CALL, spec, group, (0, 0), _LIST_NAMES, sent, received)


_COUNT_ROUND = Collective("counts of exchange", as_written, _describe_round, same_shape, None)
_ROWS = Collective(_CALL, as_written, _describe, rows_shape, adjoint=None)
_EACH = Coalesced(
    _CALL, _ROWS, lambda count, *lists: [tuple(map(tuple, lists))] * (count // 2), is_paired=True
)
