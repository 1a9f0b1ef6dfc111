"""Joining the ranks' arrays on every rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, overload

from mpicoll._arguments import axis_of, integer, joined_lengths, optional_integers
from mpicoll._arrays.adapters import array_list
from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls import entry
from mpicoll._calls.collective import Adjoint, Arguments, Coalesced, Collective, Inputs
from mpicoll._calls.describing import Lengths, common_fields, joined_shape
from mpicoll._collectives.size_round import with_found_sizes
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._hints import Array, ArrayT, Input, InputOfAnyDtype, Integers, LazyTensor, TorchTensor
from mpicoll._model.lengths import all_equal
from mpicoll._model.pattern import Flow, Movement, Shape, Spec, cut, whole, with_entry

Sizes: TypeAlias = Integers | Literal["auto"] | None
_CALL = "all_gather_single"


@overload
def all_gather_single(
    self: TorchTensor,
    gather_dim: int,
    group: GroupLike,
    tag: str = "",
    *,
    sizes: Sizes = None,
    out: Array | None = None,
    config: Config | None = None,
) -> LazyTensor: ...
@overload
def all_gather_single(
    self: Input[ArrayT],
    gather_dim: int,
    group: GroupLike,
    tag: str = "",
    *,
    sizes: Sizes = None,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor[ArrayT]: ...
def all_gather_single(
    self: Input[Any],
    gather_dim: int,
    group: GroupLike,
    tag: str = "",
    *,
    sizes: Sizes = None,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor:
    """Join the ranks' arrays in rank order, and give every rank the result.

    `all_gather_tensor`, `all_gather_tensor_autograd` and `all_gather_single_autograd` are PyTorch's
    other names for this function.

    Parameters
    ----------
    self : array
        This rank's piece. A number or a 0-d array counts as having the shape (1,).
    gather_dim : int
        The axis along which the pieces are joined. Along all other axes they are equally long.
    group : group
        The ranks that make the call, in any form that `ProcessGroup` lists.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    sizes : list of int or "auto", optional
        Every rank's length along `gather_dim`, which may be zero. By default all are equal. With
        "auto" the call waits for the other ranks to learn their lengths, and takes no `out`.
    out : array, optional
        An array to write the result into, which you must not use until the wait.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    lazy array
        It has the input's shape, except that its length along `gather_dim` is the sum of all the
        ranks' lengths.

    Raises
    ------
    IndexError
        If the input has no axis `gather_dim`.
    ValueError
        If `sizes` does not have one entry for each rank, or this rank's entry is not its length.

    Examples
    --------
    >>> all_gather_single(np.full(rank + 1, rank), 0, WORLD, sizes="auto").tolist()
    [0, 1, 1]
    """
    if sizes is not None and isinstance(sizes, str):
        return with_found_sizes(ALL_GATHER, self, out, group, tag, config, sizes, gather_dim)
    return entry.launch(ALL_GATHER, self, out, group, tag, config, gather_dim, sizes)


@overload
def all_gather_single_coalesced(
    self: Sequence[TorchTensor],
    group: GroupLike,
    tag: str = "",
    *,
    out: Sequence[Array] | None = None,
    config: Config | None = None,
) -> list[LazyTensor]: ...
@overload
def all_gather_single_coalesced(
    self: Sequence[InputOfAnyDtype[ArrayT]],
    group: GroupLike,
    tag: str = "",
    *,
    out: Sequence[Array] | None = None,
    config: Config | None = None,
) -> list[AsyncCollectiveTensor[ArrayT]]: ...
def all_gather_single_coalesced(
    self: Sequence[Input[Any]],
    group: GroupLike,
    tag: str = "",
    *,
    out: Sequence[Array] | None = None,
    config: Config | None = None,
) -> Sequence[AsyncCollectiveTensor]:
    """Do an `all_gather_single` of each array in a list, with one operation for each dtype.

    `all_gather_into_tensor_coalesced` is PyTorch's older name for this function.

    Parameters
    ----------
    self : list of arrays
        This rank's pieces, which are joined along axis 0. All ranks pass the same shapes and
        dtypes, in the same order.
    group : group
        The ranks that make the call, in any form that `ProcessGroup` lists.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    out : list of arrays, optional
        An array to write each result into, which you must not use until the wait.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    list of lazy arrays
        On N ranks, each is N times as long along axis 0 as its input.

    Raises
    ------
    TypeError
        If `self` is not a list of arrays, or mixes array libraries.

    Examples
    --------
    >>> [x.tolist() for x in all_gather_single_coalesced([[rank], [[5, 6]]], WORLD)]
    [[0, 1], [[5, 6], [5, 6]]]
    """
    arrays = Inputs(array_list(_COALESCED.name, "self", self))
    results: list[Any] = entry.launch(_COALESCED, arrays, out, group, tag, config)
    return results


def _check(dim: Any, sizes: Any) -> Arguments:
    return integer(_CALL, "gather_dim", dim), optional_integers(_CALL, "sizes", sizes)


def describe(
    spec: Spec, group: ProcessGroup, dim: int, sizes: Lengths, call: str = _CALL
) -> Movement:
    shape = spec.shape or (1,)
    axis = axis_of(call, "gather_dim", dim, shape)
    lengths = joined_lengths(call, "sizes", sizes, shape[axis], group.rank(), group.size())
    joined, even = with_entry(shape, axis, sum(lengths)), all_equal(lengths)
    own = Spec(shape, spec.dtype)
    layout = str(own) if even else f"sizes={list(lengths)}, {own.text(axis)}"
    return Movement(
        **common_fields(call, spec, group),
        agreed=f"gather_dim={axis}, {layout}",
        outputs=(Spec(joined, spec.dtype),),
        uniform=even,
        flow=Flow.ALL_GATHER,
        sends={rank: [whole(spec.shape)] for rank in range(group.size())},
        receives={rank: [box] for rank, box in enumerate(cut(joined, axis, lengths))},
    )


def _adjoint(shape: Shape, rank: int, size: int, dim: int, sizes: Lengths) -> Adjoint:
    joined = joined_shape(shape, rank, size, dim, sizes)
    return Adjoint("reduce_scatter_single", ("sum", dim, sizes), joined)


ALL_GATHER = Collective(_CALL, _check, describe, joined_shape, _adjoint)
_COALESCED = Coalesced(f"{_CALL}_coalesced", ALL_GATHER, lambda count: [(0, None)] * count)
