"""A collective between its start and its completion.

`start`, `wait` and `retire` are native, and come here only for what is slow or rare.
"""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from mpicoll._diagnosis import mismatches, reports
from mpicoll._diagnosis.timeline import Event
from mpicoll._diagnosis.trace import now
from mpicoll._engine import cuda_context, waiting
from mpicoll._errors import CollectiveError, CollectiveTimeout
from mpicoll._model import overflow
from mpicoll._model.lengths import resolved
from mpicoll._model.pattern import Pattern
from mpicoll._mpi import MPI
from mpicoll._native.layout import (
    CLEAN_MISMATCH,
    CUDA_ERRORS,
    DONE,
    FORKED,
    MISMATCH,
    NO_ROOM,
    ONCE,
    PATIENTLY,
    PENDING,
    UNMAPPED,
)
from mpicoll._native.loader import load
from mpicoll._native.memory.mapping import NO_ADDRESSES
from mpicoll._native.records import OperationRecord
from mpicoll._tuning import PEER_CHECK_SECONDS

#: Operations that failed while nobody was waiting for them. They are reported at exit.
unreported_failures: dict[Operation, None] = {}
#: After an error in MPI, other requests of the operation may still use its buffers.
_abandoned: list[object] = []


def _is_truncation(status: int) -> bool:
    return status < 0 and MPI.Get_error_class(-status) == MPI.ERR_TRUNCATE


class Watch:
    """What Python has to do as an operation goes on and ends."""

    event: Event | None = None  # if a trace is recorded
    error: CollectiveError | None = None
    has_raised = False  # whether a wait has said that it can never finish


class Operation(OperationRecord):
    """It owns every buffer involved until it has completed."""

    __slots__ = ("_watch",)
    _watch: Watch

    if TYPE_CHECKING:

        def start(self) -> Operation: ...
        def wait(self, timeout: float | None = None, /) -> None: ...
        def retire(self) -> None: ...

    def launch(self) -> Operation:
        """Start it, with all that its plan has set to go with that."""
        started: Operation = (self.plan.starter or Operation.start)(self)
        return started

    @property
    def watch(self) -> Watch:
        if not self.is_watched:
            made = Watch()
            if not self.is_watched:  # or another thread has made one meanwhile
                self._watch, self.is_watched = made, True
        return self._watch

    @property
    def pattern(self) -> Pattern:
        """Its numbers and texts may hold Lengths, for `resolved`."""
        pattern: Pattern = self.plan.pattern
        return pattern

    def resolved(self, value: Any) -> Any:
        if self.operands is None:
            return value
        return resolved(value, self.plan.formulas.evaluate(memoryview(self.operands).cast("q")))

    @property
    def channel(self) -> Any:
        return self.plan.channel

    @property
    def transport(self) -> str:
        return str(self.plan.transport)

    @property
    def call_site(self) -> str:
        """Worked out only when asked for, since a line number costs more than the call."""
        lines = (line for _, end, line in self.code.co_lines() if self.instruction < end)
        return f"{self.code.co_filename}:{next(lines, '?')} in {self.code.co_name}"

    def advance(self, patience: int = ONCE) -> bool:
        """Take it as far as it goes without waiting for a peer, and tell whether it is over."""
        if self.is_over:
            return True
        watch = self._watch if self.is_watched else Watch
        status = load("steps.advance").call(id(self), patience)
        if status == PENDING:
            return False
        if watch.event and not watch.event.completed:
            watch.event.completed = self.finished_at or now()
        if status != DONE and not (failed := self.watch).error:
            error = self._explain(status)
            if not failed.error:  # or another thread's error may have been raised and handled
                failed.error, unreported_failures[self] = error, None
        self.retire()
        return True

    def test(self) -> bool:
        """`advance` for a caller who may be looping on it, and so needs what a wait does."""
        if self.advance():
            return True
        subject, channel, moment = reports.PendingOperation(self), self.channel, time.monotonic()
        subject.keep_mpi_moving()
        if moment >= channel.next_peer_check or channel.farewells.received:
            channel.next_peer_check = moment + PEER_CHECK_SECONDS
            subject.check_peers()
        return False

    def complete(self, timeout: float | None) -> None:
        """Wait until it is over, without raising the error with which it may end."""
        if self.is_over:
            return
        watch, began = self._watch if self.is_watched else Watch, now()
        try:
            if not self.advance(PATIENTLY):
                limit = self.plan.config.timeout if timeout is None else timeout
                subject = reports.PendingOperation(self)
                waiting.block(self._advance_in_turn, subject, limit)
        finally:
            if event := watch.event:
                event.waits.append((began, event.completed or now()))

    def _advance_in_turn(self) -> bool:
        """An earlier call may hold up this one: a leader's, or one that has its turn to post."""
        oldest = self.channel.oldest()
        if oldest and oldest is not self and oldest.plan.uses_thread and oldest.transport != "shm":
            oldest.advance()
        return self.advance(PATIENTLY)

    def wait_slowly(self, timeout: float | None) -> None:
        try:
            self.complete(timeout)
        except BaseException as cause:
            if isinstance(cause, CollectiveError) and not isinstance(cause, CollectiveTimeout):
                cause._is_known, self.watch.has_raised = self.watch.has_raised, True
            if self.plan.is_blocking and self.transport != "shm":  # peers need its later steps
                why = str(cause).partition("\n")[0] if isinstance(cause, CollectiveError) else ""
                event = why or f"a {type(cause).__name__} cut a call short"
                self.channel.break_off(event, self.sequence)
            raise
        if self.is_watched and (error := self._watch.error):
            error._is_known = unreported_failures.pop(self, True) is True
            raise error.with_traceback(None)

    def make_room(self) -> None:
        self.channel.make_room(self.plan.config.timeout)

    def fail_to_start(self) -> None:
        self.channel.fall_out_of_step(MPI.Exception(-self.status))
        self.wait_slowly(None)

    def _leaves_group_usable(self, status: int, sender: int | None) -> bool:
        """Whether no message of this failed call can be taken for one of a later call."""
        if self.transport == "nodes":
            return status == MISMATCH and bool(self.channel.topology.window.is_clean(self.sequence))
        if not self.channel.window:
            return status == CLEAN_MISMATCH
        # Neighbours that differ only in a message's shape have posted the same messages.
        return self.transport == "shm" or status != MISMATCH or sender is not None

    def _as_mismatch(self, status: int, sender: int | None) -> CollectiveError | None:
        if self.channel.window:
            return mismatches.explain(self, sender) if status == MISMATCH else None
        if status not in (MISMATCH, CLEAN_MISMATCH) and not _is_truncation(status):
            return None
        is_far = self.pattern.is_among_neighbours and (status < 0 or sender in self.plan.partners)
        if self.transport == "nodes" and not is_far:  # the node's window has the calls
            return mismatches.explain(self, sender)
        error: CollectiveError = self.channel.notes.explain(self, sender)
        return error

    def _explain(self, status: int) -> CollectiveError:
        channel = self.channel
        if status == overflow.OVERFLOWED:  # its last step found that, so the group is in order
            return overflow.error(reports.PendingOperation(self).headline())
        if status == FORKED:
            return CollectiveError(
                f"{reports.PendingOperation(self).headline()} was pending when this process was "
                "forked from its rank; wait for results before forking"
            )
        sender = self.sender - 1 if self.sender else None
        if status != CLEAN_MISMATCH and (self.transport != "shm" or self.plan.keeps_inputs):
            arrays = self.inputs, self.outputs, self.scratch
            _abandoned.append((self.memory, self.table, arrays))
        if status >= CUDA_ERRORS:  # the peers may be waiting for a further round
            cause = f"failed in CUDA: {cuda_context.error_name(status - CUDA_ERRORS)}"
            channel.break_off(f"call {self.sequence} {cause}", self.sequence)
            return CollectiveError(f"{reports.PendingOperation(self).headline()} {cause}")
        # This comes first, so that the peers find the mismatch before they hear of the break.
        mismatch = self._as_mismatch(status, sender)
        if not self._leaves_group_usable(status, sender):
            channel.break_off(f"call {self.sequence} failed with messages in flight", self.sequence)
        if mismatch:
            return mismatch
        if status == NO_ROOM:
            headline = reports.PendingOperation(self).headline()
            return CollectiveError(f"{headline} has too little memory for the rows of other nodes")
        if status == UNMAPPED:
            headline = reports.PendingOperation(self).headline()
            return CollectiveError(f"{headline} cannot read its peers' inputs: {NO_ADDRESSES}")
        subject = reports.PendingOperation(self)
        lines = (
            f"{subject.headline()} failed in MPI: {MPI.Get_error_string(-status)}",
            *subject.details(),
            "if the ranks' calls may differ, Config(check=True) or MPICOLL_CHECK=1 shows how",
        )
        return CollectiveError("\n  ".join(lines))
