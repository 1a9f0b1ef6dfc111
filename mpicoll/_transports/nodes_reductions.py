"""Two-level reductions: each node's total is formed at its leader, and only that crosses."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mpicoll import _tuning
from mpicoll._model.arithmetic import accumulation_dtype, simplify
from mpicoll._model.pattern import Reduction, Spread
from mpicoll._native import layout
from mpicoll._native.layout import CACHE_LINE, SEND, Source
from mpicoll._native.word_types import Address
from mpicoll._transports import mpi_lowering, mpi_ops
from mpicoll._transports.mpi_calls import MpiCalls, Span
from mpicoll._transports.placement import Place
from mpicoll._transports.relay import Relay, pieces
from mpicoll._transports.steps import fold_kernel
from mpicoll._transports.topology import Topology

_SCANS = (Spread.SCAN, Spread.EXCLUSIVE_SCAN)


def bytes_with_greeting(pattern: Reduction, topology: Topology) -> int:
    """A scan needs each node's total by itself."""
    items = sum(box.size for part in pattern.parts for box in part)
    copies = len(topology.nodes) if pattern.spread in _SCANS else 1
    return copies * items * accumulation_dtype(pattern.dtype).itemsize


def gathering_kernel() -> Address:
    """It joins buffers in which each node has filled its own place, and left the others zero."""
    return fold_kernel("bor", np.dtype(np.uint8), np.dtype(np.uint8))


def lower(relay: Relay, pattern: Reduction, is_small: bool) -> None:
    plan = _TwoLevels(relay, pattern)
    if is_small:
        plan.with_greeting()
    else:
        plan.with_mpi()


class _TwoLevels:
    """Each payload holds the parts in the order of their ranks' nodes."""

    def __init__(self, relay: Relay, pattern: Reduction) -> None:
        self._relay, self._pattern, self._steps = relay, pattern, relay.steps
        self._wire = wire = accumulation_dtype(pattern.dtype)
        self._kernel = fold_kernel(pattern.op, wire, wire)
        nodes = relay.topology.nodes if pattern.spread is Spread.SCATTER else [[0]]
        order = [index for indices in nodes for index in indices]
        sizes = (sum(box.size for box in pattern.parts[at]) * wire.itemsize for at in order)
        self._spans = dict(zip(order, mpi_lowering.consecutive(sizes), strict=True))
        self._nbytes = self._spans[order[-1]].end
        self._by_node = mpi_lowering.consecutive(
            sum(self._spans[at].nbytes for at in x) for x in nodes
        )

    def with_greeting(self) -> None:
        relay, steps, topology, nbytes = (
            self._relay,
            self._steps,
            self._relay.topology,
            self._nbytes,
        )
        is_scan, data_bytes = (
            self._pattern.spread in _SCANS,
            bytes_with_greeting(self._pattern, topology),
        )
        self._capture()
        relay.publish(data_bytes=data_bytes)
        if relay.is_leader:
            if is_scan:
                steps.clear(Place(SEND, relay.data), data_bytes)
            total = Place(SEND, relay.data + is_scan * topology.node * nbytes)
            steps.combine(self._kernel, self._local_sources(len(topology.local)), total, nbytes)
            relay.greet(gathering_kernel() if is_scan else self._kernel)
        relay.catch_up()
        if is_scan:
            self._finish_scan([relay.data + node * nbytes for node in range(topology.node)])
        else:
            self._finish([Source(0, 0, relay.data + self._spans[self._pattern.own_part].offset)])

    def with_mpi(self) -> None:
        relay, steps, pattern, itemsize = (
            self._relay,
            self._steps,
            self._pattern,
            self._wire.itemsize,
        )
        to_all, node = pattern.spread is Spread.ALL, relay.topology.node
        own_span = self._by_node[node if pattern.spread is Spread.SCATTER else 0]
        total = relay.reserve(self._nbytes)
        in_place = to_all and mpi_lowering.reduces_best_in_place()
        result = total if in_place else relay.reserve(own_span.nbytes)
        items = self._nbytes // itemsize
        cuts = [
            Span(a * itemsize, n * itemsize)
            for a, n in (pieces(items, itemsize) if to_all else [(0, items)])
        ]
        chunk_bytes = _tuning.RELAYED_PIECE_BYTES // 4 // itemsize * itemsize
        chunks = [(cut.nbytes + chunk_bytes - 1) // chunk_bytes for cut in cuts]
        claims = [relay.reserve(count * CACHE_LINE) for count in chunks]
        self._capture()
        for offset, count in zip(claims if relay.is_leader else (), chunks, strict=False):
            steps.write([0], Place(SEND, offset), count, CACHE_LINE)
        relay.publish(calls_mpi=True)
        relay.greet()
        relay.catch_up()

        plain, requests = simplify(pattern.op, self._wire), [steps.requests]
        for cut, offset in zip(cuts, claims, strict=True):
            sources = self._local_sources(len(relay.topology.local), cut.offset)
            head = layout.Combine(
                self._kernel, SEND, total + cut.offset, cut.nbytes, 1, len(sources)
            )
            share = layout.Share(offset, chunk_bytes)
            steps.run("folding.share", *share, *head, *(word for x in sources for word in x))
            if relay.is_leader:
                send = Place(SEND, total + cut.offset)
                calls = MpiCalls(
                    steps, relay.comm, send, send if in_place else Place(SEND, result + cut.offset)
                )
                spread = Spread.EXCLUSIVE_SCAN if pattern.spread in _SCANS else pattern.spread
                spans = self._by_node if spread is Spread.SCATTER else [Span(0, cut.nbytes)]
                calls.reduce(spread, *mpi_ops.op_and_datatype(plain), spans)
            requests.append(steps.requests)
        relay.pass_turn()

        is_piecewise = to_all and len(pattern.targets) == 1
        for index, cut in enumerate(cuts):
            steps.test(requests[index], requests[index + 1])
            if relay.is_leader and to_all:
                mpi_lowering.unify_nans(steps, plain, Place(SEND, result + cut.offset), cut.nbytes)
            relay.catch_up()
            if is_piecewise:
                output = steps.arrays.outputs[pattern.targets[0]].place
                to = output.plus(cut.offset // itemsize * pattern.dtype.itemsize)
                sources = [Source(0, 0, result + cut.offset)]
                steps.combine(self._last_kernel(), sources, to, cut.nbytes, pattern.divisor)
        if pattern.spread in _SCANS:
            self._finish_scan([result] * bool(node))
        elif not is_piecewise:
            self._finish(
                [Source(0, 0, result + self._spans[pattern.own_part].offset - own_span.offset)]
            )

    def _capture(self) -> None:
        start = self._relay.own_start
        for index, span in self._spans.items():
            self._steps.pack(
                self._pattern.parts[index], Place(SEND, start + span.offset), self._wire
            )
        self._steps.payload_bytes = start + self._nbytes

    def _local_sources(self, count: int, offset: int = 0) -> list[Source]:
        return [Source(rank, 0, self._relay.start_of(rank) + offset) for rank in range(count)]

    def _finish_scan(self, earlier_nodes: Sequence[int]) -> None:
        count = self._pattern.source_count - self._relay.topology.local[0]
        self._finish(
            [Source(0, 0, offset) for offset in earlier_nodes] + self._local_sources(count)
        )

    def _finish(self, sources: Sequence[Source]) -> None:
        if sources:
            self._steps.finish_reduction(self._last_kernel(), sources, self._wire.itemsize)

    def _last_kernel(self) -> Address:
        return fold_kernel(self._pattern.op, self._wire, self._pattern.dtype)
