"""A gather with `sizes="auto"`, where each rank knows only its own length. The call blocks.

On the window the arrays travel with their lengths. Elsewhere a round of the lengths comes first.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll._arguments import axis_of, integer
from mpicoll._arrays.adapters import as_array
from mpicoll._calls import byte_order, entry, planning
from mpicoll._calls.batch import as_if_pending, open_scopes
from mpicoll._calls.collective import Collective
from mpicoll._calls.count_round import Agreement, as_round, count_round
from mpicoll._calls.describing import as_written, common_fields, same_shape
from mpicoll._calls.outs import refuse_with
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike, resolve_group
from mpicoll._model.pattern import Flow, Joining, Movement, Pattern, Shape, Spec, cut, whole
from mpicoll._model.quoting import shown

_NOTHING = np.empty(0, np.uint8)


def with_found_sizes(
    collective: Collective,
    value: Any,
    out: Any,
    group: GroupLike,
    tag: str,
    config: Config | None,
    sizes: str,
    dim: Any,
    dst: int | None = None,
) -> Any:
    """Launch a gather with the lengths that `sizes="auto"` stands for."""
    call = collective.name
    if sizes != "auto" and sizes.strip().lower() != "auto":
        raise ValueError(f"{call}: sizes={shown(sizes)} must be 'auto' or a list of lengths")
    if out is not None:
        refuse_with(call, "sizes='auto'", out)
    own_group, found = resolve_group(call, group), None
    channel = own_group._channel
    since = channel.started
    try:  # `keeping_step` would add a tenth to a small call
        if type(value) is np.ndarray and type(dim) is int and not open_scopes:
            found = entry.start_if_planned(_JOIN, value, (), own_group, tag, config, call, dim, dst)
        if found:
            (outcome,) = found
        else:
            dim = integer(call, "gather_dim", dim)
            outcome = _first_operation(call, value, dim, dst, own_group, tag, config)
        if type(outcome) is not np.ndarray:
            return outcome
        arguments = (dim,) if dst is None else (dim, dst)
        return entry.launch(
            collective, value, None, own_group, tag, config, *arguments, outcome.tolist()
        )
    except BaseException as error:
        channel.note_failure(since, error)
        raise


def _first_operation(
    call: str, value: Any, dim: int, dst: int | None, group: ProcessGroup, tag: str, config: Any
) -> Any:
    """It gives the lazy result, or else an array of the lengths."""
    array, library = as_array(call, value)
    if library:
        library.check_startable(call, array)
    shape = array.shape or (1,)
    axis = axis_of(call, "gather_dim", dim, shape)
    agreement = _agreement(call, shape[:axis], shape[axis + 1 :], array.dtype, dst)
    if not planning.may_block_on_window(call, agreement.text, group, tag, config):
        lengths = np.empty(group._channel.size, np.int64)
        count_round(
            SIZE_ROUND, shape[axis] | agreement.mark, lengths, agreement, group, tag, config
        )
        return lengths
    options = (), group, tag, config
    if library:  # its own call keeps the array on its device, and records the gradient
        return entry.start_into(_WITHHOLD, _NOTHING, *options, call, agreement.text, [shape[axis]])[
            0
        ]
    (outcome,) = entry.start_into(_JOIN, byte_order.native(array), *options, call, dim, dst)
    if type(outcome) is np.ndarray:
        return outcome
    return byte_order.in_dtype_of(as_if_pending(outcome), array)


@functools.lru_cache
def _agreement(call: str, before: Shape, after: Shape, dtype: Any, dst: int | None) -> Agreement:
    # PyTorch's dtypes print like NumPy's, behind a prefix.
    name: Any = (
        dtype.newbyteorder("=") if isinstance(dtype, np.dtype) else str(dtype).split(".")[-1]
    )
    root = "" if dst is None else f"dst={dst}, "
    layout = Spec((*before, 0, *after), name).text(len(before))
    return Agreement.on(call, f"{root}sizes='auto', gather_dim={len(before)}, {layout}")


def _describe_join(
    spec: Spec, group: ProcessGroup, call: str, dim: int, dst: int | None
) -> Joining:
    shape = spec.shape or (1,)
    axis = axis_of(call, "gather_dim", dim, shape)
    before, after = tuple(map(int, shape[:axis])), tuple(map(int, shape[axis + 1 :]))
    return Joining(
        **common_fields(call, spec, group),
        agreed=_agreement(call, before, after, spec.dtype, dst).text,
        axis=axis,
        is_receiver=dst in (None, group.rank()),
    )


def _describe_withheld(
    spec: Spec, group: ProcessGroup, call: str, agreed: str, length: Sequence[int]
) -> Joining:
    fields = common_fields(call, spec, group)
    return Joining(**fields, agreed=agreed, axis=0, is_receiver=False, withheld=length[0])


def _describe_round(spec: Spec, group: ProcessGroup, call: str, agreed: str) -> Pattern:
    size = group.size()
    lengths = Movement(
        **common_fields(call, spec, group),
        agreed=agreed,
        outputs=(Spec((size,), spec.dtype),),
        flow=Flow.ALL_GATHER,
        sends={rank: [whole(spec.shape)] for rank in range(size)},
        receives={rank: [box] for rank, box in enumerate(cut((size,), 0, [1] * size))},
    )
    return as_round(lengths, agreed)


_JOIN = Collective("arrays with their lengths", as_written, _describe_join, same_shape, None)
_WITHHOLD = Collective(
    "length alone",
    lambda call, agreed, length: (call, agreed, tuple(length)),
    _describe_withheld,
    same_shape,
    adjoint=None,
)
SIZE_ROUND = Collective(
    "sizes='auto'", as_written, _describe_round, lambda shape, rank, size, *_: (size,), adjoint=None
)
