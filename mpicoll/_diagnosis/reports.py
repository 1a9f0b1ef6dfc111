"""Saying what a rank is waiting for, and what went wrong."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FrameType

from mpicoll._diagnosis import failures, threads
from mpicoll._diagnosis.failures import Failure
from mpicoll._diagnosis.rank_lists import name_world_ranks
from mpicoll._diagnosis.views import Channel, Operation
from mpicoll._errors import CollectiveError, CollectiveMismatch
from mpicoll._model import advice
from mpicoll._mpi import MPI
from mpicoll._native.device_layout import AT_LAST_COPY
from mpicoll._transports import tags
from mpicoll._tuning import MAX_OUTSTANDING, NOTE_AFTER_SECONDS

_EXIT_NAP_SECONDS = 0.0005
LAST_COPY_IS_LATE = (
    "its data has arrived, but the last copy into device memory has not ended; "
    "a kernel that occupies the whole GPU may hold it up"
)

# A message must stay readable, and a history small, with thousands of ranks.
_MOST_NUMBERS, _MOST_VARIANTS, _MOST_CHARACTERS = 32, 8, 1000
_LONG_LIST = re.compile(rf"(?<=[\[(])-?\d{{1,20}}(?:, -?\d{{1,20}}){{{_MOST_NUMBERS},}}(?=[\])])")
_NUMBERS = re.compile(r"0x[0-9a-f]+|(?:ranks? |-)?(?<!\d)(?<!int)(?<!float|mplex)\d[-\d,. ]*")

#: Front ends that hide stderr add a way around it.
listeners: list[Callable[[str], None]] = []


def say(text: str) -> None:
    """One write, so that the lines of several ranks stay apart."""
    # The program may have closed or replaced the stream, and a signal may come while it is in use.
    for write in (_write_to_stderr, *listeners):
        with contextlib.suppress(Exception):
            write(f"mpicoll: {text}\n")


def _write_to_stderr(line: str) -> None:
    sys.stderr.write(line)
    sys.stderr.flush()


def callers_sites(frames: Iterable[tuple[FrameType, int]]) -> list[str]:
    """Those of the frames, given with their line numbers, that are not mpicoll's."""
    return [
        f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
        for frame, line in frames
        if not frame.f_globals.get("__name__", "").startswith("mpicoll._")
    ]


def abridged(text: str, characters: int = _MOST_CHARACTERS) -> str:
    """Without the middle of long lists, or of the whole. Different texts stay different."""
    text = _LONG_LIST.sub(_abridged_list, text)
    if len(text) <= characters:
        return text
    return f"{text[: characters // 2]} <... {_checksum(text)} ...> {text[-characters // 2 :]}"


def _abridged_list(match: re.Match[str]) -> str:
    numbers = match[0].split(", ")
    whole = f"{len(numbers)} in all, sum {sum(map(int, numbers))}, {_checksum(match[0])}"
    return ", ".join((*numbers[:4], f"<... {whole} ...>", *numbers[-2:]))


def _checksum(text: str) -> str:
    return f"checksum {zlib.crc32(text.encode(errors='replace'))}"


def without_numbers(text: str) -> str:
    """What the reports of ranks with the same trouble have in common. Dtypes stay whole."""
    return _NUMBERS.sub("#", text)


def name_ranks(channel: Channel, group_ranks: Iterable[int]) -> str:
    """World ranks, which are what launchers print, and group ranks where those differ."""
    own = list(group_ranks)
    world = [channel.world_ranks[rank] for rank in own]
    return name_world_ranks(world) + ("" if world == own else f" (group {name_world_ranks(own)})")


def headline(name: str, tag: str, channel: Channel) -> str:
    return f"{name} (tag {tag!r}) on group {channel.name!r}"


def hopeless(subject: str, why: str, *details: str) -> CollectiveError:
    """The error of a wait that can never end."""
    if failures.first:
        why = f"{why} ({failures.first})"
    error = CollectiveError("\n  ".join((f"{subject} can never finish: {why}", *details)))
    error._follows_failure = bool(failures.first)  # type: ignore[attr-defined]
    return error


def is_past_main() -> bool:
    return not threading.main_thread().is_alive()


def failure_to_heed() -> Failure | None:
    """That of another rank, unless this one is in its exit handlers, where the two may yet meet."""
    return None if failures.has_failed or is_past_main() else failures.first


class _OnChannel:
    """A wait that needs the peers to have started operation number `sequence`."""

    def __init__(self, channel: Channel, sequence: int, peers: Sequence[int]) -> None:
        self._channel, self._sequence, self._peers = channel, sequence, peers

    def headline(self) -> str:
        raise NotImplementedError

    def details(self) -> list[str]:
        if missing := self._missing():
            where = "" if self._channel.window else " on this node"
            return [f"not arrived{where}: {name_ranks(self._channel, missing)}"]
        if not (window := self._channel.window):
            return []
        return [
            "all ranks have arrived:",
            *_calls(self._channel, {r: window.description(r, self._sequence) for r in self._peers}),
        ]

    def not_arrived(self) -> list[int]:
        return [self._channel.world_ranks[rank] for rank in self._missing()]

    def _missing(self) -> list[int]:
        if not (window := self._channel.topology.window):
            return []
        near = (rank for rank in window.index if rank in self._peers)
        return [rank for rank in near if not window.has_arrived(rank, self._sequence)]

    def keep_mpi_moving(self) -> None:
        if threads.may_call_mpi():
            self._channel.comm.Iprobe(MPI.ANY_SOURCE, tags.UNUSED)

    def check_peers(self) -> None:
        self._check_for_failure()
        if not threads.may_call_mpi():
            return
        farewells = self._channel.farewells.collect()
        if news := self._channel.farewells.heard_break:
            self._channel.join_break(news)
            if news.started <= self._sequence:
                raise self._hopeless(news.rank, f"refuses all calls since {news.cause}")
        for rank, farewell in farewells.items():
            if farewell.started <= self._sequence:
                deed = "exited" if farewell.exiting else "freed the communicator"
                raise self._hopeless(rank, f"{deed} without starting it")
        for rank, started in self._channel.farewells.clean_ups.items() if failure_to_heed() else ():
            if started is not None and started <= self._sequence:
                raise self._hopeless(rank, "exited without starting it")

    def _check_for_failure(self) -> None:
        """The failed rank's farewell comes only after its exit handlers, which may take long."""
        failure, channel = failure_to_heed(), self._channel
        if not failure or failure.calls_started is None or failure.rank not in channel.world_ranks:
            return
        if failure.calls_started.get(channel.name, 0) <= self._sequence:
            raise self._hopeless(
                channel.world_ranks.index(failure.rank), "exited without starting it"
            )

    def _hopeless(self, rank: int, deed: str) -> CollectiveError:
        if failures.first:  # no call of a peer's clean-up may meet one that is given up here
            self._channel.farewells.note_stop(self._channel.started)
        why = f"{name_ranks(self._channel, [rank])} {deed}"
        return hopeless(self.headline(), why, *self.details())


class PendingOperation(_OnChannel):
    def __init__(self, operation: Operation) -> None:
        super().__init__(operation.channel, operation.sequence, operation.pattern.peers)
        self._operation, self._note_at = operation, time.monotonic() + NOTE_AFTER_SECONDS

    def check_peers(self) -> None:
        super().check_peers()
        if time.monotonic() >= self._note_at and threads.may_call_mpi():
            self._channel.notes.send(self._operation)
            self._note_at = float("inf")

    def headline(self) -> str:
        return headline(self._operation.pattern.name, self._operation.tag, self._channel)

    def details(self) -> list[str]:
        operation = self._operation
        call = operation.resolved(operation.pattern.description)
        return [
            f"call {operation.sequence} of the group: {call}",
            f"started by {name_ranks(self._channel, [self._channel.rank])} "
            f"at {operation.call_site}, on transport {operation.transport!r}",
            *super().details(),
            *["each of these neighbours must list this rank too"] * is_roll_call(operation),
            *[LAST_COPY_IS_LATE] * (operation.progress == AT_LAST_COPY),
        ]


def is_roll_call(operation: Operation) -> bool:
    return operation.pattern.is_round and operation.pattern.is_among_neighbours


class BackPressure(_OnChannel):
    def __init__(self, channel: Channel, sequence: int) -> None:
        super().__init__(channel, sequence, range(channel.size))

    def headline(self) -> str:
        return f"a call on group {self._channel.name!r}, {MAX_OUTSTANDING} calls ahead of a peer,"

    def keep_mpi_moving(self) -> None:
        super().keep_mpi_moving()
        os.sched_yield()


class LateCall(_OnChannel):
    """The next call, in a job of which a rank has failed."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel, channel.started, range(channel.size))

    def headline(self) -> str:
        return f"a call on group {self._channel.name!r}"

    def details(self) -> list[str]:
        return []

    def keep_mpi_moving(self) -> None:
        time.sleep(_EXIT_NAP_SECONDS)


class Exit:
    """The wait for the other ranks to reach their exit too."""

    def headline(self) -> str:
        return "the exit of this rank"

    def details(self) -> list[str]:
        return [
            "no other rank has reached its exit: if they wait for this one in an MPI call of "
            "their own, the job hangs",
            "to end the whole job, raise an exception or exit with a status other than 0, "
            "without calling MPI.Finalize() first",
        ]

    def not_arrived(self) -> list[int]:
        return []

    def keep_mpi_moving(self) -> None:
        time.sleep(_EXIT_NAP_SECONDS)  # looking for farewells has moved it already

    def check_peers(self) -> None:
        """Their leaving is what it waits for."""


def mismatch(
    subject: str, channel: Channel, calls: Mapping[int, str], site: str
) -> CollectiveMismatch:
    lines = (f"{subject}: the ranks made calls that do not match", *_calls(channel, calls))
    here = f"{name_ranks(channel, [channel.rank])} made its call at {site}"
    return advice.mismatch_error("\n  ".join((*lines, here)), calls.values())


def _calls(channel: Channel, calls: Mapping[int, str]) -> list[str]:
    ranks_by_call: dict[str, list[int]] = {}
    for rank, call in calls.items():
        ranks_by_call.setdefault(call, []).append(rank)
    shown = _most_telling(ranks_by_call)
    lines = [
        f"{name_ranks(channel, ranks)}: {abridged(call)}"
        for call, ranks in ranks_by_call.items()
        if call in shown
    ]
    if rest := [rank for rank, call in calls.items() if call not in shown]:
        lines.append(f"{name_ranks(channel, rest)}: other calls; see the call history")
    return lines


def _most_telling(ranks_by_call: Mapping[str, list[int]]) -> set[str]:
    """The usual call and the odd ones out. With splits all differ, so their forms come first."""
    rarest_first = sorted(ranks_by_call, key=lambda call: len(ranks_by_call[call]))
    by_form: dict[str, list[str]] = {}
    for call in rarest_first:
        by_form.setdefault(without_numbers(call), []).append(call)
    examples = [alike[0] for alike in sorted(by_form.values(), key=len)]
    ranking = dict.fromkeys((*rarest_first[-1:], *examples, *rarest_first))
    return set(list(ranking)[:_MOST_VARIANTS])
