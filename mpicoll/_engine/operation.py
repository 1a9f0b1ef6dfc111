"""A collective between its start and its completion."""

from __future__ import annotations

import time
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, Protocol, Self

from mpicoll._diagnosis import reports
from mpicoll._engine import waiting
from mpicoll._engine.background import Errand
from mpicoll._errors import CollectiveError
from mpicoll._mpi import MPI
from mpicoll._native.layout import DONE, MISMATCH, PENDING
from mpicoll._transports.schedule import Buffers
from mpicoll._tuning import PEER_CHECK_SECONDS, REAP_BACKLOG

if TYPE_CHECKING:
    from mpicoll._engine.plan import Plan

#: Operations that failed while nobody was waiting for them. They are reported at exit.
unreported_failures: dict[Operation, None] = {}


class Waitable(Protocol):
    """What stands behind a lazy result."""

    def wait(self, timeout: float | None = None) -> None:
        """Return once the outputs are ready, or raise why they never will be."""

    def test(self) -> bool:
        """Whether `wait` would end at once. Never blocks on a peer."""


class Operation:
    """It owns every buffer involved until it has completed."""

    __slots__ = (
        "_code",
        "_errand",
        "_instruction",
        "_outputs",
        "_ticket",
        "error",
        "finished_at",
        "plan",
        "sequence",
        "tag",
    )

    plan: Plan
    sequence: int
    tag: str
    error: CollectiveError | None
    finished_at: int  # CLOCK_MONOTONIC nanoseconds, if the progress thread finished it
    _code: CodeType
    _instruction: int
    _errand: Errand | None  # if the progress thread may work on it
    _outputs: Buffers | None
    _ticket: Any  # None once the operation is over

    @classmethod
    def start(
        cls, plan: Plan, inputs: Buffers, outputs: Buffers, tag: str, caller: FrameType
    ) -> Self:
        self = cls()  # cheaper than passing all this through a constructor
        channel = plan.channel
        pending = channel.pending
        if channel.started >= channel.next_checkpoint or len(pending) > REAP_BACKLOG:
            channel.make_room(plan.timeout)
        if plan.background:
            channel.reap_background()
        self.plan, self.tag, self._outputs = plan, tag, outputs
        self._code, self._instruction = caller.f_code, caller.f_lasti
        self.error = None
        self.finished_at, self._errand = 0, None
        sequence = self.sequence = channel.started
        channel.started = sequence + 1
        try:
            ticket = self._ticket = plan.post(sequence, inputs, outputs)
            if plan.background and (job := plan.job(ticket)):
                self._errand = Errand(plan.background, job, (plan, ticket, outputs))
        except BaseException as error:
            channel.started = sequence
            # Memory is allocated before anything is sent. A signal handler may raise at any point.
            if not isinstance(error, MemoryError):
                channel.fall_out_of_step(error)
            raise
        pending[sequence] = self
        channel.history.append(self)
        if errand := self._errand:
            errand.hand_over()
        return self

    @property
    def is_over(self) -> bool:
        return self._ticket is None

    @property
    def call_site(self) -> str:
        """Worked out only when asked for, since a line number costs more than the call."""
        lines = (line for _, end, line in self._code.co_lines() if self._instruction < end)
        return f"{self._code.co_filename}:{next(lines, '?')} in {self._code.co_name}"

    def wait(self, timeout: float | None = None) -> None:
        ticket, plan = self._ticket, self.plan
        if ticket is not None:
            if not self._errand and plan.poll(ticket, 1) == DONE:
                self._ticket = self._outputs = None
                plan.channel.pending.pop(self.sequence, None)
                return
            self.complete(timeout)
        if self.error:
            unreported_failures.pop(self, None)
            raise self.error.with_traceback(None)

    def advance(self) -> bool:
        """Finish it if that needs no waiting, and tell whether it is over."""
        return self._advance(patient=0)

    def test(self) -> bool:
        """`advance` for a caller who may be looping on it, and so needs what a wait does."""
        if self.advance():
            return True
        subject, channel, now = reports.PendingOperation(self), self.plan.channel, time.monotonic()
        subject.keep_mpi_moving()
        if now >= channel.next_peer_check or channel.farewells.received:
            channel.next_peer_check = now + PEER_CHECK_SECONDS
            subject.check_peers()
        return False

    def complete(self, timeout: float | None) -> None:
        """Wait until it is over, without raising the error with which it may end."""
        if errand := self._errand:
            errand.take_back()
        if self._advance(patient=1):
            return
        try:
            limit = self.plan.timeout if timeout is None else timeout
            waiting.block(lambda: self._advance(patient=1), reports.PendingOperation(self), limit)
        except BaseException:
            if errand:
                errand.hand_over()
            raise

    def finished_in_background(self) -> bool:
        return bool((errand := self._errand) and errand.is_finished())

    def _advance(self, patient: int) -> bool:
        ticket = self._ticket
        if ticket is None:
            return True
        status = self.plan.poll(ticket, patient)
        if status == PENDING:
            return False
        if errand := self._errand:
            self.finished_at, self._errand = errand.close(), None
        if status != DONE and not self.error:
            self.error = self._explain(status)
            unreported_failures[self] = None
        self._ticket = self._outputs = None
        self.plan.channel.pending.pop(self.sequence, None)
        return True

    def _explain(self, status: int) -> CollectiveError:
        if status == MISMATCH:
            return reports.window_mismatch(self)
        subject = reports.PendingOperation(self)
        lines = (
            f"{subject.headline()} failed in MPI: {MPI.Get_error_string(-status)}",
            *subject.details(),
            "if the ranks' calls may differ, Config(check=True) or MPICOLL_CHECK=1 shows how",
        )
        return CollectiveError("\n  ".join(lines))
