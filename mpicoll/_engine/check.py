"""Check mode: the ranks compare their calls before any data is sent."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mpicoll._config import Config
from mpicoll._diagnosis import reports
from mpicoll._engine.operation import Operation
from mpicoll._engine.plan import Plan
from mpicoll._model.pattern import Flow, Movement, Pattern, Spec, cut, whole

_CALL = np.dtype(
    [("signature", np.int64), ("balance", np.int64), ("transport", "S16"), ("text", "S480")]
)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Round(Movement):
    subject: Pattern  # the call that it checks, for the history


def precede_with_check(plan: Plan) -> None:
    """Give it a blocking round that raises on every rank if the calls differ."""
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
    config, start = (
        Config("auto", True, plan.config.timeout, False),
        plan.starter or Operation.start,
    )
    round_plan, signed = (
        Plan.lowered(channel, gather, [own.strides], config).seal(),
        own["signature"],
    )

    def check_and_start(operation: Operation) -> Operation:
        with channel.keeping_step():
            compare(operation)
            return start(operation)

    def compare(operation: Operation) -> None:
        calls = np.empty(*everyone)
        comparison = round_plan.bind([own], [calls], operation.tag).launch()
        comparison.wait()
        one_transport = (calls["transport"] == own["transport"]).all()
        balanced = not np.bitwise_xor.reduce(calls["balance"])
        if one_transport and balanced and (calls["signature"] == signed).all():
            return
        texts = {
            rank: (
                call["text"] if one_transport else call["text"] + b" on " + call["transport"]
            ).decode(errors="replace")
            for rank, call in enumerate(calls)
        }
        subject = reports.headline(pattern.name, operation.tag, channel)
        raise reports.mismatch(subject, channel, texts, comparison.call_site)

    plan.starter = check_and_start
