"""The blocks of the arena that hold payloads too large for a slot.

The process has one list of them, so that an idle group holds none back. A call reuses one of the
latest natively, and comes here only for another.
"""

from __future__ import annotations

from mpicoll._native.loader import load
from mpicoll._native.memory import arena
from mpicoll._native.memory.free_list import size_class, sweepers
from mpicoll._native.records import Loan
from mpicoll._native.word_types import Address

#: A thread owns an entry while it has it popped.
loans: list[Loan] = []

_ALWAYS_SWEEP_BYTES = 1 << 20  # a sweep costs less than the pages of such a block
_borrows_until_sweep, _has_borrowed = 0, False


def borrow(nbytes: int) -> Loan:
    """The caller fills in who reads it."""
    global _borrows_until_sweep, _has_borrowed
    _has_borrowed = True
    # Long lists are swept less often, so that a call's cost does not grow with them.
    _borrows_until_sweep -= 1
    loan, own = Loan(), arena.own_arena()
    loan.nbytes = size_class(nbytes)
    is_sweep_due = _borrows_until_sweep < 0 or nbytes >= _ALWAYS_SWEEP_BYTES
    reclaimed = reclaim(loan.nbytes) if is_sweep_due else 0
    loan.address = Address(reclaimed or own.idle.take(loan.nbytes) or own.allocate(loan.nbytes))
    loans.append(loan)
    return loan


def reclaim(wanted_bytes: int = 0, closed: object = None) -> int:
    """Make the blocks idle that have been read, or belong to a `closed` channel.

    One of `wanted_bytes` is returned instead.
    """
    global _borrows_until_sweep
    found, has_been_read, idle = 0, load("window.has_been_read").call, arena.own_arena().idle
    for _ in range(len(loans)):
        try:
            loan = loans.pop(0)
        except IndexError:  # another thread is sweeping too
            break
        if not loan.channel or (loan.channel is not closed and not has_been_read(id(loan))):
            loans.append(loan)
        elif loan.nbytes == wanted_bytes and not found:
            found = loan.address
        else:
            idle.put(loan.address, loan.nbytes)
    _borrows_until_sweep = len(loans) >> 2
    return found


def trim() -> None:
    if _has_borrowed:
        reclaim()
        arena.own_arena().idle.trim()


sweepers.append(trim)
