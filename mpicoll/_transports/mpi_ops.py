"""MPI ops and datatypes that give NumPy's answer on every library."""

from __future__ import annotations

import ctypes
import functools
import weakref

from mpicoll import _mpi, _tuning
from mpicoll._model.arithmetic import Arithmetic, Custom
from mpicoll._mpi import MPI
from mpicoll._native.loader import load

# Everything else gets a kernel of ours, because:
# - min and max lose NaN, differently on each rank, and MPICH 4.0 compares unsigned as signed;
# - Open MPI's AVX code saturates 8- and 16-bit sums;
# - a complex product that uses fused multiply-add depends on the order of its operands;
# - a bool may hold any byte, and the result must be 0 or 1.
# The built-in ops stay wherever they are right, as libraries keep their best algorithms for them.
_BUILT_IN = {
    "sum": ("SUM", ("uint32", "uint64", "float32", "float64")),
    "product": ("PROD", ("uint32", "uint64", "float32", "float64")),
    "min": ("MIN", ("int8", "int16", "int32", "int64")),
    "max": ("MAX", ("int8", "int16", "int32", "int64")),
    "band": ("BAND", ("uint8",)),
    "bor": ("BOR", ("uint8",)),
    "bxor": ("BXOR", ("uint8",)),
}
_FLOATS = {"float32": "FLOAT", "float64": "DOUBLE"}


def is_built_in(arithmetic: Arithmetic) -> bool:
    return arithmetic.op in _BUILT_IN and arithmetic.element in _BUILT_IN[arithmetic.op][1]


def leaves_nans_unequal(arithmetic: Arithmetic) -> bool:
    """Whether ranks may end with different NaNs, since `a + b` keeps the payload of `a`."""
    return is_built_in(arithmetic) and arithmetic.element in _FLOATS


@functools.cache
def op_and_datatype(arithmetic: Arithmetic) -> tuple[MPI.Op, MPI.Datatype]:
    if is_built_in(arithmetic):
        datatype = _FLOATS.get(arithmetic.element, f"{arithmetic.element.upper()}_T")
        return getattr(MPI, _BUILT_IN[arithmetic.op][0]), getattr(MPI, datatype)
    op = _op_of(load("reduce.mpi_op", *arithmetic).address, not isinstance(arithmetic.op, Custom))
    return op, _opaque_datatype(arithmetic.itemsize)


@functools.cache
def for_envelopes(arithmetic: Arithmetic) -> tuple[MPI.Op, MPI.Datatype]:
    """MPI sees the same call whatever the arithmetic, and cannot divide its single element."""
    op = _op_of(load("checking.mpi_op", *arithmetic).address, commutes=True)
    return op, _opaque_datatype(_tuning.ENVELOPE_BYTES)


def _op_of(kernel: int, commutes: bool) -> MPI.Op:
    """MPI.Op.Create would call back into Python, and allows only 32 ops."""
    op = MPI.Op()
    handle = ctypes.c_void_p(MPI._addressof(op))
    if error := _mpi.library().MPI_Op_create(ctypes.c_void_p(kernel), commutes, handle):
        raise MPI.Exception(error)
    return op


#: Each with a reference to what uses it. They are not freed by a finaliser, which runs anywhere.
_derived: dict[weakref.ref[object], list[MPI.Datatype]] = {}


@functools.cache
def _opaque_datatype(itemsize: int) -> MPI.Datatype:
    if itemsize <= 8:
        predefined: MPI.Datatype = getattr(MPI, f"UINT{8 * itemsize}_T")
        return predefined
    return _committed(MPI.UINT64_T.Create_contiguous(itemsize // 8), owner=_opaque_datatype)


@functools.cache
def row_datatype(nbytes: int) -> MPI.Datatype:
    return _committed(MPI.BYTE.Create_contiguous(nbytes), owner=row_datatype)


def long_datatype(offset: int, nbytes: int, owner: object) -> MPI.Datatype:
    """It covers a range beyond what a C int can count, for as long as `owner` lives."""
    _free_orphans()
    piece_bytes = _tuning.MAX_COUNT // 2
    (pieces, rest), piece = divmod(nbytes, piece_bytes), MPI.BYTE.Create_contiguous(piece_bytes)
    places = [offset, offset + nbytes - rest]
    whole = MPI.Datatype.Create_struct([pieces, rest], places, [piece, MPI.BYTE])
    piece.Free()
    return _committed(whole, owner)


def padded_datatype(nbytes: int, owner: object) -> MPI.Datatype:
    """So many bytes and a gap behind them, for as long as `owner` lives."""
    _free_orphans()
    data = MPI.BYTE.Create_contiguous(nbytes)
    padded = data.Create_resized(0, nbytes + 1)
    data.Free()
    return _committed(padded, owner)


def _free_orphans() -> None:
    _free([reference for reference in list(_derived) if reference() is None])


def _committed(datatype: MPI.Datatype, owner: object) -> MPI.Datatype:
    _derived.setdefault(weakref.ref(owner), []).append(datatype.Commit())
    return datatype


def _free(owners: list[weakref.ref[object]]) -> None:
    for owner in owners:
        for datatype in _derived.pop(owner, ()):
            datatype.Free()


def free_datatypes() -> None:
    """MPICH reports those that are left at MPI_Finalize as leaks."""
    op_and_datatype.cache_clear()
    for_envelopes.cache_clear()
    _opaque_datatype.cache_clear()
    row_datatype.cache_clear()
    _free(list(_derived))
