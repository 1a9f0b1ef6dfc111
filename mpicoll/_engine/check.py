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
    [
        *(("signature", np.int64), ("balance", np.int64)),
        *(("transport", "S16"), ("text", "S480"), ("tag", "S112")),
    ]
)
_TAG_CHARACTERS = 72  # which leaves room for the checksum of a longer one


@dataclass(frozen=True, eq=False, kw_only=True)
class _Round(Movement):
    subject: Pattern  # the call that it checks, for the history


def precede_with_check(plan: Plan) -> None:
    """Give it a blocking round that raises on every rank if the calls differ."""
    pattern, channel, ranks = plan.pattern, plan.channel, range(plan.channel.size)
    text = pattern.description.encode()
    own = np.array([(pattern.signature, pattern.balance, plan.transport, text, b"")], _CALL)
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
    round_plan = Plan.lowered(channel, gather, [own.strides], config).seal()

    def check_and_start(operation: Operation) -> Operation:
        with channel.keeping_step():
            compare(operation)
            return start(operation)

    def compare(operation: Operation) -> None:
        calls = np.empty(*everyone)
        tag = str.__str__(operation.tag)  # a subclass, such as an enum, has texts of its own
        own["tag"] = reports.abridged(ascii(tag), _TAG_CHARACTERS)
        comparison = round_plan.bind([own], [calls], operation.tag).launch()
        comparison.wait()
        one_transport = (calls["transport"] == own["transport"]).all()
        balanced = not np.bitwise_xor.reduce(calls["balance"])
        is_agreed = all((calls[field] == own[field]).all() for field in ("signature", "tag"))
        if one_transport and balanced and is_agreed:
            return
        texts = {rank: _text_of(call, not one_transport) for rank, call in enumerate(calls)}
        subject = reports.headline(pattern.name, operation.tag, channel)
        raise reports.mismatch(subject, channel, texts, comparison.call_site)

    plan.starter = check_and_start


def _text_of(call: np.void, shows_transport: bool) -> str:
    text, transport, tag = (call[x].decode(errors="replace") for x in ("text", "transport", "tag"))
    return f"{text}{f' on {transport}' * shows_transport}{f', tag {tag}' * (tag != repr(''))}"
