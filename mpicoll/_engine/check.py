"""Check mode: the ranks compare their calls before any data is sent."""

from __future__ import annotations

from dataclasses import dataclass
from types import FrameType

import numpy as np

from mpicoll._config import Config
from mpicoll._diagnosis import reports
from mpicoll._engine.operation import Operation, Waitable
from mpicoll._engine.plan import Plan, Starter
from mpicoll._model.pattern import Flow, Movement, Pattern, Spec, cut, whole
from mpicoll._transports.schedule import Buffers

_CALL = np.dtype(
    [("signature", np.int64), ("balance", np.int64), ("transport", "S16"), ("text", "S480")]
)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Round(Movement):
    subject: Pattern  # the call that it checks, for the history


def checked(plan: Plan, start: Starter) -> Starter:
    """`start`, preceded by a blocking round that raises on every rank if the calls differ."""
    pattern, channel, ranks = plan.pattern, plan.channel, range(plan.channel.size)
    own = np.array(
        [(pattern.signature, pattern.balance, plan.transport, pattern.description.encode())], _CALL
    )
    everyone = Spec((channel.size,), _CALL)
    gather = _Round(
        subject=pattern,
        name=pattern.name,
        signed_as="check",
        agreed="",
        local=f"checking: {pattern.description}",
        rank=channel.rank,
        size=channel.size,
        inputs=(Spec(own.shape, _CALL),),
        outputs=(everyone,),
        flow=Flow.ALL_GATHER,
        sends={rank: [whole(own.shape)] for rank in ranks},
        receives={rank: [box] for rank, box in enumerate(cut(everyone.shape, 0, [1] * len(ranks)))},
    )
    round_plan = Plan(channel, gather, [own.strides], Config("auto", True, plan.timeout, False))

    def check_and_start(
        plan: Plan, inputs: Buffers, outputs: Buffers, tag: str, caller: FrameType
    ) -> Waitable:
        calls = round_plan.allocate()
        comparison = round_plan.start(round_plan, (own,), (calls,), tag, caller)
        with channel.keeping_step():
            comparison.wait()
        one_transport = (calls["transport"] == own["transport"]).all()
        balanced = not np.bitwise_xor.reduce(calls["balance"])
        if one_transport and balanced and (calls["signature"] == own["signature"]).all():
            return start(plan, inputs, outputs, tag, caller)
        texts = {
            rank: (
                call["text"] if one_transport else call["text"] + b" on " + call["transport"]
            ).decode(errors="replace")
            for rank, call in enumerate(calls)
        }
        assert isinstance(comparison, Operation)
        subject = reports.headline(pattern.name, tag, channel)
        raise reports.mismatch(subject, channel, texts, comparison.call_site)

    return check_and_start
