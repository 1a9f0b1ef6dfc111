"""Every rank sends rows to every rank."""

from __future__ import annotations

from typing import Any, overload

from mpicoll._arguments import optional_integers
from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls import entry
from mpicoll._calls.collective import Adjoint, Arguments, Collective
from mpicoll._calls.describing import Lengths
from mpicoll._collectives.all_to_all import result_shape, transpose
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._hints import Array, ArrayT, Input, Integers, LazyTensor, TorchTensor
from mpicoll._model.pattern import Movement, Shape, Spec

_CALL = "all_to_all_single"


@overload
def all_to_all_single(
    self: TorchTensor,
    output_split_sizes: Integers | None,
    input_split_sizes: Integers | None,
    group: GroupLike,
    tag: str = "",
    *,
    out: Array | None = None,
    config: Config | None = None,
) -> LazyTensor: ...
@overload
def all_to_all_single(
    self: Input[ArrayT],
    output_split_sizes: Integers | None,
    input_split_sizes: Integers | None,
    group: GroupLike,
    tag: str = "",
    *,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor[ArrayT]: ...
def all_to_all_single(
    self: Input[Any],
    output_split_sizes: Integers | None,
    input_split_sizes: Integers | None,
    group: GroupLike,
    tag: str = "",
    *,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor:
    """Send some consecutive rows to each rank, and receive some rows from each.

    All ranks must know how many rows they will receive. If they do not, use `exchange`.
    `all_to_all_single_autograd` is PyTorch's other name for this function.

    Parameters
    ----------
    self : array
        The rows along axis 0, with those for rank 0 first, then those for rank 1, and so on.
    output_split_sizes : list of int or None
        Entry r is the number of rows that come from rank r.
    input_split_sizes : list of int or None
        Entry r is the number of rows that go to rank r. Pass None for both lists if all the pieces
        are equally long.
    group : group
        The ranks that make the call, in any form that `ProcessGroup` lists.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    out : array, optional
        An array to write the result into, which you must not use until the wait.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    lazy array
        The received rows, in rank order. There are `sum(output_split_sizes)` of them, or as many as
        in the input if the lists are None.

    Raises
    ------
    ValueError
        If only one list is None, if a list does not fit the input, or if both are None and the
        ranks cannot share the rows evenly.
    IndexError
        If the input is 0-d.

    Examples
    --------
    >>> all_to_all_single(np.arange(4) + 10 * rank, None, None, WORLD).tolist()  # on rank 0
    [0, 1, 10, 11]
    """
    return entry.launch(
        ALL_TO_ALL_SINGLE, self, out, group, tag, config, output_split_sizes, input_split_sizes
    )


def _check(received: Any, sent: Any) -> Arguments:
    return (
        optional_integers(_CALL, "output_split_sizes", received),
        optional_integers(_CALL, "input_split_sizes", sent),
    )


def _describe(
    spec: Spec, group: ProcessGroup, output_sizes: Lengths, input_sizes: Lengths
) -> Movement:
    call, names = "all_to_all_single", ("input_split_sizes", "output_split_sizes")
    if (output_sizes is None) != (input_sizes is None):
        raise ValueError(f"{call}: give both {names[1]} and {names[0]}, or None for both")
    if not spec.shape:
        raise IndexError(f"{call}: a 0-d input has no rows to split; reshape it to (1,)")
    return transpose(call, spec, group, (0, 0), names, input_sizes, output_sizes)


def rows_shape(shape: Shape, rank: int, size: int, received: Lengths, sent: Lengths) -> Shape:
    return result_shape(shape, rank, size, 0, 0, sent, received)


def _adjoint(shape: Shape, rank: int, size: int, received: Lengths, sent: Lengths) -> Adjoint:
    return Adjoint(_CALL, (sent, received), rows_shape(shape, rank, size, received, sent))


ALL_TO_ALL_SINGLE = Collective(_CALL, _check, _describe, rows_shape, _adjoint)
