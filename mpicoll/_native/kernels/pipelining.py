"""Large messages on the window, which peers read piece by piece while they are being written.

Before the data of such a message lie the words by which its two ends keep in step:

    places    a word for each piece   0 until the sender has written it; then 1 + its offset
    counters  a line for each reader  how many pieces that reader is done with

A piece takes the place of an earlier one that all readers are done with, so a message whose
readers keep up stays in the cache. Otherwise it takes a new place. A sender therefore never waits,
unless it has been given less room than the message needs.
"""

from __future__ import annotations

from mpicoll._native import layout
from mpicoll._native.cache import ASSERTS
from mpicoll._native.kernels import assertions, window
from mpicoll._native.kernels.copying import move_bytes, move_row, stores_to_use
from mpicoll._native.kernels.folding import call_fold
from mpicoll._native.kernels.intrinsics import (
    addresses,
    helper,
    load_acquire,
    now,
    pause,
    record_at,
    stack_bytes,
    store_release,
    stream_fence,
    words,
)
from mpicoll._native.kernels.objects import operation_at
from mpicoll._native.layout import (
    CACHE_LINE,
    CACHED,
    DONE,
    MISMATCH,
    PENDING,
    RECEIVE,
    SCRATCH,
    SEND,
    STREAMED,
    TABLE,
    WORD,
)
from mpicoll._native.word_types import NO_ADDRESS, Address, Object
from mpicoll._tuning import POLLS_PER_PIECE

_pipeline_at, _progress_at = record_at(layout.Pipeline), record_at(layout.PipelineProgress)
_outgoing_at, _OUTGOING_BYTES = record_at(layout.Outgoing), layout.size_of(layout.Outgoing)
_incoming_at, _INCOMING_BYTES = record_at(layout.Incoming), layout.size_of(layout.Incoming)
_span_at, _SPAN_BYTES = record_at(layout.Span), layout.size_of(layout.Span)
_loop_at, _LOOP_BYTES = record_at(layout.Loop), layout.size_of(layout.Loop)
_PIPELINE_BYTES, _OPEN_BYTES = layout.size_of(layout.Pipeline), layout.size_of(layout.Open)
_PROGRESS_BYTES = layout.size_of(layout.PipelineProgress)
_stage_at = record_at(layout.PipelineStage)


@helper
def _base(handle: Object, base: int) -> Address:
    return addresses(operation_at(handle).bases)[base]


@helper
def _outgoing(handle: Object, pipeline: Address, index: int) -> Address:
    first = _base(handle, TABLE) + _pipeline_at(pipeline).outgoing
    return first + index * (_OUTGOING_BYTES + _SPAN_BYTES)


@helper
def _incoming(handle: Object, pipeline: Address, index: int) -> Address:
    first = _base(handle, TABLE) + _pipeline_at(pipeline).incoming
    return first + index * (_INCOMING_BYTES + _SPAN_BYTES + _OPEN_BYTES)


@helper
def _progress(handle: Object, pipeline: Address, index: int) -> Address:
    """The outgoing messages come first, then the incoming ones, and then the reduction."""
    return _base(handle, SCRATCH) + _pipeline_at(pipeline).progress + index * _PROGRESS_BYTES


@helper
def _counter(data: Address, reader: int) -> Address:
    return data + -(reader + 1) * CACHE_LINE


@helper
def _place(data: Address, readers: int, piece: int) -> Address:
    return data + -(readers * CACHE_LINE + (piece + 1) * WORD)


@helper
def _copy_span(
    handle: Object,
    address: Address,
    first: int,
    nbytes: int,
    flat: Address,
    is_outward: bool,
    stores: int,
) -> None:
    """Copy some bytes of a Span to consecutive ones at `flat`, or else from them."""
    span = _span_at(address)
    loops, item = _base(handle, TABLE) + span.loops, span.item_bytes
    inner, first = _loop_at(loops), first + span.first
    while nbytes:
        rest, within = divmod(first, item)
        at, left_in_row = _base(handle, span.base) + span.offset + within, inner.extent
        for level in range(span.loop_count):
            loop = _loop_at(loops + level * _LOOP_BYTES)
            rest, index = divmod(rest, loop.extent)
            at += index * loop.source_stride
            left_in_row -= 0 if level else index
        if ASSERTS:
            low = at - _base(handle, span.base)
            assertions.lies_in(handle, span.base, low, low + min(item - within, nbytes))
        target, source = (flat, at) if is_outward else (at, flat)
        if within or nbytes < item:
            moved = min(item - within, nbytes)
            move_bytes(target, source, moved, stores)
        else:
            items, stride = min(left_in_row, nbytes // item), inner.source_stride
            step_out, step_in = (item, stride) if is_outward else (stride, item)
            move_row(target, source, items, step_out, step_in, item, stores)
            moved = items * item
        first, nbytes, flat = first + moved, nbytes - moved, flat + moved
    if stores == STREAMED:
        stream_fence()


@helper
def _is_read(handle: Object, outgoing: Address, data: Address, piece: int) -> bool:
    """Whether all readers are done with it. One whose call has failed will not read on."""
    message = _outgoing_at(outgoing)
    for reader in range(message.readers):
        rank = message.first_reader + reader
        is_behind = rank != message.skipped and load_acquire(_counter(data, reader)) <= piece
        if is_behind and not window.has_finished(handle, rank):
            return False
    return True


@helper
def _send_piece(handle: Object, pipeline: Address, index: int) -> bool:
    step, outgoing = _pipeline_at(pipeline), _outgoing(handle, pipeline, index)
    message, own = _outgoing_at(outgoing), _progress_at(_progress(handle, pipeline, index))
    if not own.bytes_left:
        return False
    data, stores = _base(handle, SEND) + message.data, operation_at(handle).payload_stores
    is_due = own.pieces - own.oldest >= step.least_places
    if is_due and _is_read(handle, outgoing, data, own.oldest):
        offset = words(_place(data, message.readers, own.oldest))[0] - 1
        own.oldest += 1
    else:
        offset = (own.pieces - own.oldest) * own.piece_bytes
        if offset >= message.room:
            return False
        stores = STREAMED if offset * step.outgoing_count >= step.cached_bytes else stores
    first, nbytes = own.pieces * own.piece_bytes, min(own.bytes_left, own.piece_bytes)
    if ASSERTS:
        assertions.lies_in(handle, SEND, message.data + offset, message.data + offset + nbytes)
    _copy_span(handle, outgoing + _OUTGOING_BYTES, first, nbytes, data + offset, True, stores)
    store_release(_place(data, message.readers, own.pieces), 1 + offset)
    own.pieces, own.bytes_left = own.pieces + 1, own.bytes_left - nbytes
    return True


@helper
def _next_piece(handle: Object, pipeline: Address, index: int) -> Address:
    """Where the next piece of an incoming message lies, if it has come."""
    step, incoming = _pipeline_at(pipeline), _incoming(handle, pipeline, index)
    own = _progress_at(_progress(handle, pipeline, step.outgoing_count + index))
    if not (own.data and own.bytes_left):
        return NO_ADDRESS
    if _span_at(incoming + _INCOMING_BYTES).nbytes < step.least_bytes:
        return own.data + own.pieces * own.piece_bytes
    place = load_acquire(_place(own.data, _incoming_at(incoming).readers, own.pieces))
    return own.data + (place - 1) if place else NO_ADDRESS


@helper
def _finish_piece(handle: Object, pipeline: Address, index: int) -> None:
    step, incoming = _pipeline_at(pipeline), _incoming(handle, pipeline, index)
    own = _progress_at(_progress(handle, pipeline, step.outgoing_count + index))
    own.pieces, own.bytes_left = own.pieces + 1, max(own.bytes_left - own.piece_bytes, 0)
    if own.bytes_left > (step.least_places - 1) * own.piece_bytes:  # or no piece needs the place
        store_release(_counter(own.data, _incoming_at(incoming).reader), own.pieces)


@helper
def _receive_piece(handle: Object, pipeline: Address, index: int) -> bool:
    step, piece = _pipeline_at(pipeline), _next_piece(handle, pipeline, index)
    if piece:
        own = _progress_at(_progress(handle, pipeline, step.outgoing_count + index))
        span = _incoming(handle, pipeline, index) + _INCOMING_BYTES
        first, nbytes = own.pieces * own.piece_bytes, min(own.bytes_left, own.piece_bytes)
        stores = stores_to_use(step.stores, operation_at(handle).payload_stores)
        _copy_span(handle, span, first, nbytes, piece, False, stores)
        _finish_piece(handle, pipeline, index)
    return piece != NO_ADDRESS


@helper
def _reduction(handle: Object, pipeline: Address) -> Address:
    """Its progress. This rank's own source has been set aside in the target from `oldest` on."""
    step = _pipeline_at(pipeline)
    return _progress(handle, pipeline, step.outgoing_count + step.incoming_count)


@helper
def _keep_piece(handle: Object, pipeline: Address, piece: int) -> Address:
    """Copy a piece of this rank's own source to the target."""
    step, own_source = _pipeline_at(pipeline), pipeline + _PIPELINE_BYTES
    own = _progress_at(_reduction(handle, pipeline))
    first = piece * own.piece_bytes
    target = _base(handle, step.target) + step.target_offset + first
    nbytes = min(_span_at(own_source).nbytes - first, own.piece_bytes)
    _copy_span(handle, own_source, first, nbytes, target, True, CACHED)
    return target


@helper
def _fold_piece(handle: Object, pipeline: Address, sources: Address) -> bool:
    step, own = _pipeline_at(pipeline), _progress_at(_reduction(handle, pipeline))
    if not own.bytes_left:
        return False
    for index in range(step.outgoing_count):  # the target may be the input
        sent = _progress_at(_progress(handle, pipeline, index))
        if sent.bytes_left and sent.pieces <= own.pieces:
            return False
    for index in range(step.incoming_count):
        position = index + (0 <= step.own_source <= index)
        addresses(sources)[position] = _next_piece(handle, pipeline, index)
        if not addresses(sources)[position]:
            return False
    first, nbytes = own.pieces * own.piece_bytes, min(own.bytes_left, own.piece_bytes)
    target = _base(handle, step.target) + step.target_offset + first
    stores = stores_to_use(step.stores, operation_at(handle).payload_stores)
    if step.own_source >= 0:
        span, source = _span_at(pipeline + _PIPELINE_BYTES), target
        if own.pieces < own.oldest and span.loop_count:
            _keep_piece(handle, pipeline, own.pieces)
        elif own.pieces < own.oldest:
            source = _base(handle, span.base) + span.offset + span.first + first
        addresses(sources)[step.own_source] = source
        stores = CACHED if source == target and stores == STREAMED else stores
    count = step.incoming_count + (step.own_source >= 0)
    call_fold(step.kernel, target, sources, count, nbytes, step.divisor, stores)
    if stores == STREAMED:
        stream_fence()
    for index in range(step.incoming_count):
        _finish_piece(handle, pipeline, index)
    own.pieces, own.bytes_left = own.pieces + 1, own.bytes_left - nbytes
    return True


@helper
def _open_messages(handle: Object, pipeline: Address) -> int:
    """The peers must have arrived."""
    step = _pipeline_at(pipeline)
    for index in range(step.incoming_count):
        own = _progress_at(_progress(handle, pipeline, step.outgoing_count + index))
        if not own.data:
            opening = _incoming(handle, pipeline, index) + _INCOMING_BYTES + _SPAN_BYTES
            if window.open_message(handle, opening) != DONE:
                return MISMATCH
            own.data = _base(handle, RECEIVE)
    return DONE


@helper
def _take_turn(handle: Object, pipeline: Address, sources: Address, may_receive: bool) -> bool:
    """Move each message on by a piece. Gives whether any could move."""
    step, has_moved = _pipeline_at(pipeline), False
    for index in range(step.outgoing_count):
        has_moved |= _send_piece(handle, pipeline, index)
    if step.kernel:
        return (may_receive and _fold_piece(handle, pipeline, sources)) or has_moved
    for index in range(step.incoming_count if may_receive else 0):
        has_moved |= _receive_piece(handle, pipeline, index)
    return has_moved


@helper
def _bytes_left(handle: Object, pipeline: Address, messages: int) -> int:
    total = 0
    for index in range(messages):
        total += _progress_at(_progress(handle, pipeline, index)).bytes_left
    return total


@helper
def _begin(handle: Object, pipeline: Address) -> None:
    step = _pipeline_at(pipeline)
    for index in range(step.outgoing_count + step.incoming_count + 1):
        span = pipeline + _PIPELINE_BYTES
        if index < step.outgoing_count:
            span = _outgoing(handle, pipeline, index) + _OUTGOING_BYTES
        elif index < step.outgoing_count + step.incoming_count:
            span = _incoming(handle, pipeline, index - step.outgoing_count) + _INCOMING_BYTES
        own = _progress_at(_progress(handle, pipeline, index))
        own.bytes_left, own.data = _span_at(span).nbytes, NO_ADDRESS
        own.pieces, own.oldest, own.piece_bytes = 0, 0, step.least_piece_bytes
        while own.piece_bytes < step.most_piece_bytes and 4 * own.piece_bytes <= own.bytes_left:
            own.piece_bytes *= 2
    reduction = _progress_at(_reduction(handle, pipeline))
    reduction.oldest = -(-reduction.bytes_left // reduction.piece_bytes)
    for index in range(step.outgoing_count):
        outgoing = _outgoing(handle, pipeline, index)
        message, own = _outgoing_at(outgoing), _progress_at(_progress(handle, pipeline, index))
        data, span = _base(handle, SEND) + message.data, outgoing + _OUTGOING_BYTES
        if own.bytes_left < step.least_bytes:  # its reader may have no pipeline
            _copy_span(handle, span, 0, own.bytes_left, data, True, CACHED)
            own.bytes_left = 0
            continue
        for reader in range(message.readers):
            words(_counter(data, reader))[0] = 0
        for piece in range(-(-own.bytes_left // own.piece_bytes)):
            words(_place(data, message.readers, piece))[0] = 0


@helper
def _capture(handle: Object, pipeline: Address, sources: Address, peers: Address) -> None:
    """Send all that there is room for. Meanwhile take what has come, while it is in a cache."""
    step, reduction = _pipeline_at(pipeline), _progress_at(_reduction(handle, pipeline))
    is_open, must_keep = False, step.own_source >= 0 and not step.keeps_inputs
    while True:
        is_sent = not _bytes_left(handle, pipeline, step.outgoing_count)
        if is_sent and not (must_keep and reduction.pieces < reduction.oldest):
            return
        if peers and not is_open and window.await_peers(handle, peers) == DONE:
            is_open = _open_messages(handle, pipeline) == DONE
        if _take_turn(handle, pipeline, sources, is_open):
            continue
        if not is_sent:
            return
        reduction.oldest -= 1  # from the end, since the reduction may yet catch up
        _keep_piece(handle, pipeline, reduction.oldest)


@helper
def _is_abandoned(handle: Object, pipeline: Address) -> bool:
    """Whether a sender's call has failed before it had written all."""
    step = _pipeline_at(pipeline)
    for index in range(step.incoming_count):
        own = _progress_at(_progress(handle, pipeline, step.outgoing_count + index))
        sender = _incoming_at(_incoming(handle, pipeline, index)).sender
        has_ended = own.bytes_left != 0 and window.has_finished(handle, sender)
        if has_ended and not _next_piece(handle, pipeline, index):
            return True
    return False


@helper
def _complete(handle: Object, pipeline: Address, sources: Address) -> int:
    if _open_messages(handle, pipeline) != DONE:
        return MISMATCH
    step, has_moved, polls_left = _pipeline_at(pipeline), False, 1
    while _bytes_left(handle, pipeline, step.outgoing_count + step.incoming_count + 1):
        if _take_turn(handle, pipeline, sources, True):
            has_moved, polls_left = True, POLLS_PER_PIECE
            continue
        polls_left -= 1
        if not polls_left:
            if has_moved:  # which keeps the progress thread's naps short
                operation_at(handle).moved_at = now()
            return MISMATCH if _is_abandoned(handle, pipeline) else PENDING
        pause()
    return DONE


def advance(handle: Object, fields: Address) -> int:
    step = _stage_at(fields)
    pipeline, peers = _base(handle, TABLE) + step.pipeline, _base(handle, TABLE) + step.peers
    sources = stack_bytes((_pipeline_at(pipeline).incoming_count + 1) * WORD)
    if step.stage == layout.COMPLETE:
        return _complete(handle, pipeline, sources)
    if step.stage == layout.BEGIN:
        _begin(handle, pipeline)
    else:
        _capture(handle, pipeline, sources, peers if step.peers else NO_ADDRESS)
    return DONE
