"""Running tables of strided copies: all packing, unpacking and filling."""

from __future__ import annotations

from mpicoll._kernels import layout
from mpicoll._kernels.intrinsics import (
    copy_bytes,
    data_of,
    helper,
    indirect_call,
    record_at,
    stream_fence,
    stream_line,
    words,
)
from mpicoll._kernels.layout import ABSOLUTE, BUFFER, CACHE_LINE, WORD, Arrays

_copy_at, _COPY_BYTES = record_at(layout.Copy), layout.size_of(layout.Copy)
_loop_at, _LOOP_BYTES = record_at(layout.Loop), layout.size_of(layout.Loop)
_call_convert = indirect_call(6)
_SHORTEST_STREAM = 8 * CACHE_LINE  # a shorter run is mostly partial lines


@helper
def move_bytes(target: int, source: int, nbytes: int, streaming: int) -> None:
    """memcpy, or a copy past the cache, which the caller must end with `stream_fence`."""
    if not streaming or nbytes < _SHORTEST_STREAM:
        copy_bytes(target, source, nbytes)
        return
    done = -target & (CACHE_LINE - 1)
    copy_bytes(target, source, done)
    while done + CACHE_LINE <= nbytes:
        stream_line(target + done, source + done)
        done += CACHE_LINE
    copy_bytes(target + done, source + done, nbytes - done)


@helper
def _move_row(target: int, source: int, loop_address: int, item: int, streaming: int) -> None:
    loop = _loop_at(loop_address)
    extent, step_in, step_out = loop.extent, loop.source_stride, loop.target_stride
    # A copy of a constant size compiles to one load and one store.
    if item == 8:
        for index in range(extent):
            copy_bytes(target + index * step_out, source + index * step_in, 8)
    elif item == 4:
        for index in range(extent):
            copy_bytes(target + index * step_out, source + index * step_in, 4)
    elif item == 16:
        for index in range(extent):
            copy_bytes(target + index * step_out, source + index * step_in, 16)
    else:
        for index in range(extent):
            move_bytes(target + index * step_out, source + index * step_in, item, streaming)


@helper
def _run_copy(address: int, target: int, source: int, factor: int, streaming: int) -> None:
    copy = _copy_at(address)
    loops = address + _COPY_BYTES
    rows = 1
    for level in range(1, copy.loop_count):
        rows *= _loop_at(loops + level * _LOOP_BYTES).extent
    for row in range(rows):
        rest, row_source, row_target = row, source, target
        for level in range(1, copy.loop_count):
            loop = _loop_at(loops + level * _LOOP_BYTES)
            index = rest
            if level < copy.loop_count - 1:
                rest //= loop.extent
                index -= rest * loop.extent
            row_source += index * loop.source_stride
            row_target += index * loop.target_stride
        if copy.convert:
            inner = _loop_at(loops)
            _call_convert(
                copy.convert,
                row_target,
                row_source,
                inner.source_stride,
                inner.extent,
                factor,
                streaming,
            )
        else:
            _move_row(row_target, row_source, loops, copy.item_bytes, streaming)
    if streaming:
        stream_fence()


@helper
def run_copies(table: int, inputs: int, outputs: int, buffer: int, stream_buffer: int) -> None:
    """With `stream_buffer`, all writes to the buffer go past the cache."""
    address = table + WORD
    for _ in range(words(table)[0]):
        copy = _copy_at(address)
        source, target = copy.source_offset, copy.target_offset
        if copy.source == BUFFER:
            source += buffer
        elif copy.source != ABSOLUTE:
            source += data_of(inputs, copy.source)
        target += buffer if copy.target == BUFFER else data_of(outputs, copy.target)
        factor = data_of(inputs, copy.source + 1) if copy.scaled else 0
        streaming = copy.streaming | (stream_buffer if copy.target == BUFFER else 0)
        _run_copy(address, target, source, factor, streaming)
        address += _COPY_BYTES + copy.loop_count * _LOOP_BYTES


def capture(table: int, inputs: Arrays, outputs: Arrays, buffers: Arrays) -> int:
    """Run a table whose BUFFER is `buffers[0]`."""
    run_copies(table, inputs, outputs, data_of(buffers, 0), 0)
    return 0
