"""Letting only a few ranks print what thousands would.

A rank prints if it gets one of the text's few tickets. Those of a node are beacons. Between nodes
they are files beside the history, since ranks that fail need share no communicator, and may not
even have started MPI. Whenever that cannot be done, the rank prints.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

from mpicoll._diagnosis import beacons, job, reports

#: Of texts that differ only in their numbers.
_COPIES = 3
#: Of all texts of one kind, since they may differ on every rank in a name.
_COPIES_OF_KIND = 12
_FILE_SYSTEM_SECONDS = 1.0
_LAST_COPY = "\n  (other ranks with a report like this one do not print it)"

_imported_at = time.time()


class Tickets(contextlib.ExitStack):
    """Those of one rank. Closing gives them back, for a later occasion."""

    def say(self, text: str, kind: str, gist: str | None = None) -> bool:
        """False if other ranks say it instead. They are compared by `gist`, or else by `text`."""
        if not (stream := _shared_stream(sys.stderr)):
            reports.say(text)
            return True
        kind = f"{stream} {kind}"
        form = f"{kind} {reports.without_numbers(text if gist is None else gist)}"
        left = _take(form, kind, self._take_beacon)
        if left is not None and (folder := _common_folder()):
            left = self._take_files(folder, form, kind)
        if left is not None:
            reports.say(text + _LAST_COPY * (not left and job.rank_and_size()[1] > _COPIES))
        return left is not None

    def _take_beacon(self, name: str) -> bool:
        try:
            beacon = beacons.claim(name)
        except OSError:
            return True
        return bool(beacon and self.enter_context(beacon))

    def _take_files(self, folder: Path, form: str, kind: str) -> int | None:
        """In a thread, since a file system that hangs may be the very cause of the failure."""
        outcome: list[int | None] = [_COPIES]

        def take() -> None:
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                outcome[0] = _take(form, kind, lambda name: self._take_file(folder / name))

        thread = threading.Thread(target=take, name="mpicoll-quota", daemon=True)
        with contextlib.suppress(RuntimeError):  # an exiting interpreter starts no thread
            if not sys.is_finalizing():
                thread.start()
                thread.join(_FILE_SYSTEM_SECONDS)
                return outcome[0]
        take()
        return outcome[0]

    def _take_file(self, path: Path) -> bool:
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            return path.stat().st_mtime < _imported_at  # an earlier job had the same name
        self.callback(_remove, path)
        return True


def _common_folder() -> Path | None:
    folder = None if job.is_on_one_node(job.rank_and_size()[1]) else job.folder()
    return folder / "printed" if folder else None


def _take(form: str, kind: str, take_ticket: Callable[[str], bool]) -> int | None:
    """How many more may print the same, or None if this rank may not."""
    left = _COPIES
    for text, count in ((form, _COPIES), (kind, _COPIES_OF_KIND)):
        digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()
        taken = next((n for n in range(count) if take_ticket(f"{digest}-{n}")), None)
        if taken is None:
            return None
        left = min(left, count - 1 - taken)
    return left


def _shared_stream(stream: TextIO) -> str:
    """A name for it, if it may lead to the job's output.

    A rank that is silenced, or has a log file of its own, must not use up the others' tickets.
    """
    try:
        descriptor = stream.fileno()
        mode = os.fstat(descriptor).st_mode
    except Exception:  # the program may have put anything there
        return type(stream).__name__
    is_shared = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or os.isatty(descriptor)
    return "launcher" if is_shared else ""


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
