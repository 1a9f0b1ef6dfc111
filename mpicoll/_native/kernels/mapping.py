"""Mapping more of an arena, where virtual memory is too scarce to map it whole."""

from __future__ import annotations

from numba import types

from mpicoll._native import layout
from mpicoll._native.kernels.intrinsics import (
    addresses,
    c_function,
    compare_and_swap,
    helper,
    load_acquire,
    record_at,
    sched_yield,
    store_release,
)
from mpicoll._native.layout import DONE, UNMAPPED
from mpicoll._native.word_types import Address, Object

_count_at, _COUNT_BYTES = record_at(layout.Count), layout.size_of(layout.Count)
_mapping_at = record_at(layout.Mapping)
_MAPPED, _LOCK = (layout.offset_of(layout.Mapping, name) for name in ("mapped_bytes", "lock"))
_mremap = c_function("mremap", types.int64, types.int64, types.int64, types.int64, types.int32)


@helper
def _grow(address: Address, nbytes: int) -> bool:
    """The last mapped page is stretched in place. Each file has had its first from the start."""
    mapping = _mapping_at(address)
    if load_acquire(address + _MAPPED) >= nbytes:
        return True
    while not compare_and_swap(address + _LOCK, 0, 1):
        sched_yield()
    page, is_sound = mapping.page_bytes, True
    while is_sound and mapping.mapped_bytes < nbytes:
        file_start = mapping.mapped_bytes - mapping.mapped_bytes % mapping.file_bytes
        last_page = max(mapping.mapped_bytes - page, file_start)
        end = min(nbytes, file_start + mapping.file_bytes)
        is_sound = _mremap(mapping.address + last_page, page, end - last_page, 0) != -1
        if is_sound:
            store_release(address + _MAPPED, end)
    store_release(address + _LOCK, 0)
    return is_sound


def grow(mapping: Address, nbytes: int) -> int:
    return _grow(mapping, nbytes)


def catch_up(operation: Object, fields: Address) -> int:
    """With a Count of the Mappings of the peers that have arrived."""
    for index in range(_count_at(fields).entries):
        mapping = addresses(fields + _COUNT_BYTES)[index]
        if not _grow(mapping, load_acquire(_mapping_at(mapping).address)):
            return UNMAPPED
    return DONE
