"""The file in which a rank leaves its recent calls. docs/troubleshooting.md describes it.

Ranks are world ranks throughout. Fields may be added; any other change needs a new VERSION.
"""

from __future__ import annotations

import functools
import json
import re
import typing
from pathlib import Path
from typing import Any, Literal, TypedDict

from mpicoll._model.quoting import shown

VERSION = 1
PATTERN = "rank-*.json"
_MOST_RANKS = 2**24
_LATEST_TIME = 2**37  # in the year 6325
_RANKS = re.compile(r"-?[0-9]{1,8}(-[0-9]{1,8})?(,-?[0-9]{1,8}(-[0-9]{1,8})?)*")

Reason = Literal["timeout", "error", "request", "signal", "peer"]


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
    leaving: str  # how, if the rank has begun its exit, or else the exception that it is handling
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
    try:
        history: History = json.loads(path.read_bytes())
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(history, dict) or "version" not in history:
        raise ValueError("it is no call history")
    if history["version"] != VERSION:
        version = shown(history["version"])
        raise ValueError(f"it has version {version}; use the mpicoll that wrote it")
    _check_form("", history, History)
    _check_numbers(history)
    return history


_fields_of = functools.cache(typing.get_type_hints)


def _check_form(name: str, value: Any, form: Any) -> None:
    if typing.is_typeddict(form):
        _require(name, type(value) is dict)
        for field, inner in _fields_of(form).items():
            if field not in value:
                raise ValueError(f"it lacks the field {field!r}")
            _check_form(field, value[field], inner)
    elif form in (int, float, str, bool):
        _require(name, type(value) is form or (form is float and type(value) is int))
    elif typing.get_origin(form) is list:
        _require(name, type(value) is list)
        for entry in value:
            _check_form(name, entry, *typing.get_args(form))
    else:  # a later mpicoll may know more reasons
        _require(name, type(value) is str)


def _check_numbers(history: History) -> None:
    size = history["world_size"]
    _require("world_size", 0 < size <= _MOST_RANKS)
    _require("rank", 0 <= history["rank"] < size)
    _require("time", 0 <= history["time"] < _LATEST_TIME)
    for group in history["groups"]:
        _require("ranks", _RANKS.fullmatch(group["ranks"]))
        runs = _runs(group["ranks"])
        _require("ranks", sum(map(len, runs)) <= _MOST_RANKS)
        for call in group["calls"]:
            _require("balance", re.fullmatch("-?[0-9a-f]{1,16}", call["balance"]))


def _require(name: str, holds: object) -> None:
    if not holds:
        raise ValueError(f"its field {name!r} is damaged")


def _runs(text: str) -> list[range]:
    """A rank of another world, as after MPI_Comm_spawn, is negative and is left out."""
    runs = (run.split("-") for run in text.split(",") if not run.startswith("-"))
    return [range(int(run[0]), int(run[-1]) + 1) for run in runs]


def parse_ranks(text: str) -> list[int]:
    return [rank for run in _runs(text) for rank in run]
