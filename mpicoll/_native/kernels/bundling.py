"""Carrying the small messages of an all-to-all between nodes, in one bundle for each pair."""

from __future__ import annotations

from mpicoll._native import layout
from mpicoll._native.kernels import leading, window
from mpicoll._native.kernels.intrinsics import (
    addresses,
    copy_bytes,
    helper,
    record_at,
    words,
)
from mpicoll._native.kernels.objects import channel_at, operation_at
from mpicoll._native.layout import CACHE_LINE, DONE, RECEIVE, SEND, WORD
from mpicoll._native.word_types import Address, Object

_bundles_at, _BUNDLES_BYTES = record_at(layout.Bundles), layout.size_of(layout.Bundles)
_open_at = record_at(layout.OpenBundled)
_entry_at, _ENTRY_BYTES = record_at(layout.DirectoryEntry), layout.size_of(layout.DirectoryEntry)


@helper
def _pack(handle: Object, directory: int, node: int, bundle: Address) -> int:
    """Returns its size."""
    ranks = channel_at(window.channel_of(handle)).local_size
    end = ranks * WORD
    for rank in range(ranks):
        payload = window.payload_of(handle, rank)
        segment = _entry_at(payload + directory + node * _ENTRY_BYTES)
        copy_bytes(bundle + end, payload + segment.offset, segment.label)
        words(bundle)[rank], end = end, end + segment.label
    return end


def bundle(handle: Object, fields: Address) -> int:
    operation, step, link = operation_at(handle), _bundles_at(fields), fields + _BUNDLES_BYTES
    own, nodes = leading.link_at(link).node, leading.link_at(link).nodes
    payload = addresses(operation.bases)[SEND]
    if not step.outboxes:
        greeting = leading.greeting_at(payload + step.message)
        if greeting.lowest == greeting.highest:  # or the payloads may hold anything
            greeting.nbytes = _pack(
                handle, step.directory, 1 - own, payload + step.message + CACHE_LINE
            )
        return DONE
    for distance in range(1, 0 if operation.progress else nodes):
        source, target = (own - distance) % nodes, (own + distance) % nodes
        inbox, outbox = (
            step.inboxes + source * step.capacity,
            step.outboxes + target * step.capacity,
        )
        status = leading.post(
            handle, link, False, payload + inbox, step.capacity, source, 2 * distance - 2
        )
        if status == DONE:
            nbytes = _pack(handle, step.directory, target, payload + outbox)
            status = leading.post(
                handle, link, True, payload + outbox, nbytes, target, 2 * distance - 1
            )
        if status != DONE:
            return status
    status = leading.test(handle, link, 2 * (nodes - 1))
    operation.progress = status != DONE
    return status


def open_message(handle: Object, fields: Address) -> int:
    operation, step = operation_at(handle), _open_at(fields)
    bases = addresses(operation.bases)
    bases[RECEIVE] = bases[step.base] + step.offset
    if step.is_bundled:
        inbox = window.payload_of(handle, 0) + step.inbox
        segment, rank = (
            inbox + words(inbox)[step.sender],
            channel_at(window.channel_of(handle)).local_rank,
        )
        bases[RECEIVE] = segment + WORD + rank * words(segment)[0]
    return DONE
