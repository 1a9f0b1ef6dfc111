"""What the call history keeps of a plan that has left the cache, so that its memory is freed."""

from __future__ import annotations

import sys
from collections.abc import Container, Sequence
from dataclasses import dataclass

from mpicoll._engine.channel import Channel
from mpicoll._engine.operation import Operation
from mpicoll._engine.plan import Plan
from mpicoll._model.lengths import Formulas
from mpicoll._model.pattern import Pattern


@dataclass(frozen=True, eq=False, kw_only=True)
class _Summary(Pattern):
    """A pattern without its arrays and boxes, which answers what reports ask of one."""

    known_balance: int
    known_peers: Sequence[int]
    was_among_neighbours: bool

    @property
    def balance(self) -> int:
        return self.known_balance

    @property
    def peers(self) -> Sequence[int]:
        return self.known_peers

    @property
    def is_among_neighbours(self) -> bool:
        return self.was_among_neighbours


def summarise_history(channel: Channel, evicted: Container[Plan]) -> None:
    """The latest call is left alone, since the code that starts it may still read its plan."""
    for operation in channel.history[:-1]:
        if operation.is_over and operation.plan in evicted:
            operation.plan = _plan_for_reports(operation)


def summarise_latest(channel: Channel) -> None:
    """Unless some code still has the call in hand."""
    if history := channel.history:
        latest = history.pop()
        # The channel refers to it, and so do this variable and the argument.
        if latest.is_over and sys.getrefcount(latest) <= 3:
            latest.plan = _plan_for_reports(latest)


def _plan_for_reports(operation: Operation) -> Plan:
    whole, pattern, plan = operation.plan, operation.pattern, Plan.__new__(Plan)
    agreed, local, balance = operation.resolved((pattern.agreed, pattern.local, pattern.balance))
    plan.channel, plan.config, plan.transport = whole.channel, whole.config, whole.transport
    plan.formulas, plan.partners = Formulas(()), whole.partners
    plan.pattern = _Summary(
        name=pattern.name,
        agreed=agreed,
        local=local,
        signed_as=pattern.signed_as,
        rank=pattern.rank,
        size=pattern.size,
        inputs=(),
        outputs=(),
        is_round=pattern.is_round,
        known_balance=balance,
        known_peers=pattern.peers,
        was_among_neighbours=pattern.is_among_neighbours,
    )
    return plan
