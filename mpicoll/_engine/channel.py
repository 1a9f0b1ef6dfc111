"""A group's private communicator and its operations."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from mpicoll._config import default_config
from mpicoll._diagnosis import reports, threads
from mpicoll._diagnosis.farewell import Break, Farewells
from mpicoll._diagnosis.notes import Notes
from mpicoll._engine import background, cuda_context, waiting
from mpicoll._engine.operation import Operation
from mpicoll._errors import CollectiveError, CollectiveMismatch, MemoryErrorOnAllRanks
from mpicoll._mpi import MPI
from mpicoll._native.layout import OPERATION_PLACES, PENDING
from mpicoll._native.loader import load
from mpicoll._native.memory import free_list, residency
from mpicoll._native.records import ChannelRecord, runtime
from mpicoll._native.sharing import copy_record
from mpicoll._transports import device_routes, payloads
from mpicoll._transports.topology import SPANS_NODES, Topology
from mpicoll._transports.window import Window
from mpicoll._tuning import (
    CHECKPOINT_INTERVAL,
    HISTORY_LENGTH,
    MAX_OUTSTANDING,
    REAP_BACKLOG,
    TRIM_NANOSECONDS,
)

#: Each sends a peer two messages at most, and libfabric's `tcp` provider stores 64.
_FEW_CALLS = 30


@functools.cache
def _warn_of_stall() -> None:
    """It comes beforehand, since the rank may hang in an MPI call of its own."""
    reports.say(
        f"warning on rank {MPI.COMM_WORLD.rank}: more than {_FEW_CALLS} calls are pending, MPI was "
        "started before mpicoll was imported, and there is no progress thread; on libfabric's tcp "
        "provider that can hang the job, so import mpicoll first or set FI_TCP_MAX_SAVED=8192"
    )


def trim_memory() -> None:
    """Apply the pools' caps, which a program that has gone on to small calls would not do."""
    runtime.next_trim = time.monotonic_ns() + TRIM_NANOSECONDS
    payloads.trim()
    free_list.trim_all()
    residency.trim()


class Channel(ChannelRecord):
    """All ranks number its operations alike, from 0. That sequence is what matches them up."""

    comm: MPI.Intracomm
    cuda_policy: device_routes.Policy
    farewells: Farewells
    notes: Notes
    topology: Topology
    #: Whether its ranks have fallen out of step.
    is_broken = False
    #: If it may be taken over, a number that its ranks know it by. See `_process.reuse`.
    serial = -1
    #: The sequence number at which it was opened, or taken over.
    first = 0
    #: For a front end that has a communicator of its own beside this one.
    when_closed: Callable[[], None] | None = None

    def __init__(
        self,
        name: str,
        world_ranks: tuple[int, ...],
        rank: int,
        make_comm: Callable[[], MPI.Intracomm],
    ) -> None:
        self.name, self.world_ranks = name, world_ranks
        self.rank, self.size = rank, len(world_ranks)
        #: Whether some of its ranks have been spawned by others.
        self.spans_worlds = min(world_ranks) < 0
        self.make_comm = make_comm
        self.is_open = False
        self.window: Window | None = None
        self.why_no_window = ""
        self.next_stop = self.checkpoint = CHECKPOINT_INTERVAL
        self.next_peer_check = 0.0
        self.buckets: dict[Hashable, object] = {}
        self.maps_made = 0
        #: Its plans in the cache, and the models of `_calls.inherited_plans`.
        self.plans: dict[Any, None] = {}
        self.models: dict[Hashable, Any] = {}
        self._why_unusable = ""
        self._release: Callable[[], None] | None = None
        self._guard: Callable[[Channel], None] | None = None

    @property
    def is_on_one_node(self) -> bool:
        return self.why_no_window != SPANS_NODES

    def connect(self, comm: MPI.Intracomm) -> None:
        """Take over a new communicator of the group. Collective and blocking."""
        comm.Set_errhandler(MPI.ERRORS_RETURN)
        has_thread = background.is_enabled() and not background.was_stopped()
        # Now, so that no call has to wait for it.
        self.cuda_policy = device_routes.agree(comm, has_thread, bool(cuda_context.of_rank()))
        self.topology = topology = Topology(comm, has_thread)
        self.why_no_window = topology.why_no_window
        if topology.news and default_config().transport == "auto":
            reports.say(
                f"warning: group {self.name!r} takes the slower MPI transport, since "
                f"{topology.news}; MPICOLL_WINDOW=0 accepts that"
            )
        if window := topology.window:
            self.window = None if self.why_no_window else window
            self.rings, self.arenas = window.rings.address, window.arenas.address
            self.local_rank, self.local_size = window.rank, window.size
        self.operations = [None] * OPERATION_PLACES
        self.comm, self.farewells = comm, Farewells(comm, on_one_node=self.window is not None)
        self.notes = Notes(self)
        self.is_open = True

    def take_over(self, idle: Channel) -> None:
        """Open by going on where a channel has stopped, whose calls all ranks have finished.

        That one goes on refusing calls, so nothing that still refers to it can reach this one.
        """
        idle.settled = idle.started  # its payloads are free
        own = self.name, self.make_comm, self.plans, self._why_unusable, self._release
        salt = self.salt + idle.salt  # the first call may have counted its extra operations
        copy_record(idle, self)
        self.name, self.make_comm, self.plans, self._why_unusable, self._release = own
        for sequence in range(max(idle.first, idle.started - HISTORY_LENGTH), idle.started):
            self.operations[sequence % OPERATION_PLACES] = None
        self.first, self.salt, self.maps_made = self.started, salt, 0
        self.notes.move_to(self)
        self.farewells.resume(self.started)
        self._set_next_stop()

    def try_to_finish(self) -> bool:
        """Whether no call is pending, after all that can be done without waiting."""
        return not self.unfinished or all(operation.advance() for operation in self.pending)

    def close(self) -> None:
        """Every rank must have finished all its operations."""
        self.comm.Free()
        self.operations[:] = [None] * OPERATION_PLACES  # which refer back to it
        if self.topology.window:
            payloads.reclaim(closed=self)
        self.topology.close()
        self.models.clear()
        if self.when_closed:
            self.when_closed()

    def refuse_calls(self, reason: str) -> None:
        self._why_unusable = reason
        self._set_next_stop()

    def guard_calls(self, guard: Callable[[Channel], None]) -> None:
        """Have `guard` called before every start from now on. It may wait, and raise."""
        self._guard = guard
        self._set_next_stop()

    def _set_next_stop(self) -> None:
        """0 brings every start to `make_room`."""
        is_watched = self._why_unusable or self._release or self._guard
        self.next_stop = 0 if is_watched else self.checkpoint

    def check_usable(self) -> None:
        if self._why_unusable:
            raise CollectiveError(f"group {self.name!r} cannot be used: {self._why_unusable}")

    def count_extra(self, operations: int = 1) -> None:
        """Note that a call takes more operations than one, as it may not on a rank that differs.

        Such ranks would pair each later call with another. With the count in every signature,
        they find mismatches instead. Its last bit has another meaning.
        """
        self.salt += 2 * operations

    @contextlib.contextmanager
    def keeping_step(self) -> Iterator[None]:
        """Guards a call of several operations, such as one that begins with a blocking round."""
        since = self.started
        try:
            yield
        except BaseException as error:
            self.note_failure(since, error)
            raise

    def note_failure(self, since: int, error: BaseException) -> None:
        """For such a call, before which `since` operations had started."""
        if self.started == since or isinstance(error, CollectiveMismatch | MemoryErrorOnAllRanks):
            return
        if isinstance(error, TypeError | ValueError | IndexError):  # all ranks should raise it
            self.count_extra()
        else:
            self.fall_out_of_step(error)

    def fall_out_of_step(self, error: BaseException) -> None:
        """A call was cut short, and the next might be paired with what peers still expect of it."""
        self.break_off(f"a {type(error).__name__} cut a call short")

    def break_off(self, cause: str, sequence: int | None = None) -> None:
        """Refuse all later calls on every rank, and end the waits for those from `sequence` on."""
        self.join_break(Break(self.rank, self.started if sequence is None else sequence, cause))

    def join_break(self, news: Break) -> None:
        self.is_broken = True
        if not self._why_unusable:
            ranks = reports.name_ranks(self, [news.rank])
            self.refuse_calls(f"on {ranks}, {news.cause}, so its ranks are out of step")
            if self.is_open and threads.may_call_mpi():
                self.farewells.spread(news)

    def hold(self, release: Callable[[], None]) -> None:
        """Have `release` called before the next start. It must `resume`, and may start others."""
        if self._release is None:
            self._release, self.next_stop = release, 0
        elif self._release != release:  # another thread's
            self._release()
            self.hold(release)

    def resume(self) -> None:
        self._release = None
        self._set_next_stop()

    def make_room(self, timeout: float | None) -> None:
        """Finish old operations before a new one starts. Waits only under back-pressure."""
        self.check_usable()
        if self._release:
            self._release()
        if self._guard:
            self._guard(self)
        if self.started >= self.checkpoint:
            self._pass_checkpoint(timeout)
        if self.unfinished > _FEW_CALLS and self.topology.may_stall:
            _warn_of_stall()
        # Results may have been dropped, and the progress thread cannot free what it has finished.
        while oldest := self.oldest():
            if (
                self.unfinished <= REAP_BACKLOG and oldest.status == PENDING
            ) or not oldest.advance():
                break

    def oldest(self) -> Operation | None:
        return self._pending_at(self.first_pending) if self.unfinished else None

    @property
    def pending(self) -> list[Operation]:
        return list(filter(None, map(self._pending_at, range(self.first_pending, self.started))))

    @property
    def history(self) -> list[Operation]:
        latest = range(max(self.started - HISTORY_LENGTH, 0), self.started)
        return list(filter(None, (self.operations[at % OPERATION_PLACES] for at in latest)))

    def _pending_at(self, sequence: int) -> Operation | None:
        operation: Operation | None = self.operations[sequence % OPERATION_PLACES]
        return None if operation is None or operation.is_over else operation

    def _pass_checkpoint(self, timeout: float | None) -> None:
        """`kernels.operations` passes those that need no wait, no new pages and no trimming."""
        trim_memory()
        checkpoint = self.checkpoint
        required = checkpoint - MAX_OUTSTANDING
        while (oldest := self.oldest()) and oldest.sequence < required:
            oldest.complete(timeout)
        if window := self.topology.window:
            window.prefault(checkpoint, bool(self.uses_annexes))
            reach = load("window.reach_checkpoint").call

            def is_reached() -> bool:
                return bool(reach(id(self), required))

            if not is_reached():
                waiting.block(is_reached, reports.BackPressure(self, required - 1), timeout)
        self.checkpoint = checkpoint + CHECKPOINT_INTERVAL
        self._set_next_stop()
