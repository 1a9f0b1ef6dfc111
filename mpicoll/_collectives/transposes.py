"""Every rank sends a piece to every rank: all_to_all_single and all_to_all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mpicoll._arguments import axis_of, integer, joined_lengths, optional_integers, split_lengths
from mpicoll._calls.launch import launch
from mpicoll._calls.request import common_fields, shape_text
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._model.pattern import Flow, Movement, Spec, cut, with_entry

Lengths = tuple[int, ...] | None


def all_to_all_single(
    self: Any,
    output_split_sizes: Sequence[int] | None,
    input_split_sizes: Sequence[int] | None,
    group: GroupLike,
    tag: str = "",
    *,
    config: Config | None = None,
) -> Any:
    """Send `input_split_sizes[r]` rows to rank r, and get `output_split_sizes[r]` rows from it.

    Rows lie along dimension 0 and are joined in rank order. With None for both lists, every
    piece has the same length.

    >>> all_to_all_single(np.arange(4) + 10 * rank, None, None, WORLD).tolist()  # on rank 0
    [0, 1, 10, 11]
    """
    call = "all_to_all_single"
    arguments = (
        optional_integers(call, "output_split_sizes", output_split_sizes),
        optional_integers(call, "input_split_sizes", input_split_sizes),
    )
    return launch(describe_all_to_all_single, self, arguments, group, tag, config)


def describe_all_to_all_single(
    spec: Spec, group: ProcessGroup, output_sizes: Lengths, input_sizes: Lengths
) -> Movement:
    call, names = "all_to_all_single", ("input_split_sizes", "output_split_sizes")
    if (output_sizes is None) != (input_sizes is None):
        raise ValueError(f"{call}: give both {names[1]} and {names[0]}, or None for both")
    if not spec.shape:
        raise IndexError(f"{call}: a 0-d input has no rows to split; reshape it to (1,)")
    return transpose(call, spec, group, (0, 0), names, input_sizes, output_sizes)


def all_to_all(
    self: Any,
    split_dim: int,
    concat_dim: int,
    group: GroupLike,
    tag: str = "",
    *,
    split_sizes: Sequence[int] | None = None,
    concat_sizes: Sequence[int] | None = None,
    config: Config | None = None,
) -> Any:
    """The distributed transpose: get this rank's piece along `split_dim` from every rank,
    joined along `concat_dim`.

    `split_sizes[r]` is the length of the piece for rank r; without it the pieces are equal.
    `concat_sizes[r]` is the length of the piece from rank r; without it all match this rank's.

    >>> rows = np.arange(4).reshape(1, 4) + 4 * rank
    >>> all_to_all(rows, 1, 0, WORLD).tolist()  # on rank 0
    [[0, 1], [4, 5]]
    """
    call = "all_to_all"
    arguments = (
        integer(call, "split_dim", split_dim),
        integer(call, "concat_dim", concat_dim),
        optional_integers(call, "split_sizes", split_sizes),
        optional_integers(call, "concat_sizes", concat_sizes),
    )
    return launch(describe_all_to_all, self, arguments, group, tag, config)


def describe_all_to_all(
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
        agreed=f"{dims}{shape_text(spec, concat_axis)}",
        local=f"{names[0]}={list(sent)}, {names[1]}={list(received)}",
        outputs=(Spec(joined, spec.dtype),),
        uniform=False,  # no rank knows whether the others' pieces are as even as its own
        flow=Flow.ALL_TO_ALL,
        sends={peer: [piece] for peer, piece in enumerate(pieces)},
        receives={peer: [box] for peer, box in enumerate(cut(joined, concat_axis, received))},
    )
