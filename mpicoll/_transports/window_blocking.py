"""Steps on the shared window for the calls whose results have sizes that no rank knows beforehand.

Each rank shows its lengths with its data. The last step reads them, and makes the results.
"""

from __future__ import annotations

import math

from mpicoll._model.pattern import Blocking, Joining, Ragged, Spec, whole
from mpicoll._native import layout
from mpicoll._native.layout import SEND
from mpicoll._native.loader import load
from mpicoll._transports import meeting
from mpicoll._transports.placement import Place
from mpicoll._transports.steps import Steps


def lower(steps: Steps, pattern: Blocking) -> None:
    meeting.describe(steps)
    steps.is_blocking = True
    if isinstance(pattern, Joining):
        _join(steps, pattern)
    else:
        assert isinstance(pattern, Ragged)
        _move_messages(steps, pattern)


def _meet_peers(steps: Steps) -> None:
    meeting.meet_peers(steps, steps.pattern.signature, steps.pattern.peers)


def _join(steps: Steps, pattern: Joining) -> None:
    spec, axis, is_withheld = pattern.inputs[0], pattern.axis, pattern.withheld is not None
    shape, head_bytes = spec.shape or (1,), layout.size_of(layout.Piece)
    length = shape[axis] if pattern.withheld is None else pattern.withheld
    steps.write(layout.Piece(length, is_withheld), Place(SEND))
    steps.pack([whole(spec.shape)], Place(SEND, head_bytes))
    steps.payload_bytes, steps.keeps_inputs = head_bytes + spec.nbytes, True
    _meet_peers(steps)
    if not pattern.is_receiver:
        shape, axis = (0,), 0
    outer, inner_bytes = math.prod(shape[:axis]), Spec(shape[axis + 1 :], spec.dtype).nbytes
    fields = layout.Join(pattern.size, pattern.is_receiver, axis, outer, inner_bytes, len(shape))
    steps.run("joining.collect", *fields, *shape)


def _move_messages(steps: Steps, pattern: Ragged) -> None:
    steps.inspect = load("ragged.inspect").address
    steps.run("ragged.pack")
    _meet_peers(steps)
    fields = layout.CollectMessages(pattern.senders.start, len(pattern.senders), pattern.message)
    steps.run("ragged.collect", *fields)
