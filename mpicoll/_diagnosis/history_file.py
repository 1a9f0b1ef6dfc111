"""The file in which a rank leaves its recent calls. docs/troubleshooting.md describes it.

Ranks are world ranks throughout. Fields may be added; any other change needs a new VERSION.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Literal, TypedDict

VERSION = 1
PATTERN = "rank-*.json"

Reason = Literal["timeout", "error", "signal", "peer"]


class Call(TypedDict):
    sequence: int
    call: str
    signature: str  # equal on all ranks, if their calls match
    balance: str  # hexadecimal; XORed over all ranks it gives 0, if their splits match
    transport: str
    tag: str
    site: str
    finished: bool


class Group(TypedDict):
    name: str
    ranks: str  # as "0-3,7"
    started: int
    not_arrived: list[int]  # at the first call that lacks a rank, as far as the window shows
    calls: list[Call]  # the latest, oldest first


class Wait(TypedDict):
    subject: str
    not_arrived: list[int]  # as far as this rank can see


class History(TypedDict):
    version: int
    job: str
    rank: int
    world_size: int
    host: str
    pid: int
    time: float
    reason: Reason
    error: str  # the one that ends the job, if it arose on this rank
    leaving: str  # how, if the rank has begun its exit
    stack: list[str]  # of the main thread or the error, innermost last, without mpicoll's frames
    waits: list[Wait]
    groups: list[Group]


def save(folder: Path, history: History) -> None:
    """The process may be killed at any moment, so the file appears whole or not at all."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / PATTERN.replace("*", str(history["rank"]))
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(history))
    partial.replace(path)


def load(path: Path) -> History:
    """Raises OSError, or ValueError with what is wrong."""
    history: History = json.loads(path.read_bytes())
    if not isinstance(history, dict) or "version" not in history:
        raise ValueError("it is no call history")
    if history["version"] != VERSION:
        raise ValueError(f"it has version {history['version']!r}; use the mpicoll that wrote it")
    if absent := History.__required_keys__ - history.keys():
        raise ValueError(f"it lacks the field {min(absent)!r}")
    return history


def parse_ranks(text: str) -> list[int]:
    runs = (run.split("-") for run in text.split(","))
    return [rank for run in runs for rank in range(int(run[0]), int(run[-1]) + 1)]
