"""Standing in for a rank that has exited with status 0, and had no group to say that through."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from mpicoll._diagnosis import beacons, board
from mpicoll._diagnosis.rank_lists import name_world_ranks
from mpicoll._watcher import after_failure, orders, output, processes

#: Until then the peers may simply be on their way to their own exits.
_PATIENCE_SECONDS = 2.0
_LOOK_SECONDS = 0.5


def watch(order: orders.Order) -> None:
    rank, began, warn_after = order.failure.rank, time.monotonic(), order.seconds
    ranks: dict[int, processes.RankProcess] = {}
    note = Path(order.board, board.DEPARTED.replace("*", str(rank)))
    with contextlib.ExitStack() as cleanup, contextlib.suppress(KeyboardInterrupt):
        if order.board:
            cleanup.callback(_remove, note)
        while True:
            children = processes.children_by_parent()
            processes.find_ranks(order, children, ranks)
            if not (alive := [process for process in ranks.values() if process.is_alive()]):
                return
            waited, exited = time.monotonic() - began, sorted({rank, *beacons.lit(beacons.EXITED)})
            if waited > _PATIENCE_SECONDS and not order.has_mpi:
                if any(_waits_in_mpi(process, children) for process in alive):
                    return after_failure.watch(
                        order._replace(seconds=2 * after_failure.STUCK_SECONDS)
                    )
            elif waited > _PATIENCE_SECONDS and order.board:
                with contextlib.suppress(OSError):
                    board.post(note, exited)
            if waited > warn_after:
                _warn(order, exited)
                warn_after = float("inf")
            time.sleep(min(waited / 8 + 0.01, _LOOK_SECONDS))


def _waits_in_mpi(process: processes.RankProcess, children: processes.Children) -> bool:
    """That can only be MPI_Init, which cannot finish without the rank that has left."""
    process.look(children)
    return process.is_in_mpi and time.monotonic() - process.moved_at > after_failure.STUCK_SECONDS


def _warn(order: orders.Order, exited: list[int]) -> None:
    output.say(
        f"warning: {name_world_ranks(exited)} exited {order.seconds:g} s ago "
        "with status 0, and the job is still running",
        "if other ranks wait for that in an MPI call of their own, the job hangs",
        "to end the whole job, raise an exception or exit with another status, "
        "without calling MPI.Finalize() first",
    )


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
