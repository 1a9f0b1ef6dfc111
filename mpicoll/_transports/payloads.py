"""The blocks of the arena that hold payloads too large for a slot.

The process has one list of them, so that an idle group holds none back. A call reuses one of the
latest natively, and comes here only for another.
"""

from __future__ import annotations

from mpicoll._native.loader import load
from mpicoll._native.memory import arena
from mpicoll._native.memory.free_list import size_class, sweepers
from mpicoll._native.records import PayloadBlock
from mpicoll._native.word_types import Address

#: A thread owns an entry while it has it popped.
blocks: list[PayloadBlock] = []

_ALWAYS_SWEEP_BYTES = 1 << 20  # a sweep costs less than the pages of such a block
_takes_until_sweep, _has_blocks = 0, False


def take_block(nbytes: int) -> PayloadBlock:
    """The caller fills in who reads it."""
    global _takes_until_sweep, _has_blocks
    _has_blocks = True
    # Long lists are swept less often, so that a call's cost does not grow with them.
    _takes_until_sweep -= 1
    block, own = PayloadBlock(), arena.own_arena()
    block.nbytes = size_class(nbytes)
    is_sweep_due = _takes_until_sweep < 0 or nbytes >= _ALWAYS_SWEEP_BYTES
    reclaimed = reclaim(block.nbytes) if is_sweep_due else 0
    block.address = Address(reclaimed or own.idle.take(block.nbytes) or own.allocate(block.nbytes))
    blocks.append(block)
    return block


def reclaim(wanted_bytes: int = 0, closed: object = None) -> int:
    """Make the blocks idle that have been read, or belong to a `closed` channel.

    One of `wanted_bytes` is returned instead.
    """
    global _takes_until_sweep
    found, has_been_read, idle = 0, load("window.has_been_read").call, arena.own_arena().idle
    for _ in range(len(blocks)):
        try:
            block = blocks.pop(0)
        except IndexError:  # another thread is sweeping too
            break
        if not block.channel or (block.channel is not closed and not has_been_read(id(block))):
            blocks.append(block)
        elif block.nbytes == wanted_bytes and not found:
            found = block.address
        else:
            idle.put(block.address, block.nbytes)
    _takes_until_sweep = len(blocks) >> 2
    return found


def trim() -> None:
    if _has_blocks:
        reclaim()
        arena.own_arena().idle.trim()


sweepers.append(trim)
