"""Making communicators, which MPI offers only as blocking calls.

They run in a helper thread, so that this wait too can time out, warn, notice a peer that has
exited, and answer Ctrl-C.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable, Sequence

from mpicoll._errors import CollectiveError
from mpicoll._mpi import MPI
from mpicoll._runtime import session, threads, waiting
from mpicoll._runtime.channel import Channel
from mpicoll._runtime.reports import format_ranks

_NAP_SECONDS = 0.002
# A peer may finish making the group, and exit, a moment before this rank finishes too.
_EXIT_GRACE_SECONDS = 2.0


class _Attempt:
    def __init__(self, what: str, world_ranks: Sequence[int], action: Callable[[], None]) -> None:
        self._what, self._world_ranks, self._action = what, world_ranks, action
        self._exit_seen_at: float | None = None
        self.error: BaseException | None = None
        self.over = threading.Event()

    def run(self) -> None:
        try:
            self._action()
        except BaseException as error:
            self.error = error
        finally:
            session.unfinished_openings.discard(self)
            self.over.set()

    def headline(self) -> str:
        return self._what

    def details(self) -> list[str]:
        return [
            f"ranks {format_ranks(self._world_ranks)} must all make the group, at its first use"
        ]

    def keep_mpi_moving(self) -> None:
        """The helper thread is inside MPI already."""

    def check_peers(self) -> None:
        if gone := sorted(session.exited_world_ranks().intersection(self._world_ranks)):
            self._exit_seen_at = self._exit_seen_at or time.monotonic()
            if time.monotonic() - self._exit_seen_at > _EXIT_GRACE_SECONDS:
                raise CollectiveError(
                    f"{self._what} can never finish: rank {gone[0]} exited without joining it"
                )


# An attempt outlives a wait that timed out, and the next use of the group takes it up again.
_attempts: dict[Hashable, _Attempt] = {}


def run_collectively(
    key: Hashable,
    what: str,
    world_ranks: Sequence[int],
    action: Callable[[], None],
    timeout: float | None,
) -> None:
    session.start()
    session.close_freed_channels()
    attempt = _Attempt(what, world_ranks, action)
    if _attempts.setdefault(key, attempt) is attempt:
        session.unfinished_openings.add(attempt)
        if threads.any_thread_may_call_mpi():
            threading.Thread(target=attempt.run, name="mpicoll-open", daemon=True).start()
        else:
            attempt.run()
    attempt = _attempts.get(key, attempt)
    waiting.block(lambda: attempt.over.wait(_NAP_SECONDS), attempt, timeout)
    _attempts.pop(key, None)
    if isinstance(attempt.error, MPI.Exception):
        raise CollectiveError(
            f"{what} failed in MPI: {attempt.error}\n"
            "  MPICH allows about 2,000 communicators: free those that are no longer needed"
        ) from attempt.error
    if attempt.error:
        raise attempt.error


def connect(channel: Channel, comm: MPI.Intracomm) -> None:
    channel.connect(comm)
    session.channels.append(channel)


def open_channel(channel: Channel, timeout: float | None, first_call: str = "") -> None:
    if not channel.is_open:
        what = f"making group {channel.name!r}"
        run_collectively(
            channel,
            f"{first_call}, while {what}," if first_call else what,
            channel.world_ranks,
            lambda: None if channel.is_open else connect(channel, channel.make_comm()),
            timeout,
        )
