"""Carrying the small messages of an all-to-all between nodes, in one bundle for each pair."""

from __future__ import annotations

from mpicoll._native import layout
from mpicoll._native.kernels import leading, window
from mpicoll._native.kernels.intrinsics import copy_bytes, helper, record_at, words
from mpicoll._native.kernels.objects import channel_at, operation_at
from mpicoll._native.layout import CACHE_LINE, DONE, RECEIVE, SEND, WORD

_bundles_at, _BUNDLES_BYTES = record_at(layout.Bundles), layout.size_of(layout.Bundles)
_parcel_at, _PARCEL_BYTES = record_at(layout.Parcel), layout.size_of(layout.Parcel)


@helper
def _pack(address: int, parcels: int, node: int, bundle: int) -> int:
    """Returns its size."""
    ranks = channel_at(window.channel_of(address)).local_size
    end = ranks * WORD
    for rank in range(ranks):
        payload = window.payload_of(address, rank)
        segment = _parcel_at(payload + parcels + node * _PARCEL_BYTES)
        copy_bytes(bundle + end, payload + segment.offset, segment.label)
        words(bundle)[rank], end = end, end + segment.label
    return end


def bundle(address: int, fields: int) -> int:
    operation, step, link = operation_at(address), _bundles_at(fields), fields + _BUNDLES_BYTES
    own, nodes = leading.link_at(link).node, leading.link_at(link).nodes
    payload = words(operation.bases)[SEND]
    if not step.outboxes:
        greeting = leading.greeting_at(payload + step.message)
        if greeting.lowest == greeting.highest:  # or the payloads may hold anything
            greeting.nbytes = _pack(
                address, step.parcels, 1 - own, payload + step.message + CACHE_LINE
            )
        return DONE
    for distance in range(1, 0 if operation.progress else nodes):
        source, target = (own - distance) % nodes, (own + distance) % nodes
        inbox, outbox = (
            step.inboxes + source * step.capacity,
            step.outboxes + target * step.capacity,
        )
        status = leading.post(
            address, link, False, payload + inbox, step.capacity, source, 2 * distance - 2
        )
        if status == DONE:
            nbytes = _pack(address, step.parcels, target, payload + outbox)
            status = leading.post(
                address, link, True, payload + outbox, nbytes, target, 2 * distance - 1
            )
        if status != DONE:
            return status
    status = leading.test(address, link, 2 * (nodes - 1))
    operation.progress = status != DONE
    return status


def open_message(address: int, fields: int) -> int:
    """With whether it is in a bundle, that one's offset, its sender there, and else its place."""
    operation, given = operation_at(address), words(fields)
    bases, operation.lender = words(operation.bases), 0
    bases[RECEIVE] = bases[given[3]] + given[4]
    if given[0]:
        inbox = window.payload_of(address, 0) + given[1]
        segment, rank = (
            inbox + words(inbox)[given[2]],
            channel_at(window.channel_of(address)).local_rank,
        )
        bases[RECEIVE] = segment + WORD + rank * words(segment)[0]
    return DONE
