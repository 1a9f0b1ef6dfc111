"""Small files beside the call histories, through which nodes reach each other without MPI.

A rank that is blocked in the program's own MPI call hears nothing through MPI, and `diagnose` is
no rank at all. A folder that is missing or not shared is no error here: nothing then arrives.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

#: In the folder above the jobs' own: every job there is asked for its histories.
REQUEST = "request.json"
#: In a job's folder: a Failure, the states of one node's ranks, and the ranks that have left one.
FAILURE, STATES, DEPARTED = "ending/failure.json", "ending/states-*.json", "ending/left-*.json"

#: Notes are renewed while they hold. An older one may be that of an earlier job with this name.
_FRESH_SECONDS = 120


def post(path: Path, content: Any) -> None:
    """Raises OSError. A reader sees the whole of the old note or the whole of the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.urandom(8).hex()}")
    draft.write_text(json.dumps([time.time(), content]))
    draft.replace(path)


def read(path: Path) -> tuple[float, Any] | None:
    """When it was posted, and its content."""
    try:
        # Opening the folder makes an NFS client forget that the file was missing.
        os.close(os.open(path.parent, os.O_RDONLY))
        posted, content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return posted, content


def read_all(folder: Path, pattern: str) -> Iterator[Any]:
    with contextlib.suppress(OSError):
        for note in map(read, folder.glob(pattern)):
            if note and abs(time.time() - note[0]) < _FRESH_SECONDS:
                yield note[1]
