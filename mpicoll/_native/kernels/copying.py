"""The step that copies: all packing, unpacking and filling."""

from __future__ import annotations

from collections.abc import Callable

from mpicoll._native import layout
from mpicoll._native.kernels.intrinsics import (
    addresses,
    copy_bytes,
    helper,
    indirect_call,
    inlined,
    prefetch_to_read,
    prefetch_to_write,
    record_at,
    stream_fence,
    stream_line,
)
from mpicoll._native.layout import CACHE_LINE, CACHED, PREFETCHED, SEND, STREAMED
from mpicoll._native.word_types import Address
from mpicoll._tuning import PAIRED_COPY_BYTES, PREFETCH_DISTANCE

_copy_at, _COPY_BYTES = record_at(layout.Copy), layout.size_of(layout.Copy)
_loop_at, _LOOP_BYTES = record_at(layout.Loop), layout.size_of(layout.Loop)
_call_convert: Callable[[Address, Address, Address, int, int, Address, int], int] = indirect_call(6)
_SHORTEST_STREAM = 8 * CACHE_LINE  # a shorter run is mostly partial lines


@inlined
def write_lines(target: Address, source: Address, lines: int, stores: int) -> None:
    """Copy whole cache lines to an aligned target, STREAMED or PREFETCHED."""
    if stores == STREAMED:
        for line in range(lines):
            stream_line(target + line * CACHE_LINE, source + line * CACHE_LINE)
        return
    for line in range(lines):
        to, start = target + line * CACHE_LINE, source + line * CACHE_LINE
        prefetch_to_read(start + PREFETCH_DISTANCE)
        prefetch_to_write(to + PREFETCH_DISTANCE)
        copy_bytes(to, start, CACHE_LINE)


@helper
def move_bytes(target: Address, source: Address, nbytes: int, stores: int) -> None:
    if target == source:  # an input that is its own output
        return
    if stores == CACHED or nbytes < _SHORTEST_STREAM:
        copy_bytes(target, source, nbytes)
        return
    head = -target & (CACHE_LINE - 1)
    lines = (nbytes - head) // CACHE_LINE
    done = head + lines * CACHE_LINE
    copy_bytes(target, source, head)
    write_lines(target + head, source + head, lines, stores)
    copy_bytes(target + done, source + done, nbytes - done)


@helper
def move_row(
    target: Address,
    source: Address,
    extent: int,
    step_out: int,
    step_in: int,
    item: int,
    stores: int,
) -> None:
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
            move_bytes(target + index * step_out, source + index * step_in, item, stores)


@helper
def _run_copy(
    address: Address, target: Address, source: Address, factor: Address, stores: int
) -> None:
    step = _copy_at(address)
    loops = address + _COPY_BYTES
    inner, rows = _loop_at(loops), 1
    for level in range(1, step.loop_count):
        rows *= _loop_at(loops + level * _LOOP_BYTES).extent
    for row in range(rows):
        rest, row_source, row_target = row, source, target
        for level in range(1, step.loop_count):
            loop = _loop_at(loops + level * _LOOP_BYTES)
            index = rest
            if level < step.loop_count - 1:
                rest //= loop.extent
                index -= rest * loop.extent
            row_source += index * loop.source_stride
            row_target += index * loop.target_stride
        if step.convert:
            _call_convert(
                step.convert,
                row_target,
                row_source,
                inner.source_stride,
                inner.extent,
                factor,
                stores,
            )
        else:
            step_out, step_in = inner.target_stride, inner.source_stride
            move_row(
                row_target, row_source, inner.extent, step_out, step_in, step.item_bytes, stores
            )
    if stores == STREAMED:
        stream_fence()


@helper
def _run_pair(
    first: Address,
    targets: tuple[Address, Address],
    source: Address,
    factor: Address,
    stores: tuple[int, int],
) -> None:
    """Two copies of one contiguous range, in pieces, so that the second reads from the cache."""
    step = _copy_at(first)
    done, nbytes = 0, step.item_bytes * _loop_at(first + _COPY_BYTES).extent
    while done < nbytes:
        piece = min(PAIRED_COPY_BYTES, nbytes - done)
        for which in range(2):
            to, item = targets[which] + done, step.item_bytes
            if step.convert:
                _call_convert(
                    step.convert, to, source + done, item, piece // item, factor, stores[which]
                )
            else:
                move_bytes(to, source + done, piece, stores[which])
        done += piece
    stream_fence()


@helper
def stores_to_use(wanted: int, payload_stores: int) -> int:
    """Prefetching pays on some processors only, which the timing of the payload has shown."""
    return CACHED if wanted == PREFETCHED and payload_stores == CACHED else wanted


@helper
def _target_of(fields: Address, bases: Address, payload_stores: int) -> tuple[Address, int]:
    """Its address, and the kind of store."""
    step = _copy_at(fields)
    stores = step.stores if step.convert else stores_to_use(step.stores, payload_stores)
    if payload_stores != CACHED and step.target == SEND:
        stores = payload_stores
    return addresses(bases)[step.target] + step.target_offset, stores


@helper
def copy(fields: Address, step_bytes: int, bases: Address, payload_stores: int) -> int:
    """Take a COPY step, or a pair of them. Returns how many bytes of the table that was."""
    step = _copy_at(fields)
    source, factor = (
        addresses(bases)[step.source] + step.source_offset,
        addresses(bases)[step.factor],
    )
    is_run = step.loop_count == 1 and _loop_at(fields + _COPY_BYTES).extent == 1
    is_cached = payload_stores == CACHED or step.item_bytes < _SHORTEST_STREAM
    if is_run and is_cached and step.item_bytes <= PAIRED_COPY_BYTES and not step.convert:
        target = addresses(bases)[step.target] + step.target_offset
        move_bytes(target, source, step.item_bytes, CACHED)
        return step_bytes
    target, stores = _target_of(fields, bases, payload_stores)
    if step.paired and step.item_bytes * _loop_at(fields + _COPY_BYTES).extent > PAIRED_COPY_BYTES:
        other = _target_of(fields + step_bytes, bases, payload_stores)
        _run_pair(fields, (target, other[0]), source, factor, (stores, other[1]))
        return 2 * step_bytes
    _run_copy(fields, target, source, factor, stores)
    return step_bytes


def plain_copy(target: Address, source: Address, nbytes: int, stores: int) -> int:
    move_bytes(target, source, nbytes, stores)
    stream_fence()
    return 0
