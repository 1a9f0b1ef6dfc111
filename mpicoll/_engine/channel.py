"""A group's private communicator and its operations."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING

from mpicoll._diagnosis.farewell import Farewells
from mpicoll._diagnosis.reports import BackPressure
from mpicoll._engine import waiting
from mpicoll._errors import CollectiveError, CollectiveMismatch
from mpicoll._mpi import MPI
from mpicoll._native.memory import pool
from mpicoll._transports import device_routes
from mpicoll._transports.window import SPANS_NODES, Window, open_window, reclaim_payloads
from mpicoll._tuning import CHECKPOINT_INTERVAL, HISTORY_LENGTH, MAX_OUTSTANDING, REAP_BACKLOG

if TYPE_CHECKING:
    from mpicoll._engine.operation import Operation


def trim_memory() -> None:
    """Apply the pools' caps, which a program that has gone on to small calls would not do."""
    pool.idle_blocks().trim()
    reclaim_payloads()


class Channel:
    """All ranks number its operations alike, from 0. That sequence is what matches them up."""

    comm: MPI.Intracomm
    cuda_policy: device_routes.Policy
    farewells: Farewells

    def __init__(
        self,
        name: str,
        world_ranks: tuple[int, ...],
        rank: int,
        make_comm: Callable[[], MPI.Intracomm],
    ) -> None:
        self.name, self.world_ranks = name, world_ranks
        self.rank, self.size = rank, len(world_ranks)  # the rank is -1 outside the group
        self.make_comm = make_comm
        self.is_open = False
        self.window: Window | None = None
        self.why_no_window = ""
        self.started = 0
        self.pending: dict[int, Operation] = {}
        self.history: collections.deque[Operation] = collections.deque(maxlen=HISTORY_LENGTH)
        #: A call whose sequence has reached this must first call `make_room`.
        self.next_checkpoint = CHECKPOINT_INTERVAL
        self.next_peer_check = 0.0
        self.buckets: dict[Hashable, object] = {}
        self._oldest = 0
        self._why_unusable = ""

    @property
    def is_on_one_node(self) -> bool:
        return self.why_no_window != SPANS_NODES

    def connect(self, comm: MPI.Intracomm) -> None:
        """Take over a new communicator of the group. Collective and blocking."""
        comm.Set_errhandler(MPI.ERRORS_RETURN)
        window = open_window(comm)
        if isinstance(window, str):
            self.why_no_window = window
        else:
            self.window = window
        self.cuda_policy = device_routes.agree(comm)  # now, so that no call has to wait for it
        self.comm, self.farewells = comm, Farewells(comm, on_one_node=self.window is not None)
        self.is_open = True

    def refuse_calls(self, reason: str) -> None:
        self._why_unusable, self.next_checkpoint = reason, 0

    def check_usable(self) -> None:
        if self._why_unusable:
            raise CollectiveError(f"group {self.name!r} cannot be used: {self._why_unusable}")

    @contextlib.contextmanager
    def keeping_step(self) -> Iterator[None]:
        """Guards a step that peers count on, such as the blocking round that begins a call."""
        try:
            yield
        except CollectiveMismatch:
            raise  # every rank stops here
        except BaseException as error:
            self.fall_out_of_step(error)
            raise

    def fall_out_of_step(self, error: BaseException) -> None:
        """A call was cut short, and the next might be paired with what peers still expect of it."""
        cause = type(error).__name__
        self.refuse_calls(f"a {cause} cut a call short, so its ranks are out of step")

    def make_room(self, timeout: float | None) -> None:
        """Finish old operations before a new one starts. Waits only under back-pressure."""
        self.check_usable()
        if self.started >= self.next_checkpoint:
            self._pass_checkpoint(timeout)
        while len(self.pending) > REAP_BACKLOG and (oldest := self.oldest()) and oldest.advance():
            pass

    def oldest(self) -> Operation | None:
        if not self.pending:
            return None
        while self._oldest < self.started - 1 and self._oldest not in self.pending:
            self._oldest += 1
        return self.pending.get(self._oldest)

    def reap_background(self) -> None:
        """Free what the progress thread has finished, since its results may have been dropped."""
        while (oldest := self.oldest()) and oldest.finished_in_background() and oldest.advance():
            pass

    def _pass_checkpoint(self, timeout: float | None) -> None:
        trim_memory()
        checkpoint = self.next_checkpoint
        required = checkpoint - MAX_OUTSTANDING
        while (oldest := self.oldest()) and oldest.sequence < required:
            oldest.complete(timeout)
        if window := self.window:
            window.prefault(checkpoint)
            is_reached = functools.partial(window.reach_checkpoint, checkpoint, required)
            if not is_reached():
                waiting.block(is_reached, BackPressure(self, required - 1), timeout)
        self.next_checkpoint = 0 if self._why_unusable else checkpoint + CHECKPOINT_INTERVAL
