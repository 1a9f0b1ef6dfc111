"""From a pattern to steps on a group that spans nodes: the window within them, and MPI between."""

from __future__ import annotations

from mpicoll import _tuning
from mpicoll._model.arithmetic import Custom
from mpicoll._model.pattern import Movement, Reduction, Spread
from mpicoll._transports import mpi_lowering, nodes_messages, nodes_multicasts, nodes_reductions
from mpicoll._transports.relay import Accompanied, Checked, Relay
from mpicoll._transports.steps import Steps, message_bytes
from mpicoll._transports.topology import Link


def lower(steps: Steps, link: Link, copy_input: bool) -> None:
    pattern, topology = steps.pattern, link.topology
    if isinstance(pattern, Movement) and not pattern.is_multicast:
        lowering = (
            nodes_messages.among_neighbours
            if pattern.is_among_neighbours
            else nodes_messages.among_all
        )
        return lowering(steps, link, pattern, mpi_lowering.must_capture(steps, copy_input))
    if isinstance(pattern, Movement):
        nbytes = sum(message_bytes(boxes, pattern.outputs) for boxes in pattern.receives.values())
    elif isinstance(pattern, Reduction) and (topology.is_in_blocks or not _has_order(pattern)):
        nbytes = nodes_reductions.bytes_with_greeting(pattern, topology)
    else:
        return mpi_lowering.lower(
            steps, link, copy_input, Accompanied(Relay(steps, topology), link.comm)
        )
    is_small = bool(nbytes <= _tuning.GREETING_BYTES)
    if topology.widest == 1 and not is_small:
        return mpi_lowering.lower(steps, link, copy_input, Checked(Relay(steps, topology)))
    relay = Relay(steps, topology, nbytes if is_small else 0)
    steps.add_prologues()
    if isinstance(pattern, Reduction):
        nodes_reductions.lower(relay, pattern, is_small)
    else:
        nodes_multicasts.lower(relay, pattern, is_small)


def _has_order(pattern: Reduction) -> bool:
    return isinstance(pattern.op, Custom) or pattern.spread in (Spread.SCAN, Spread.EXCLUSIVE_SCAN)
