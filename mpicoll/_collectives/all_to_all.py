"""The distributed transpose: every rank sends a piece to every rank."""

from __future__ import annotations

from typing import Any, overload

from mpicoll._arguments import axis_of, integer, joined_lengths, optional_integers, split_lengths
from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls import entry
from mpicoll._calls.collective import Adjoint, Arguments, Collective
from mpicoll._calls.describing import Lengths, common_fields, joined_shape, piece_shape
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._hints import Array, ArrayT, Input, Integers, LazyTensor, TorchTensor
from mpicoll._model.pattern import Flow, Movement, Shape, Spec, cut, with_entry


@overload
def all_to_all(
    self: TorchTensor,
    split_dim: int,
    concat_dim: int,
    group: GroupLike,
    tag: str = "",
    *,
    split_sizes: Integers | None = None,
    concat_sizes: Integers | None = None,
    out: Array | None = None,
    config: Config | None = None,
) -> LazyTensor: ...
@overload
def all_to_all(
    self: Input[ArrayT],
    split_dim: int,
    concat_dim: int,
    group: GroupLike,
    tag: str = "",
    *,
    split_sizes: Integers | None = None,
    concat_sizes: Integers | None = None,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor[ArrayT]: ...
def all_to_all(
    self: Input[Any],
    split_dim: int,
    concat_dim: int,
    group: GroupLike,
    tag: str = "",
    *,
    split_sizes: Integers | None = None,
    concat_sizes: Integers | None = None,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor:
    """Transpose a distributed array, so that it is split along another axis.

    Each rank cuts its array along `split_dim`, and sends piece r to rank r. It joins the pieces
    that it receives along `concat_dim`, in rank order.

    Parameters
    ----------
    self : array
        This rank's block. The ranks' blocks may differ in length only along `concat_dim`.
    split_dim : int
        The axis that is whole in the input, and is shared out among the ranks in the result.
    concat_dim : int
        The axis that is shared out among the ranks in the input, and is whole in the result.
    group : group
        The ranks that make the call, in any form that `ProcessGroup` lists.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    split_sizes : list of int, optional
        Entry r is the length along `split_dim` of the piece for rank r. By default the pieces are
        equal. `DeviceMesh.block_sizes` gives the usual list.
    concat_sizes : list of int, optional
        Entry r is the length along `concat_dim` of the piece from rank r. By default all are as
        long as this rank's own.
    out : array, optional
        An array to write the result into, which you must not use until the wait.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    lazy array
        It has this rank's share of `split_dim`, and the sum of the received lengths along
        `concat_dim`. The other axes are unchanged.

    Raises
    ------
    IndexError
        If the input has no axis `split_dim` or `concat_dim`.
    ValueError
        If a list of sizes does not fit the input, or there is no `split_sizes` and the ranks cannot
        share `split_dim` evenly.

    Examples
    --------
    >>> rows = np.arange(4).reshape(1, 4) + 4 * rank
    >>> all_to_all(rows, 1, 0, WORLD).tolist()  # on rank 0
    [[0, 1], [4, 5]]
    """
    arguments = split_dim, concat_dim, split_sizes, concat_sizes
    return entry.launch(ALL_TO_ALL, self, out, group, tag, config, *arguments)


def _check(split_dim: Any, concat_dim: Any, split_sizes: Any, concat_sizes: Any) -> Arguments:
    call = "all_to_all"
    return (
        integer(call, "split_dim", split_dim),
        integer(call, "concat_dim", concat_dim),
        optional_integers(call, "split_sizes", split_sizes),
        optional_integers(call, "concat_sizes", concat_sizes),
    )


def _describe(
    spec: Spec,
    group: ProcessGroup,
    split_dim: int,
    concat_dim: int,
    split_sizes: Lengths,
    concat_sizes: Lengths,
) -> Movement:
    call, names = "all_to_all", ("split_sizes", "concat_sizes")
    axes = (
        axis_of(call, "split_dim", split_dim, spec.shape),
        axis_of(call, "concat_dim", concat_dim, spec.shape),
    )
    return transpose(call, spec, group, axes, names, split_sizes, concat_sizes)


def transpose(
    call: str,
    spec: Spec,
    group: ProcessGroup,
    axes: tuple[int, int],
    names: tuple[str, str],
    split_sizes: Lengths,
    concat_sizes: Lengths,
) -> Movement:
    """`axes` and `names` hold the splitting side first, then the joining side."""
    (split_axis, concat_axis), rank, size = axes, group.rank(), group.size()
    sent = split_lengths(call, names[0], split_sizes, spec.shape, split_axis, size)
    pieces = cut(spec.shape, split_axis, sent)
    own = pieces[rank].shape
    received = joined_lengths(call, names[1], concat_sizes, own[concat_axis], rank, size)
    joined = with_entry(own, concat_axis, sum(received))
    dims = f"split_dim={split_axis}, concat_dim={concat_axis}, " * (call == "all_to_all")
    return Movement(
        **common_fields(call, spec, group),
        agreed=f"{dims}{spec.text(concat_axis)}",
        local=f"{names[0]}={list(sent)}, {names[1]}={list(received)}",
        outputs=(Spec(joined, spec.dtype),),
        uniform=False,  # no rank knows whether the others' pieces are as even as its own
        flow=Flow.ALL_TO_ALL,
        sends={peer: [piece] for peer, piece in enumerate(pieces)},
        receives={peer: [box] for peer, box in enumerate(cut(joined, concat_axis, received))},
    )


def result_shape(
    shape: Shape, rank: int, size: int, split: int, concat: int, sent: Lengths, received: Lengths
) -> Shape:
    return joined_shape(piece_shape(shape, rank, size, split, sent), rank, size, concat, received)


def _adjoint(shape: Shape, rank: int, size: int, *arguments: Any) -> Adjoint:
    split, concat, sent, received = arguments
    result = result_shape(shape, rank, size, *arguments)
    return Adjoint("all_to_all", (concat, split, received, sent), result)


ALL_TO_ALL = Collective("all_to_all", _check, _describe, result_shape, _adjoint)
