"""A gather with `sizes="auto"` on the window. Each payload is a Piece, and then the array."""

from __future__ import annotations

from mpicoll._native import layout
from mpicoll._native.kernels import blocking, buffers, results, window
from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.intrinsics import copy_bytes, helper, record_at, stack_bytes, words
from mpicoll._native.layout import DONE, WORD
from mpicoll._native.word_types import NULL, Address, Object

_join_at, _JOIN_BYTES = record_at(layout.Join), layout.size_of(layout.Join)
_piece_at, _PIECE_BYTES = record_at(layout.Piece), layout.size_of(layout.Piece)


@helper
def _new_lengths(handle: Object, size: int) -> Object:
    shape = stack_bytes(WORD)
    words(shape)[0] = size
    lengths = buffers.new_array(py.runtime().int64_dtype, 1, shape, 0)
    for rank in range(size if lengths else 0):
        words(py.array_data(lengths))[rank] = _piece_at(window.payload_of(handle, rank)).length
    return lengths


@helper
def _fill(handle: Object, fields: Address, target: Address, total: int) -> None:
    step = _join_at(fields)
    for rank in range(step.size):
        payload = window.payload_of(handle, rank)
        nbytes = _piece_at(payload).length * step.inner_bytes
        for index in range(step.outer if nbytes else 0):
            to = target + index * total * step.inner_bytes
            blocking.copy(to, payload + _PIECE_BYTES + index * nbytes, nbytes)
        target += nbytes


@helper
def _new_result(handle: Object, fields: Address, total: int) -> Object:
    runtime, step = py.runtime(), _join_at(fields)
    shape, nbytes = stack_bytes(step.ndim * WORD), step.outer * total * step.inner_bytes
    copy_bytes(shape, fields + _JOIN_BYTES, step.ndim * WORD)
    words(shape)[step.axis] = total
    dtype = py.array_dtype(py.items_of(py.operation_at(handle).inputs)[0])
    array = buffers.new_array(dtype, step.ndim, shape, nbytes)
    if array and nbytes:
        blocking.announce_read(nbytes)
        thread = blocking.release_gil_for(nbytes)
        _fill(handle, fields, py.array_data(array), total)
        blocking.take_gil_back(thread)
    lazy = results.new_lazy(runtime.lazy_type, array, py.none()) if array else NULL
    py.release(array)
    return lazy


def collect(handle: Object, fields: Address) -> int:
    """It finds the lazy result. If a rank has withheld its array, it finds all ranks' lengths."""
    step, total, is_withheld = _join_at(fields), 0, 0
    for rank in range(step.size):
        piece = _piece_at(window.payload_of(handle, rank))
        total, is_withheld = total + piece.length, is_withheld | piece.is_withheld
    state = py.ensure_gil()
    found, item = py.new_tuple(1), NULL
    if found and is_withheld:
        item = py.items_of(found)[0] = _new_lengths(handle, step.size)
    elif found:
        item = py.items_of(found)[0] = _new_result(handle, fields, total * step.is_receiver)
    blocking.deliver(handle, found, item != NULL)
    py.restore_gil(state)
    return DONE
