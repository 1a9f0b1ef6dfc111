"""Making communicators, which MPI offers only as blocking calls.

They run in a helper thread, so that this wait too can time out, warn, notice a peer that has
exited, and answer Ctrl-C. Where only the caller's thread may use MPI, the two swap their parts.
"""

from __future__ import annotations

import sys
import threading
import time
import traceback
import zlib
from collections.abc import Callable, Hashable, Sequence

from mpicoll._config import Config
from mpicoll._diagnosis import beacons, board, job, reports, threads
from mpicoll._diagnosis.rank_lists import format_ranks, name_world_ranks
from mpicoll._engine import background, cuda_context, waiting
from mpicoll._engine.channel import Channel
from mpicoll._errors import CollectiveError
from mpicoll._model.pattern import Pattern
from mpicoll._mpi import MPI
from mpicoll._process import closing, failure, reuse, session, state

_NAP_SECONDS = 0.002
# A peer may finish making the group, and exit, a moment before this rank finishes too.
_EXIT_GRACE_SECONDS = 2.0
#: A rank looks at the board once in so many seconds for each hundred members.
_BOARD_SECONDS = 2.0


class _Attempt:
    def __init__(
        self, what: str, world_ranks: Sequence[int], action: Callable[[], None], call: str
    ) -> None:
        self._what, self._world_ranks, self._action, self._call = what, world_ranks, action, call
        self._site = reports.callers_sites(traceback.walk_stack(sys._getframe()))[:1]
        self._rank, self._on_one_node = MPI.COMM_WORLD.rank, job.is_on_one_node(MPI.COMM_WORLD.size)
        self._arrival = f"making-{zlib.crc32(format_ranks(sorted(world_ranks)).encode()):x}"
        self._exited: tuple[int, float] | None = None  # who, and since when we know
        self._next_board_look = time.monotonic() + _BOARD_SECONDS
        self.error: BaseException | None = None
        self.over = threading.Event()
        self._context = cuda_context.of_rank()

    def run_in_helper(self) -> None:
        cuda_context.adopt(self._context)
        self.run()

    def run(self) -> None:
        beacon = beacons.light(self._arrival)
        try:
            self._action()
        except BaseException as error:
            self.error = error
        finally:
            if beacon:
                beacon.close()
            state.unfinished_openings.discard(self)
            self.over.set()

    def headline(self) -> str:
        return self._what

    def details(self) -> list[str]:
        members, missing = name_world_ranks(self._world_ranks), self.not_arrived()
        return [
            *[f"the group's first call: {self._call}"] * bool(self._call),
            *(f"started by rank {self._rank} at {site}" for site in self._site),
            f"{members} must all make the group, at its first use",
            "a rank that gives other members, another name, or a group or mesh that it has "
            "made before, does not join in",
            *[f"not arrived: {name_world_ranks(missing)}"] * bool(missing),
        ]

    def not_arrived(self) -> list[int]:
        arrived = beacons.lit(self._arrival)
        if not (self._on_one_node and self._rank in arrived):
            return []
        return [rank for rank in self._world_ranks if rank >= 0 and rank not in arrived]

    def keep_mpi_moving(self) -> None:
        """The helper thread is inside MPI already."""

    def check_peers(self) -> None:
        self._exited = self._exited or self._find_exited()
        if self._exited and time.monotonic() - self._exited[1] > _EXIT_GRACE_SECONDS:
            raise reports.hopeless(self._what, f"rank {self._exited[0]} exited without joining it")

    def _find_exited(self) -> tuple[int, float] | None:
        # One that shares no group with us yet has had nowhere to send its farewell.
        said = state.exited_world_ranks() if threads.may_call_mpi() else set()
        said.update(self._departed_from_other_nodes())
        if failed := reports.failure_to_heed():
            if failed.calls_started == {} and failed.rank in self._world_ranks:
                return failed.rank, -_EXIT_GRACE_SECONDS  # it has finished making no group at all
            said.add(failed.rank)
        shown = beacons.lit(beacons.EXITED)
        for rank in self._world_ranks:
            if rank in said or (rank in shown and beacons.owner(beacons.EXITED, rank) is not None):
                return rank, time.monotonic()
        return None

    def _departed_from_other_nodes(self) -> list[int]:
        folder, now = job.folder(), time.monotonic()
        if self._on_one_node or not folder or now < self._next_board_look:
            return []
        self._next_board_look = now + _BOARD_SECONDS * max(len(self._world_ranks) / 100, 1)
        return [rank for ranks in board.read_all(folder, board.DEPARTED) for rank in ranks]

    def wait(self, timeout: float | None) -> None:
        waiting.block(lambda: self.over.wait(_NAP_SECONDS), self, timeout)

    def wait_in_helper(self, timeout: float | None) -> None:
        """Nothing can be raised in the thread that is inside MPI, so the rank fails from here."""
        try:
            self.wait(timeout)
        except CollectiveError as error:
            failure.fail(error)


# An attempt outlives a wait that timed out, and the next use of the group takes it up again.
_attempts: dict[Hashable, _Attempt] = {}


def run_collectively(
    key: Hashable,
    what: str,
    world_ranks: Sequence[int],
    action: Callable[[], None],
    timeout: float | None,
    call: str = "",
) -> None:
    session.start()
    session.tidy_up()
    attempt = _Attempt(what, world_ranks, action, call)
    if _attempts.setdefault(key, attempt) is attempt:
        state.unfinished_openings.add(attempt)
        if threads.any_thread_may_call_mpi() and not background.was_stopped():
            threading.Thread(target=attempt.run_in_helper, name="mpicoll-open", daemon=True).start()
        else:
            threading.Thread(
                target=attempt.wait_in_helper, args=(timeout,), name="mpicoll-open", daemon=True
            ).start()
            attempt.run()
    attempt = _attempts.get(key, attempt)
    attempt.wait(timeout)
    _attempts.pop(key, None)
    if isinstance(attempt.error, MPI.Exception):
        # So that the next try finds as many as there can be.
        reuse.retire_all()
        closing.retire_dropped(at_once=True)
        closing.close_retired()
        raise _refused_by_mpi(what, attempt.error) from attempt.error
    if attempt.error:
        raise attempt.error


def _refused_by_mpi(what: str, error: MPI.Exception) -> CollectiveError:
    """No error class stands for this. MPICH's text says so, and Open MPI's says nothing."""
    return CollectiveError(
        f"{what} failed, most likely because MPI has run out of communicators\n"
        f"  MPICH has about 2,000, and mpicoll has {len(state.channels)} groups open on this rank\n"
        "  call Free() on the communicators that are no longer needed, drop the meshes that were "
        "made on them, and destroy unused PyTorch groups\n"
        f"  MPI said: {str(error).splitlines()[-1]}"
    )


def connect(channel: Channel, comm: MPI.Intracomm) -> None:
    try:
        channel.connect(comm)
    except MPI.Exception:
        comm.Free()
        raise
    state.channels.append(channel)


def _open(channel: Channel) -> None:
    if channel.is_open:
        return
    if (search := reuse.searches.get(channel)) is None:
        connect(channel, channel.make_comm())
        return
    try:
        if comm := search.finish():
            connect(channel, comm)
    except MPI.Exception:
        search.begin_again()
        raise
    reuse.searches.pop(channel, None)


def open_channel(
    channel: Channel, timeout: float | None, first_call: str = "", description: str = ""
) -> None:
    if channel.is_open or reuse.opens_at_once(channel):
        return
    what = f"making group {channel.name!r}"
    run_collectively(
        channel,
        f"{first_call}, while {what}," if first_call else what,
        channel.world_ranks,
        lambda: _open(channel),
        timeout,
        description,
    )


def open_for_call(channel: Channel, pattern: Pattern, tag: str, config: Config) -> None:
    if not reuse.opens_at_once(channel):  # which spares making these texts
        headline = reports.headline(pattern.name, tag, channel)
        open_channel(channel, config.timeout, headline, pattern.description)
