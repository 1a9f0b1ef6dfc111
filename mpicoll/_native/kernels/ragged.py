"""Messages whose lengths only their senders know, on the window. `_calls.ragged` describes them.

A payload begins with the offset of each message. A message has the number of its parts, their
lengths, and then the parts, each rounded up to a word.
"""

from __future__ import annotations

from mpicoll._native import layout
from mpicoll._native.kernels import blocking, buffers, window
from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.intrinsics import addresses, helper, record_at, words
from mpicoll._native.layout import DONE, SEND, WORD
from mpicoll._native.word_types import NO_ADDRESS, NULL, Address, Object

_collect_at = record_at(layout.CollectMessages)


@helper
def _padded(nbytes: int) -> int:
    return (nbytes + WORD - 1) & -WORD


@helper
def _part_count(message: Object) -> int:
    return py.size_of(message) if py.type_of(message) == py.tuple_type() else 1


@helper
def _part(message: Object, index: int) -> tuple[Address, int]:
    """Where it lies, and its length. The first is a `bytes`, and the others are arrays."""
    if index:
        return py.data_of(message, index), py.length_of(message, index)
    first = py.items_of(message)[0] if py.type_of(message) == py.tuple_type() else message
    return py.content_of(first), py.size_of(first)


def inspect(handle: Object, messages: Object) -> int:
    """Make the messages the operation's inputs, and find the size of the payload."""
    operation, nbytes = py.operation_at(handle), 0
    for index in range(py.size_of(messages)):
        message = py.items_of(messages)[index]
        nbytes += 2 * WORD
        for part in range(_part_count(message)):
            nbytes += WORD + _padded(_part(message, part)[1])
    operation.payload_bytes = nbytes
    stand_ins, operation.inputs = operation.inputs, py.retained(messages)
    py.release(stand_ins)
    return 1


def pack(handle: Object, fields: Address) -> int:
    operation = py.operation_at(handle)
    messages, payload = operation.inputs, addresses(operation.bases)[SEND]
    end = py.size_of(messages) * WORD
    state = py.ensure_gil()
    for index in range(py.size_of(messages)):
        message, head = py.items_of(messages)[index], words(payload + end)
        words(payload)[index], head[0] = end, _part_count(message)
        end += (1 + head[0]) * WORD
        for part in range(head[0]):
            source, nbytes = _part(message, part)
            thread = blocking.release_gil_for(nbytes)
            blocking.copy(payload + end, source, nbytes)
            blocking.take_gil_back(thread)
            head[1 + part], end = nbytes, end + _padded(nbytes)
    py.restore_gil(state)
    return DONE


@helper
def _new_part(source: Address, length: Address, is_array: bool) -> Object:
    nbytes = words(length)[0]
    if is_array:
        part = buffers.new_array(py.runtime().uint8_dtype, 1, length, nbytes)
    else:
        part = py.new_bytes(NO_ADDRESS, nbytes)
    if part:
        thread = blocking.release_gil_for(nbytes)
        blocking.copy(py.array_data(part) if is_array else py.content_of(part), source, nbytes)
        blocking.take_gil_back(thread)
    return part


@helper
def _new_message(start: Address) -> Object:
    count, lengths = words(start)[0], start + WORD
    source = lengths + count * WORD
    if count == 1:
        return _new_part(source, lengths, False)
    message = py.new_tuple(count)
    for index in range(count if message else 0):
        part = py.items_of(message)[index] = _new_part(source, lengths + index * WORD, index > 0)
        if not part:
            py.release(message)
            return NULL
        source += _padded(words(lengths)[index])
    return message


@helper
def _message_of(handle: Object, sender: int, index: int) -> Address:
    payload = window.payload_of(handle, sender)
    return payload + words(payload)[index]


def collect(handle: Object, fields: Address) -> int:
    step, nbytes = _collect_at(fields), 0
    for sender in range(step.first_sender, step.first_sender + step.senders):
        head = words(_message_of(handle, sender, step.message))
        for part in range(head[0]):
            nbytes += head[1 + part]
    state = py.ensure_gil()
    blocking.announce_read(nbytes)
    found = py.new_tuple(step.senders)
    is_whole = found != NULL
    for index in range(step.senders):
        if is_whole:
            message = _new_message(_message_of(handle, step.first_sender + index, step.message))
            py.items_of(found)[index], is_whole = message, message != NULL
    blocking.deliver(handle, found, is_whole)
    py.restore_gil(state)
    return DONE
