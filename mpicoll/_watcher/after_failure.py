"""Seeing a failed job to its end: the ranks finish what they can, and the abort comes last.

Each node's watcher posts the states of its ranks on the board, reads those of the others, and acts
on its own ranks. If all ranks reach MPI_Finalize, the job ends by itself and no watcher acts.
"""

from __future__ import annotations

import contextlib
import enum
import os
import signal
import time
from collections.abc import Iterable
from pathlib import Path

from mpicoll._diagnosis import beacons, board
from mpicoll._diagnosis.rank_lists import name_world_ranks
from mpicoll._watcher import launcher_abort, orders, output, processes

#: A rank that has neither moved nor written for so long is stuck.
STUCK_SECONDS = 5.0
#: One that has exited, and then been inside MPI for so long, is taken to be in MPI_Finalize.
_FINALIZING_SECONDS = 1.0
#: A wait that outlasts so many requests to end is blocked inside MPI, and cannot answer.
_MOST_REQUESTS = 2
_LOOK_SECONDS = 0.25
_POST_SECONDS = 2.0
#: Each watcher reads every node's note, so on many nodes they read more rarely.
_NOTES_PER_SECOND = 20
_ANSWER_SECONDS = 3.0
_ABORT_SECONDS = 2.0
_FIRST_MESSAGE_SECONDS, _MESSAGE_SECONDS = 3.0, 30.0
_LONGEST_ALARM = 1e9


class State(enum.StrEnum):
    WORKING = enum.auto()
    WAITING = enum.auto()  # stuck in one of mpicoll's waits, which can be ended
    STUCK = enum.auto()
    FINALIZING = enum.auto()
    UNFINALIZED = enum.auto()  # has ended, and will never join MPI_Finalize
    ENDED = enum.auto()


def watch(order: orders.Order) -> None:
    watcher = _Watcher(order)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, _raise_timeout)  # which also ends a read from a hung file server
    try:
        signal.setitimer(signal.ITIMER_REAL, min(max(order.seconds, 0.001), _LONGEST_ALARM))
        reason = watcher.wait_for_ranks()
    except _OutOfTime:
        awaited = watcher.awaited()
        reason = f"MPICOLL_GRACE={order.seconds:g} has run out"
        reason += f" for {name_world_ranks(awaited)}" if awaited else ""
    except KeyboardInterrupt:
        reason = "of Ctrl-C"
    signal.setitimer(signal.ITIMER_REAL, 0)
    if reason:
        watcher.abort(reason)


class _OutOfTime(BaseException):
    pass


def _raise_timeout(*_: object) -> None:
    raise _OutOfTime


class _Watcher:
    def __init__(self, order: orders.Order) -> None:
        self._order, self._began = order, time.monotonic()
        self._ranks: dict[int, processes.RankProcess] = {}
        self._told: set[int] = set()
        self._local: dict[int, State] = {}
        self._remote: dict[int, State] = {}
        #: For each node, by its lowest rank: how many had ended before its watcher could see them.
        self._vanished: dict[int, int] = {}
        self._flushed_at: dict[int, float] = {}
        self._first_failed = order.failure.rank  # the lowest that any node knows of
        self._posted: tuple[float, dict[int, State]] = (0.0, {})
        self._next_read, self._next_message = 0.0, self._began + _FIRST_MESSAGE_SECONDS

    def wait_for_ranks(self) -> str:
        """Returns why the job must be aborted, or nothing if this node has no more to do."""
        while True:
            self._look_at_node()
            if self._order.board:
                self._exchange_notes(Path(self._order.board))
            local, states = set(self._local.values()), {*self._states().values()}
            if local <= {State.ENDED} and states <= self._states_that_need_no_lingering():
                return ""
            if states <= {State.ENDED, State.UNFINALIZED} and not self._order.has_mpi:
                return ""
            if states.isdisjoint({State.WORKING, None}) and (reason := self._judge(states)):
                return reason
            self._say_whom_we_wait_for()
            # Most jobs end at once, and the launcher waits for the watcher too.
            time.sleep(min((time.monotonic() - self._began) / 4 + 0.02, _LOOK_SECONDS))

    def _states_that_need_no_lingering(self) -> set[State | None]:
        """A node that stays silent has most likely ended before it heard of the failure."""
        may_yet_answer = self._order.board and time.monotonic() - self._began < _ANSWER_SECONDS
        return {State.ENDED, State.FINALIZING, *([] if may_yet_answer else [None])}

    def _states(self) -> dict[int, State | None]:
        """None for a rank that no watcher reports."""
        # If a rank has not started MPI, its peers wait in MPI_Init, where they cannot listen.
        is_late = time.monotonic() - self._began > STUCK_SECONDS
        silent = State.STUCK if is_late and not self._order.has_mpi else None
        known = self._remote | self._local
        if len(known) + sum(self._vanished.values()) >= self._order.world_size:
            silent = State.ENDED
        return {rank: known.get(rank, silent) for rank in range(self._order.world_size)}

    def _judge(self, states: set[State | None]) -> str:
        """When no rank is working."""
        if State.WAITING in states:
            waiting = [rank for rank, state in self._local.items() if state is State.WAITING]
            self._ask(waiting, orders.END_WAITS)
            for rank in waiting:
                self._ranks[rank].note_request()
            return ""
        if State.FINALIZING in states and State.UNFINALIZED not in states:
            return ""
        exited = beacons.lit(beacons.EXITED) if len(self._local) == self._order.world_size else ()
        stuck = [r for r, x in self._states().items() if x is State.STUCK and r not in exited]
        if not stuck:
            return "all ranks have ended, but MPI cannot be finalized"
        return f"{name_world_ranks(stuck)} did not move or write for {STUCK_SECONDS:g} s"

    def _look_at_node(self) -> None:
        children = processes.children_by_parent()
        listeners = processes.find_ranks(self._order, children, self._ranks)
        self._ask(listeners - self._told, orders.NOTE_FAILURE, self._order.failure)
        self._told |= listeners
        # In this order, since a rank lights CLEANING first and puts it out last.
        ended = beacons.lit(beacons.LINGERING) - beacons.lit(beacons.CLEANING)
        unfinalized, exited, waiting = map(
            beacons.lit, (beacons.UNFINALIZED, beacons.EXITED, beacons.WAITING)
        )
        for rank, process in self._ranks.items():
            if rank in ended or not process.is_alive():
                self._local[rank] = State.UNFINALIZED if rank in unfinalized else State.ENDED
                continue
            process.look(children, rank in waiting)
            quiet = time.monotonic() - process.moved_at
            if quiet >= STUCK_SECONDS:
                may_answer = rank in waiting and process.requests < _MOST_REQUESTS
                self._local[rank] = State.WAITING if may_answer else State.STUCK
            elif quiet >= _FINALIZING_SECONDS and rank in exited and process.is_in_mpi:
                self._local[rank] = State.FINALIZING
            else:
                self._local[rank] = State.WORKING
        if self._local:
            found = len(self._told.union(self._local))
            self._vanished[min(self._local)] = max(self._order.local_size - found, 0)
        # Another node's watcher may abort as soon as it reads that these are stuck.
        stuck = {rank for rank, state in self._local.items() if state is State.STUCK}
        self._flush(stuck - exited)

    def _flush(self, ranks: Iterable[int]) -> None:
        due = [rank for rank in ranks if self._flushed_at.get(rank, 0) < self._ranks[rank].moved_at]
        self._ask(due, orders.FLUSH, seconds=_ANSWER_SECONDS if self._order.has_mpi else 0.5)
        for rank in due:
            self._flushed_at[rank] = time.monotonic()
            self._ranks[rank].has_written([self._ranks[rank].pid])  # which is no sign of life

    def _ask(
        self, ranks: Iterable[int], request: str, argument: object = None, seconds: float = 0
    ) -> None:
        """A rank answers at once, unless it holds the GIL or the file system is slow."""
        deadline = time.monotonic() + seconds
        for connection in filter(None, [beacons.send_request(x, request, argument) for x in ranks]):
            with connection, contextlib.suppress(OSError):
                connection.settimeout(max(deadline - time.monotonic(), 0))
                connection.recv(1)

    def _exchange_notes(self, folder: Path) -> None:
        now, failure = time.monotonic(), self._order.failure
        posted_at, posted = self._posted
        if self._local and (now - posted_at > _POST_SECONDS or self._local != posted):
            self._posted = now, dict(self._local)
            with contextlib.suppress(OSError):
                node, states = min(self._local), list(self._local.items())
                own = folder / board.STATES.replace("*", str(node))
                board.post(own, [node, failure.rank, self._vanished[node], states])
                if failure.rank in self._local:
                    board.post(folder / board.FAILURE, failure)
        if now >= self._next_read:
            notes = list(board.read_all(folder, board.STATES))
            self._next_read = now + len(notes) / _NOTES_PER_SECOND
            for node, first_failed, vanished, states in notes:
                self._vanished[node] = vanished
                self._first_failed = min(self._first_failed, first_failed)
                self._remote |= {rank: State(state) for rank, state in states}

    def awaited(self) -> list[int]:
        """The ranks that are at work, or may be."""
        exited = beacons.lit(beacons.EXITED)
        finalizing = {rank for rank, x in self._ranks.items() if rank in exited and x.is_in_mpi}
        states = self._states().items()
        return [rank for rank, x in states if x in (State.WORKING, None) and rank not in finalizing]

    def _say_whom_we_wait_for(self) -> None:
        now = time.monotonic()
        if now < self._next_message or self._first_failed not in self._local:
            return
        self._next_message = now + _MESSAGE_SECONDS
        unseen = [rank for rank, state in self._states().items() if state is None]
        left = self._order.seconds - (now - self._began)
        if not (awaited := self.awaited()):
            return
        lines = [
            str(self._order.failure),
            f"waiting for {name_world_ranks(awaited)} to finish or get stuck"
            + f", for {left:.0f} s at most (MPICOLL_GRACE)" * (left < _LONGEST_ALARM),
        ]
        if unseen and self._order.has_mpi:
            lines.append(
                f"nothing is known of {name_world_ranks(unseen)}; nodes hear of each other through "
                "MPICOLL_HISTORY_DIR, which they must share"
            )
        output.say(*lines)

    def abort(self, reason: str) -> None:
        """Each way is tried if the one before it has not ended the ranks."""
        order = self._order
        if not self._ranks:
            processes.find_ranks(order, processes.children_by_parent(), self._ranks)
        running = sorted(beacons.lit(beacons.LISTENING) - beacons.lit(beacons.EXITED))
        self._flush(rank for rank in running if rank in self._ranks)
        output.say(f"aborting the job, because {reason}", str(order.failure))
        output.drain()
        if running and order.has_mpi:
            self._ask(running[:1], orders.ABORT, order.failure.status)
            if self._ranks_end():
                return
        launcher_abort.abort(order.failure.status, order.pmi_descriptor, order.has_mpi)
        os.close(order.beacon_descriptor)  # most launchers end a job when a rank exits unfinalized
        if not self._ranks_end():
            for process in self._ranks.values():
                if process.is_alive():
                    with contextlib.suppress(OSError):
                        os.kill(process.pid, signal.SIGKILL)

    def _ranks_end(self) -> bool:
        deadline = time.monotonic() + _ABORT_SECONDS
        while any(process.is_alive() for process in self._ranks.values()):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True
