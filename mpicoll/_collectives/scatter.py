"""A piece of one rank's array for each."""

from __future__ import annotations

import functools
import itertools
from typing import Any, Literal, overload

import numpy as np

from mpicoll._arguments import axis_of, check_group_rank, integer, optional_integers, split_lengths
from mpicoll._arrays.adapters import like_input
from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls import entry
from mpicoll._calls.collective import Adjoint, Arguments, Collective
from mpicoll._calls.describing import Lengths, common_fields, if_uneven, piece_shape
from mpicoll._calls.ragged import Routing
from mpicoll._collectives.shape_round import announced
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike, resolve_group
from mpicoll._hints import Array, ArrayT, Input, Integers, LazyTensor, TorchTensor
from mpicoll._model.pattern import Flow, Movement, Shape, Spec, cut, whole

_ROUTING = Routing("scatter", "src", is_personal=True)


@overload
def scatter(
    self: TorchTensor,
    scatter_dim: int,
    src: int,
    group: GroupLike,
    tag: str = "",
    *,
    sizes: Integers | None = None,
    shape: Literal["auto"] | None = None,
    out: Array | None = None,
    config: Config | None = None,
) -> LazyTensor: ...
@overload
def scatter(
    self: Input[ArrayT] | None,
    scatter_dim: int,
    src: int,
    group: GroupLike,
    tag: str = "",
    *,
    sizes: Integers | None = None,
    shape: Literal["auto"] | None = None,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor[ArrayT]: ...
def scatter(
    self: Input[Any] | None,
    scatter_dim: int,
    src: int,
    group: GroupLike,
    tag: str = "",
    *,
    sizes: Integers | None = None,
    shape: Literal["auto"] | None = None,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor:
    """Cut one rank's array into pieces, and give each rank one of them.

    Parameters
    ----------
    self : array or None
        On `src`, the whole array. The other ranks pass an array of the same shape and dtype, whose
        values are ignored; `np.broadcast_to` makes one that takes no memory. With `shape="auto"`
        they may pass None.
    scatter_dim : int
        The axis along which the array is cut. Rank r gets piece r.
    src : int
        The rank within the group that sends.
    group : group
        The ranks that make the call, in any form that `ProcessGroup` lists.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    sizes : list of int, optional
        The length of every rank's piece, which may be zero. By default the pieces are equal.
    shape : "auto", optional
        Pass "auto" on all ranks if only `src` knows the shape and dtype. The call then waits until
        it has learnt them, and takes no `out`. All ranks must still pass the same `scatter_dim` and
        `sizes`, written in the same way.
    out : array, optional
        An array to write the result into, which you must not use until the wait.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    lazy array
        This rank's piece. It has the whole array's shape, except along `scatter_dim`.

    Raises
    ------
    IndexError
        If the array has no axis `scatter_dim`.
    ValueError
        If `src` is not a rank of the group, if `sizes` does not add up to the length of the axis,
        or if there is no `sizes` and the ranks cannot share the axis evenly.

    Examples
    --------
    >>> scatter(np.arange(4) * rank, 0, 1, WORLD).tolist()  # on rank 0
    [0, 1]
    """
    if shape is None:
        return entry.launch(SCATTER, self, out, group, tag, config, scatter_dim, src, sizes)
    dim, _, lengths = arguments = _check(scatter_dim, src, sizes)
    own_group = resolve_group("scatter", group)
    channel, note = own_group._channel, f"shape='auto', scatter_dim={dim}"
    pieces_of = functools.partial(_pieces, dim=dim, sizes=lengths, size=channel.size)
    with channel.keeping_step():
        options = src, own_group, tag, shape, out, config, pieces_of, note, lengths or ()
        result, array, own = announced(_ROUTING, self, *options)
        if result is None:
            result = entry.launch(SCATTER, array, None, group, tag, config, *arguments)
        return like_input(result, own)


def _pieces(array: np.ndarray, dim: int, sizes: Lengths, size: int) -> list[np.ndarray]:
    """There are none if the arguments do not fit. The ordinary call then tells all ranks why."""
    try:
        axis = axis_of("scatter", "scatter_dim", dim, array.shape)
        lengths = split_lengths("scatter", "sizes", sizes, array.shape, axis, size)
    except (IndexError, ValueError):
        return []
    before, bounds = (slice(None),) * axis, itertools.accumulate(lengths, initial=0)
    return [array[*before, start:stop] for start, stop in itertools.pairwise(bounds)]


def _check(given_dim: Any, src: Any, sizes: Any) -> Arguments:
    dim, root = integer("scatter", "scatter_dim", given_dim), integer("scatter", "src", src)
    return dim, root, optional_integers("scatter", "sizes", sizes)


def _describe(spec: Spec, group: ProcessGroup, dim: int, src: int, sizes: Lengths) -> Movement:
    check_group_rank("scatter", "src", src, group.size())
    axis = axis_of("scatter", "scatter_dim", dim, spec.shape)
    lengths = split_lengths("scatter", "sizes", sizes, spec.shape, axis, group.size())
    pieces = cut(spec.shape, axis, lengths)
    own = pieces[group.rank()].shape
    return Movement(
        **common_fields("scatter", spec, group),
        agreed=", ".join((f"src={src}, scatter_dim={axis}", *if_uneven(lengths), str(spec))),
        outputs=(Spec(own, spec.dtype),),
        flow=Flow.FEW_TO_FEW,
        sends={rank: [piece] for rank, piece in enumerate(pieces)} if group.rank() == src else {},
        receives={src: [whole(own)]},
    )


def _result_shape(shape: Shape, rank: int, size: int, dim: int, src: int, sizes: Lengths) -> Shape:
    return piece_shape(shape, rank, size, dim, sizes)


def _adjoint(shape: Shape, rank: int, size: int, *arguments: Any) -> Adjoint:
    return Adjoint("gather", arguments, _result_shape(shape, rank, size, *arguments))


SCATTER = Collective("scatter", _check, _describe, _result_shape, _adjoint)
