"""The shared-window transport: a lowered pattern, ready to post and poll."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable
from time import perf_counter

from mpicoll import _tuning
from mpicoll._model.pattern import Movement, Pattern, Reduction
from mpicoll._native import layout
from mpicoll._native.layout import CACHED, STREAMED, Words
from mpicoll._native.loader import load
from mpicoll._native.memory.free_list import size_class
from mpicoll._transports.copies import Strides
from mpicoll._transports.schedule import Buffers
from mpicoll._transports.timed_choice import TimedChoice
from mpicoll._transports.window import Window, payloads
from mpicoll._transports.window_lowering import Lowered, lower_movement, lower_reduction


class WindowSchedule:
    transport = "shm"

    def __init__(self, window: Window, pattern: Pattern, strides: Strides) -> None:
        if isinstance(pattern, Reduction):
            lowered = lower_reduction(pattern, strides)
        else:
            assert isinstance(pattern, Movement)
            lowered = lower_movement(pattern, strides)
        self._program = _Program(window, pattern, lowered, pattern.signature, pattern.description)
        poll, post = load("window.poll"), load("window.post")
        self._poll_address = poll.address
        self.poll: Callable[[int, int], int] = functools.partial(poll.call, self._program.address)
        if lowered.staggered:
            other = lowered._replace(finish=lowered.staggered)
            staggered = _Program(window, pattern, other, pattern.signature, pattern.description)
            self.poll = _timed_poller(self._program, staggered)
        self.post: Callable[[int, Buffers, Buffers], int]
        if lowered.payload_bytes <= _tuning.ANNEX_BYTES:
            place = (
                layout.IN_ANNEX if lowered.payload_bytes > layout.INLINE_BYTES else layout.IN_SLOT
            )
            window.uses_annexes |= place == layout.IN_ANNEX
            self.post = functools.partial(post.call, self._program.address, place, CACHED)
        else:
            self.post = _poster(self._program, size_class(lowered.payload_bytes))

    def job(self, ticket: int) -> tuple[int, int, int]:
        return self._poll_address, self._program.address, ticket


def _poster(program: _Program, size: int) -> Callable[[int, Buffers, Buffers], int]:
    pool, publish, address = payloads(), load("window.post").call, program.address
    choice = TimedChoice(_tuning.STREAMING_HANDICAP)

    def post(sequence: int, inputs: Buffers, outputs: Buffers) -> int:
        block = pool.borrow(size)
        publish(address, block, CACHED, sequence, inputs, outputs)
        pool.lent.append((block, size, program, sequence))
        return sequence

    def post_timed(sequence: int, inputs: Buffers, outputs: Buffers) -> int:
        block, stores = pool.borrow(size), STREAMED if choice.apart else CACHED
        start = perf_counter()
        publish(address, block, stores, sequence, inputs, outputs)
        choice.record(perf_counter() - start)
        pool.lent.append((block, size, program, sequence))
        return sequence

    return post_timed if _tuning.TIMED_CAPTURE_BYTES <= size < _tuning.STREAMING_BYTES else post


def _timed_poller(in_step: _Program, staggered: _Program) -> Callable[[int, int], int]:
    """Two ranks that share a cache gain by reading the same lines at the same time, since each
    then comes from memory once. Across dies, a line that the other has just read is slow."""
    order, finish, window = TimedChoice(), load("window.poll").call, in_step.window

    def poll(sequence: int, patient: int) -> int:
        was_finished, start = window.has_finished(sequence), perf_counter()
        status = finish((staggered if order.apart else in_step).address, sequence, patient)
        if status == layout.DONE and not was_finished:
            order.record(perf_counter() - start)
        return status

    return poll


def announcer(window: Window, pattern: Pattern, transport: str) -> Callable[[int], object]:
    """A function that shows the peers that this rank started an operation on another transport.

    They can then name who is missing, and those that chose the window find a mismatch.
    """
    nothing = Words([0])
    lowered = Lowered(Words([]), 0, nothing, layout.MOVE, nothing)
    program = _Program(window, pattern, lowered, -1, f"{pattern.description} on {transport}")
    publish = load("window.post").call
    return lambda sequence: publish(program.address, layout.IN_SLOT, CACHED, sequence, (), ())


class _Program:
    """A WindowProgram, with everything that it points to."""

    def __init__(
        self, window: Window, pattern: Pattern, lowered: Lowered, signature: int, description: str
    ) -> None:
        text = description.encode()
        if len(text) > layout.DESCRIPTION_BYTES:
            text = text[: layout.DESCRIPTION_BYTES - 3] + b"..."
        described = Words(array("q", text.ljust(layout.DESCRIPTION_BYTES, b"\0")))
        peers = Words([len(pattern.peers), *pattern.peers])
        record = Words(
            layout.WindowProgram(
                rank=window.rank,
                size=window.size,
                rings=window.rings.address,
                arenas=window.arenas.address,
                signature=signature,
                balance=pattern.balance,
                description=described.address,
                peers=peers.address,
                prologue=lowered.prologue.address,
                prologue_bytes=len(lowered.prologue.values) * layout.WORD,
                capture=lowered.capture.address,
                method=lowered.method,
                finish=lowered.finish.address,
                source_count=lowered.source_count,
            )
        )
        self.address, self.window = record.address, window
        self._referenced = (record, described, peers, lowered, pattern)
