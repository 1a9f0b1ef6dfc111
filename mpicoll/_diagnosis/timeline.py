"""Turning the ranks' events into a Chrome trace and a summary."""

from __future__ import annotations

import collections
import dataclasses
import heapq
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

Interval = tuple[int, int]


@dataclasses.dataclass(slots=True)
class Event:
    """One operation on one rank. Times are in nanoseconds."""

    name: str
    call: str
    tag: str
    group: str
    sequence: int
    nbytes: int
    transport: str
    called: int
    posted: int
    completed: int = 0
    waits: list[Interval] = dataclasses.field(default_factory=list)

    @property
    def blocked(self) -> int:
        return sum(end - start for start, end in self.waits)

    def shifted(self, offset: int) -> Event:
        return dataclasses.replace(
            self,
            called=self.called + offset,
            posted=self.posted + offset,
            completed=max(self.completed, self.posted) + offset,
            waits=[(start + offset, end + offset) for start, end in self.waits],
        )


def save(path: Path, ranks: list[list[Event]], summary: list[str]) -> None:
    origin = min((events[0].called for events in ranks if events), default=0)
    records = [
        record for rank, events in enumerate(ranks) for record in _records(rank, events, origin)
    ]
    trace = {"traceEvents": records, "displayTimeUnit": "ms", "otherData": {"summary": summary}}
    with path.open("w") as file:
        json.dump(trace, file)


def _records(rank: int, events: list[Event], origin: int) -> Iterator[dict[str, Any]]:
    """Lane 0 shows when the caller was held up. Operations that overlap get a lane each."""

    def span(name: str, category: str, lane: int, start: int, end: int) -> dict[str, Any]:
        times = {"ts": (start - origin) / 1e3, "dur": (end - start) / 1e3}
        return {"name": name, "cat": category, "ph": "X", "pid": rank, "tid": lane, **times}

    def label(kind: str, lane: int, name: str) -> dict[str, Any]:
        return {"name": kind, "ph": "M", "pid": rank, "tid": lane, "args": {"name": name}}

    yield label("process_name", 0, f"rank {rank}")
    yield label("thread_name", 0, "caller")
    lanes: list[tuple[int, int]] = []  # (free from, lane)
    for event in events:
        if lanes and lanes[0][0] <= event.called:
            lane = heapq.heappop(lanes)[1]
        else:
            lane = len(lanes) + 1
            yield label("thread_name", lane, "in flight")
        heapq.heappush(lanes, (event.completed, lane))
        yield span(event.name, "collective", lane, event.called, event.completed) | {
            "args": {
                "call": event.call,
                "tag": event.tag,
                "group": event.group,
                "sequence": event.sequence,
                "bytes": event.nbytes,
                "transport": event.transport,
                "blocked_us": event.blocked / 1e3,
            }
        }
        yield span(f"start {event.name}", "start", 0, event.called, event.posted)
        for start, end in event.waits:
            yield span(f"wait {event.name}", "blocked", 0, start, end)


def summary(ranks: list[list[Event]]) -> list[str]:
    if not any(ranks):
        return ["no collectives were called"]
    in_flight = hidden = 0
    for events in ranks:
        flights = [(event.called, event.completed) for event in events]
        held_up = [
            interval
            for event in events
            for interval in ((event.called, event.posted), *event.waits)
        ]
        in_flight += _covered(flights)
        hidden += _covered(flights + held_up) - _covered(held_up)
    blocked = sum(event.blocked for events in ranks for event in events)
    lines = [
        f"{sum(map(len, ranks))} calls on {len(ranks)} ranks; per rank, "
        f"{in_flight / len(ranks) / 1e6:.1f} ms in flight and "
        f"{blocked / len(ranks) / 1e6:.1f} ms blocked",
        f"{hidden / max(in_flight, 1):.0%} of the communication was hidden behind other work",
    ]
    for rank, delay in _delays(ranks).most_common(1):
        share = delay / max(blocked, 1)
        lines.append(f"the others waited most for rank {rank}: {share:.0%} of all blocked time")
    return lines


def _covered(intervals: Iterable[Interval]) -> int:
    """The length of their union."""
    total, reached = 0, None
    for start, end in sorted(intervals):
        begin = start if reached is None else max(start, reached)
        total += max(end - begin, 0)
        reached = max(end, begin)
    return total


def _delays(ranks: list[list[Event]]) -> collections.Counter[int]:
    """For each rank, how long the others were blocked on operations that it was last to start."""
    operations = collections.defaultdict(list)
    for rank, events in enumerate(ranks):
        for event in events:
            operations[event.group, event.sequence].append((rank, event))
    delays: collections.Counter[int] = collections.Counter()
    for members in operations.values():
        last, latest = max(members, key=lambda member: member[1].posted)
        waits = (wait for rank, event in members if rank != last for wait in event.waits)
        delays[last] += sum(max(min(end, latest.posted) - start, 0) for start, end in waits)
    return +delays
