"""Moving an array from the held boxes of a BoxMap to the wanted ones."""

from __future__ import annotations

from typing import Any, overload

import numpy as np

from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls import entry
from mpicoll._calls.collective import Adjoint, Collective, OnHost
from mpicoll._calls.describing import as_written, common_fields
from mpicoll._collectives import boxes
from mpicoll._collectives.box_map import BoxMap, BoxRoutes
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._hints import Array, ArrayT, Input, LazyTensor, TorchTensor
from mpicoll._model.pattern import Box, Flow, Messages, Movement, Shape, Spec, whole

_CALL = "redistribute"
_ADJOINT = "adjoint of redistribute"


@overload
def redistribute(
    self: TorchTensor,
    box_map: BoxMap,
    tag: str = "",
    *,
    out: Array | None = None,
    config: Config | None = None,
) -> LazyTensor: ...
@overload
def redistribute(
    self: Input[ArrayT],
    box_map: BoxMap,
    tag: str = "",
    *,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor[ArrayT]: ...
def redistribute(
    self: Input[Any],
    box_map: BoxMap,
    tag: str = "",
    *,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor:
    """Move a distributed array from the boxes that the ranks hold to the boxes that they want.

    Use it to collect a field on one rank, to go from slabs to pencils, or to restart on another
    number of ranks. All ranks of the map's group make the call, but only those that share cells
    wait for each other.

    Parameters
    ----------
    self : array
        The cells of `box_map.held`. Any further trailing axes are carried along. A rank that holds
        None still passes an array with the right dtype and trailing axes, whose length is 0 along
        each of the box's axes.
    box_map : BoxMap
        It says which box each rank holds and wants. One map serves fields of any dtype.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    out : array, optional
        An array to write the result into. If `self` is the held part of it, those cells stay where
        they are, and only the others are written.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    lazy array
        The cells of `box_map.wanted`, with the input's trailing axes. If this rank wants None, the
        length is 0 along each of the box's axes.

    Raises
    ------
    TypeError
        If `box_map` is not a `BoxMap`, or the input is not an array.
    ValueError
        If the input does not have the shape of the held box, or `out` that of the result.

    Examples
    --------
    >>> line = init_device_mesh("cpu", (2,))
    >>> collect = BoxMap(line.block((2, 3)), np.s_[0:2, 0:3] if rank == 0 else None, line)
    >>> redistribute(np.full((1, 3), rank), collect).tolist()  # on rank 0
    [[0, 0, 0], [1, 1, 1]]
    """
    if not isinstance(box_map, BoxMap):
        raise TypeError(
            f"{_CALL}: box_map is a {type(box_map).__name__}, but must be a BoxMap; "
            "make it once with BoxMap(held, wanted, group)"
        )
    if self is None:
        raise TypeError(
            f"{_CALL}: the input is None, but must be an array, which gives the result its dtype; "
            f"pass one of shape {box_map._routes.held_shape}, even if that is empty"
        )
    return entry.launch(_FORWARD, self, out, box_map._group, tag, config, box_map._routes)


def _messages(overlaps: boxes.Overlaps, within: np.ndarray, carried: Shape) -> Messages:
    starts, stops = overlaps.boxes[:, 0], overlaps.boxes[:, 1]
    columns = overlaps.ranks.tolist(), (starts - within[0]).tolist(), (stops - starts).tolist()
    return {
        rank: [Box(0, (*start, *[0] * len(carried)), (*shape, *carried))]
        for rank, start, shape in zip(*columns, strict=True)
    }


def _fields(call: str, spec: Spec, group: ProcessGroup, routes: BoxRoutes) -> dict[str, Any]:
    return {
        **common_fields(call, spec, group),
        "agreed": f"BoxMap {routes.number} of the group, {spec.text(*range(routes.ndim))}",
        "local": f"held={boxes.text_of(routes.held)}, wanted={boxes.text_of(routes.wanted)}",
        "uniform": False,
        "flow": Flow.NEIGHBOURS,
    }


def _describe(spec: Spec, group: ProcessGroup, routes: BoxRoutes) -> Movement:
    if spec.shape[: routes.ndim] != routes.held_shape:
        raise ValueError(
            f"{_CALL}: the input has shape {spec.shape}, but must begin with {routes.held_shape}, "
            f"the shape of this rank's held box {boxes.text_of(routes.held)}; pass just those "
            "cells, without ghost cells, and put any further axes last with np.moveaxis"
        )
    carried = spec.shape[routes.ndim :]
    return Movement(
        **_fields(_CALL, spec, group, routes),
        outputs=(Spec((*routes.wanted_shape, *carried), spec.dtype),),
        sends=_messages(routes.leaving, routes.held, carried),
        receives=_messages(routes.arriving, routes.wanted, carried),
        is_box_to_box=True,
    )


def _describe_adjoint(spec: Spec, group: ProcessGroup, routes: BoxRoutes) -> Movement:
    """A held cell gets the sum of the gradients of its copies, of which it may have none."""
    carried = spec.shape[routes.ndim :]
    shape = (*routes.held_shape, *carried)
    return Movement(
        **_fields(_ADJOINT, spec, group, routes),
        outputs=(Spec(shape, spec.dtype),),
        fills=((np.zeros((), spec.dtype), whole(shape)),),
        sends=_messages(routes.arriving, routes.wanted, carried),
        receives=_messages(routes.leaving, routes.held, carried),
        op="sum",
    )


def _wanted_shape(shape: Shape, rank: int, size: int, routes: BoxRoutes) -> Shape:
    return (*routes.wanted_shape, *shape[routes.ndim :])


def _held_shape(shape: Shape, rank: int, size: int, routes: BoxRoutes) -> Shape:
    return (*routes.held_shape, *shape[routes.ndim :])


def _backward(shape: Shape, rank: int, size: int, routes: BoxRoutes) -> Adjoint:
    return Adjoint(_ADJOINT, (routes,), _wanted_shape(shape, rank, size, routes))


def _forward_again(shape: Shape, rank: int, size: int, routes: BoxRoutes) -> Adjoint:
    return Adjoint(_CALL, (routes,), _held_shape(shape, rank, size, routes))


_FORWARD = Collective(_CALL, as_written, _describe, _wanted_shape, _backward)
_BACKWARD = OnHost(_ADJOINT, as_written, _describe_adjoint, _held_shape, _forward_again)
