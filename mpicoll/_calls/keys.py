"""How `kernels.keys` reads each type of argument, apart from int, float and str."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from mpicoll import _mpi
from mpicoll._arguments import entries_in, is_too_long
from mpicoll._calls.collective import Collective, FixedPart, OnHost, Shared
from mpicoll._calls.fill import Fill
from mpicoll._calls.reduce_op import CustomOp, Premultiplier, ReduceOp
from mpicoll._config import Config
from mpicoll._groups.mesh import DeviceMesh
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._model.arithmetic import Custom
from mpicoll._model.lengths import Float
from mpicoll._mpi import MPI

# Otherwise the entry is an integer, which is the offset of the word that identifies such an object,
# or a function, whose result is read in the value's place.
_BY_IDENTITY, _UNREADABLE, _ITEM_BY_ITEM = True, False, None
_bounds_of = operator.attrgetter("start", "stop", "step")  # a range may be too long to list


def _integers_of(array: np.ndarray) -> Any:
    is_short = not is_too_long(entries_in(array.shape))
    return array.tolist() if array.dtype.kind in "iu" and is_short else NotImplemented


def has_long_list(arguments: Iterable[Any]) -> bool:
    """Such a call is checked before it is planned, which takes microseconds for each entry."""
    return any(map(_is_long, arguments))


def _is_long(argument: Any) -> bool:
    """The entries of nested lists count together."""
    unread, count = [argument], 0
    while unread and not is_too_long(count):
        if isinstance(value := unread.pop(), list | tuple):
            count += len(value)
            unread += () if is_too_long(count) else value
    return is_too_long(count)


def _way_to_read(kind: type) -> Any:
    # Such an object outlives its plans, so that no other can take its address.
    lasting = (type(None), bool, type, Collective, OnHost, Custom, FixedPart, ProcessGroup)
    if kind in lasting or issubclass(kind, Shared):
        return _BY_IDENTITY
    if kind in (ReduceOp, CustomOp, Premultiplier):  # the factor is an input
        return operator.attrgetter("_name")
    if kind in (Config, DeviceMesh, Fill):
        return operator.attrgetter("_key")
    if issubclass(kind, tuple) or kind is list:
        return _ITEM_BY_ITEM
    if kind in np.sctypeDict.values() and np.dtype(kind).kind in "biuf":
        return operator.methodcaller("item")
    if _mpi.is_imported() and issubclass(kind, MPI.Comm | MPI.Op):
        # The word with MPI's handle. Freeing a communicator drops its plans.
        sample = MPI.COMM_NULL if issubclass(kind, MPI.Comm) else MPI.OP_NULL
        return MPI._addressof(sample) - id(sample)
    return {np.ndarray: _integers_of, range: _bounds_of, complex: repr}.get(kind, _UNREADABLE)


class _ByType(dict[type, Any]):
    def __missing__(self, kind: type) -> Any:
        return self.setdefault(kind, _way_to_read(kind))


key_functions = _ByType()


def with_operands(value: Any, operands: Iterator[Any], in_list: bool = False) -> Any:
    """A readable argument, with the next of `operands` in the place of each of its own."""
    if type(value) is int:
        return next(operands) if in_list else value
    if type(value) is float and not in_list:
        return Float(next(operands), next(operands))
    if type(value) is range:
        return range(next(operands), next(operands), next(operands))
    way = key_functions[type(value)]
    if way is _ITEM_BY_ITEM:
        items = [with_operands(item, operands, True) for item in value]
        return getattr(value, "_make", list if type(value) is list else tuple)(items)
    stand_in = way(value) if callable(way) else None
    if type(stand_in) is list or type(stand_in) is (int if in_list else float):
        return with_operands(stand_in, operands, in_list)
    return value
