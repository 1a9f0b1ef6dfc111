"""Making a plain ndarray of a caller's value, which may mean more than its buffer."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll import _mpi
from mpicoll._arrays.lazy import wait_tensor
from mpicoll._model.quoting import clipped
from mpicoll._mpi import MPI

_SCALARS = (int, float, complex, str, bytes, np.generic)
_PLAIN = frozenset((np.ndarray, bool, int, float, complex, str, bytes, list, tuple))
_USUAL_NUMBERS = frozenset((bool, int, float, np.float64))
_NUMBER_KINDS, _TEXT_KINDS = "biufc", "SU"


def plain_array(call: str, value: Any, name: str) -> np.ndarray:
    """A mask, a lossy stacking, and a type that may have a unit or labels are refused."""
    if type(value) in (list, tuple) and (kinds := set(map(type, value))) <= _USUAL_NUMBERS:
        array = np.array(value)  # which can only have changed a large int, by making it a float
        if int not in kinds or array.dtype.kind == "i" or all(abs(x) < 2**53 for x in value):
            return array
    try:
        array = np.asanyarray(value)
    except ValueError as error:
        cause = clipped(str(error)) + _if_buffer_list(value)
        raise ValueError(f"{call}: {name} is not a rectangular array: {cause}") from None
    except OverflowError:  # from NumPy 2.5, for times that a finer unit cannot hold
        raise _lossy(call, name, "stacking it would change its values") from None
    except (TypeError, RuntimeError) as error:
        if type(error) not in (TypeError, RuntimeError):  # the failure of a lazy entry
            raise
        raise TypeError(
            f"{call}: {name} cannot be made a NumPy array ({clipped(str(error))}); stack a list of "
            "device arrays or tensors with their own library, and use that library for all inputs"
        ) from error
    _check_types(call, name, value, array)
    if is_nesting(type(value)) and not array.dtype.hasobject:
        _check_entries(call, name, value, array)
    return np.asarray(array)


def _if_buffer_list(value: Any) -> str:
    is_list = isinstance(value, list | tuple) and len(value) > 1
    if is_list and _mpi.is_imported() and isinstance(value[-1], MPI.Datatype):
        return "; in place of mpi4py's [array, datatype], pass the array alone"
    return ""


def is_nesting(kind: type) -> bool:
    if kind in _PLAIN:
        return kind is list or kind is tuple
    is_array = hasattr(kind, "__array__") or issubclass(kind, str | bytes | memoryview | range)
    return issubclass(kind, Sequence) and not is_array


def _check_types(call: str, name: str, value: Any, array: np.ndarray) -> None:
    """`array` is what `value` converts to."""
    if type(array) is np.ndarray and type(value) in _PLAIN:
        return
    if hasattr(type(array), "mask") and isinstance(array, np.ma.MaskedArray):
        raise TypeError(
            f"{call}: {name} is a masked array, whose mask would be lost; "
            "pass x.filled(value), or x.data and x.mask separately"
        )
    for kind in (type(value), type(array)):
        if _may_mean_more(kind):
            raise TypeError(
                f"{call}: {name} is a {kind.__module__}.{kind.__qualname__}, whose unit, labels or "
                "other meaning would be lost; give it the same unit and order on all ranks, and "
                "pass np.asarray(x)"
            )


def _may_mean_more(kind: type) -> bool:
    """Every ndarray subclass has these two protocols as well."""
    takes_part = hasattr(kind, "__array_ufunc__") or hasattr(kind, "__array_function__")
    return takes_part and str(kind.__module__).partition(".")[0] not in ("numpy", "mpicoll")


def _check_entries(call: str, name: str, values: Sequence[Any], stack: np.ndarray) -> None:
    """Level by level and type by type, so that a long list of floats costs no Python loop."""
    while values:
        kinds = set(map(type, values))
        nesting = set(filter(is_nesting, kinds))
        for kind in kinds - nesting:
            if not _is_safe(kind, stack.dtype):
                own = [x for x in values if type(x) is kind]
                _check_stacked(call, name, own, stack.dtype)
        rows = values if nesting == kinds else [x for x in values if nesting and type(x) in nesting]
        values = list(itertools.chain.from_iterable(rows)) if nesting else []


def _is_safe(kind: type, dtype: np.dtype[Any]) -> bool:
    if kind is float or kind is bool or kind is complex:
        return dtype.kind not in _TEXT_KINDS
    if kind is int:
        return dtype.kind in "ium"
    return kind is str or kind is bytes or (kind is dtype.type and dtype.kind in "biufcSU")


def _check_stacked(call: str, name: str, entries: list[Any], dtype: np.dtype[Any]) -> None:
    """The entries have one type."""
    if type(entries[0]) is int and dtype.kind in "fc":
        entries = [x for x in entries if float(x) != x]
    elif isinstance(entries[0], np.number) and not isinstance(entries[0], np.timedelta64):
        entries = [np.array(entries)]
    for entry in entries:
        if type(array := entry) is not np.ndarray:
            entry = entry if isinstance(entry, _SCALARS) else wait_tensor(entry)
            array = np.asanyarray(entry)
            _check_types(call, f"an entry of {name}", entry, array)
        if array.dtype != dtype and not _survives(np.asarray(array), dtype):
            raise _lossy(
                call, name, f"stacking it as {dtype} would change its {array.dtype} values"
            )


def _lossy(call: str, name: str, loss: str) -> TypeError:
    return TypeError(
        f"{call}: {name} is a list, and {loss}; pass each array on its own or to a coalesced call, "
        "or convert them to one dtype yourself"
    )


def _survives(array: np.ndarray, dtype: np.dtype[Any]) -> bool:
    """`dtype` is one that NumPy promotes the array's to."""
    kind = array.dtype.kind
    if dtype.names and array.dtype.names:
        return all(_survives(array[field], dtype[field].base) for field in dtype.names)
    if dtype.kind in _TEXT_KINDS:
        return kind not in _NUMBER_KINDS or not array.size
    if kind not in "iuMm":
        return True
    with np.errstate(all="ignore"):
        try:
            held = array.astype(dtype)
            back = (held.real if dtype.kind == "c" else held).astype(array.dtype)
        except OverflowError:
            return False
    # Some processors saturate on the way back, which would hide that the largest was rounded up.
    is_beyond = kind in "iu" and dtype.kind in "fc" and held.real >= np.iinfo(array.dtype).max + 1
    return back.tobytes() == array.tobytes() and not np.any(is_beyond)
