"""Sending with a datatype that has a gap, where a plan cannot know the length to make one for.

`_transports.libfabric` says why that is quicker. Making the datatype costs a fifth of the gain.
"""

from __future__ import annotations

from collections.abc import Callable

from numba import types

from mpicoll._native import layout
from mpicoll._native.kernels.intrinsics import indirect_call, record_at, stack_bytes, words
from mpicoll._native.kernels.objects import runtime
from mpicoll._native.layout import WORD
from mpicoll._native.word_types import Address
from mpicoll._tuning import ENVELOPE_BYTES, MOST_PADDED_BYTES

_padding_at = record_at(layout.Padding)
_call_isend: Callable[[Address, Address, int, int, int, int, int, Address], int] = indirect_call(
    7, types.int32
)
_call_contiguous: Callable[[Address, int, int, Address], int] = indirect_call(3, types.int32)
_call_resized: Callable[[Address, int, int, int, Address], int] = indirect_call(4, types.int32)
_call_on_datatype: Callable[[Address, Address], int] = indirect_call(1, types.int32)


def isend(
    buffer: Address, count: int, datatype: int, peer: int, tag: int, comm: int, request: Address
) -> int:
    """It takes the place of MPI_Isend."""
    mpi = _padding_at(runtime().padding)
    gains = datatype == mpi.byte and ENVELOPE_BYTES < count <= MOST_PADDED_BYTES
    if not gains or peer == mpi.nobody:
        return _call_isend(mpi.isend, buffer, count, datatype, peer, tag, comm, request)
    data, padded = stack_bytes(WORD), stack_bytes(WORD)
    words(data)[0] = words(padded)[0] = 0  # a handle may be narrower than a word
    error = _call_contiguous(mpi.contiguous, count, datatype, data)
    if error:
        return error
    error = _call_resized(mpi.resized, words(data)[0], 0, count + 1, padded)
    _call_on_datatype(mpi.free, data)
    if error:
        return error
    error = _call_on_datatype(mpi.commit, padded)
    if not error:
        error = _call_isend(mpi.isend, buffer, 1, words(padded)[0], peer, tag, comm, request)
    _call_on_datatype(mpi.free, padded)  # MPI keeps it until the send has ended
    return error
