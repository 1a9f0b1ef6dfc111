"""`python -m mpicoll diagnose`: compare the call histories of a job's ranks."""

from __future__ import annotations

import argparse
import functools
import io
import operator
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mpicoll._diagnosis import board, history_file, job
from mpicoll._diagnosis.history_file import Call, History
from mpicoll._diagnosis.rank_lists import name_world_ranks

_MOST_VARIANTS = 12  # in one listing; a job may have thousands of ranks
_CANNOT_READ = 2
#: Once some ranks have answered, the others get this long after the latest answer.
_STRAGGLER_SECONDS = 5.0
_NAP_SECONDS = 0.2

Calls = Mapping[int, Call]  # one call of a group, by world rank


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        metavar="DIR",
        nargs="?",
        type=lambda text: Path(text).expanduser(),
        help="a job's folder of rank-N.json files, or the folder above it, for its latest job "
        "(default: MPICOLL_HISTORY_DIR, or ./mpicoll-history)",
    )
    parser.add_argument(
        "--ask",
        action="store_true",
        help="first ask the running jobs that use the folder to write their histories",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=30.0,
        metavar="SECONDS",
        help="how long to wait for their answer (default: %(default)g)",
    )


def run(options: argparse.Namespace) -> int:
    if not (folder := options.folder or job.history_root()):
        return _refuse("MPICOLL_HISTORY_DIR turns the history off; unset it, or name a folder")
    try:
        if options.ask and not _ask(folder, options.timeout):
            return _refuse(
                f"no job that uses {folder} answered within {options.timeout:g} s; run this in the "
                "job's working directory, or name its MPICOLL_HISTORY_DIR"
            )
    except OSError as error:
        return _refuse(f"the request cannot be written: {error}")
    if not (histories := _read(folder)):
        return _refuse(
            f"{folder} holds no call history; a job writes it on a timeout or an error, and a "
            "running one if you add --ask"
        )
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may lack a letter of a tag or a path
        sys.stdout.reconfigure(errors="backslashreplace")
    print("\n\n".join(report(histories)))
    return 0


def _refuse(reason: str) -> int:
    print(f"diagnose: {reason}", file=sys.stderr)
    return _CANNOT_READ


def _ask(folder: Path, timeout: float) -> bool:
    """Whether any rank has answered. One in a call that holds the GIL answers after it."""
    is_of_one_job = any(folder.glob(history_file.PATTERN))
    pattern = history_file.PATTERN if is_of_one_job else f"*/{history_file.PATTERN}"
    request = (folder.absolute().parent if is_of_one_job else folder) / board.REQUEST
    old = {path: path.stat().st_mtime_ns for path in folder.glob(pattern)}
    deadline, answers = time.monotonic() + timeout, 0
    board.post(request, None)
    try:
        while time.monotonic() < deadline:
            time.sleep(_NAP_SECONDS)
            new = [x for x in folder.glob(pattern) if x.stat().st_mtime_ns != old.get(x)]
            if len(new) > answers:
                deadline, answers = time.monotonic() + _STRAGGLER_SECONDS, len(new)
                if answers >= history_file.load(new[0])["world_size"]:
                    break
    finally:
        request.unlink(missing_ok=True)
    return answers > 0


def _read(folder: Path) -> dict[int, History]:
    paths = list(folder.glob(history_file.PATTERN))
    if not paths and (nested := list(folder.glob(f"*/{history_file.PATTERN}"))):
        latest = max(nested, key=lambda path: path.lstat().st_mtime).parent
        paths = [path for path in nested if path.parent == latest]
    histories = []
    for path in sorted(paths):
        try:
            histories.append(history_file.load(path))
        except (OSError, ValueError) as error:
            print(f"diagnose: skipping {path}: {error}", file=sys.stderr)
    histories.sort(key=lambda history: history["rank"])
    newest = max(histories, key=lambda history: history["time"], default=None)
    return {h["rank"]: h for h in histories if newest and h["job"] == newest["job"]}


def report(histories: Mapping[int, History]) -> Iterator[str]:
    """Paragraphs, the likeliest cause first."""
    last = max(histories.values(), key=lambda history: history["time"])
    written = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(last["time"]))
    yield f"Job {last['job']}: {len(histories)} of {last['world_size']} ranks wrote, by {written}."
    groups = _groups(histories)
    findings = [text for group in groups for text in group.divergence()]
    findings += [text for group in groups for text in group.stragglers()]
    findings += _awaited(histories) if not findings else []
    yield from findings or ["The recorded calls agree, and none is known to lack a rank."]
    states = {rank: _state(history) for rank, history in histories.items()}
    yield _listing("What the ranks were doing:", states)
    if silent := [rank for rank in range(last["world_size"]) if rank not in histories]:
        yield (
            f"No history from {name_world_ranks(silent)}. Such a rank had not used mpicoll yet, "
            "had exited, was killed outside a wait, or was not asked or not able to write."
        )


@dataclass
class _Group:
    name: str
    members: list[int]
    #: By world rank, for the members that wrote a history.
    started: dict[int, int]
    calls: dict[int, dict[int, Call]] = field(default_factory=lambda: defaultdict(dict))
    #: Members that wrote none, but that a waiting rank saw to be missing.
    seen_missing: set[int] = field(default_factory=set)

    def divergence(self) -> Iterator[str]:
        shared = [number for number in sorted(self.calls) if len(self.calls[number]) > 1]
        clash = next((number for number in shared if self._clashes(self.calls[number])), None)
        if clash is None and self._first_stuck() is None:
            return
        if clash is not None:
            yield self._compare(
                f"The ranks diverged at call {clash} of group {self.name!r}:", clash
            )
        # A skipped call is matched with the next one, and goes unnoticed while they look alike.
        before = [number for number in shared if clash is None or number < clash]
        if (drift := self._first_drift(before)) is not None:
            yield self._compare(
                f"The ranks may have been out of step since call {drift} of group "
                f"{self.name!r}, which matched but has different call sites:",
                drift,
            )

    def stragglers(self) -> Iterator[str]:
        if (stuck := self._first_stuck()) is None:
            return
        behind = [rank for rank, started in self.started.items() if started <= stuck]
        if missing := sorted({*behind, *self.seen_missing}):
            title = (
                f"Missing from call {stuck} of group {self.name!r}: {name_world_ranks(missing)}."
            )
        else:
            silent = name_world_ranks(r for r in self.members if r not in self.started)
            title = f"Call {stuck} of group {self.name!r} is unfinished. Suspect {silent}."
        yield self._compare(f"{title} It was started by:", stuck)

    def _first_stuck(self) -> int | None:
        """The first unfinished call that some member has not started, or may not have."""
        has_silent_members = len(self.started) < len(self.members)
        everyone_started = min(self.started.values())
        unfinished = [
            number
            for number, calls in sorted(self.calls.items())
            if not all(call["finished"] for call in calls.values())
        ]
        certain = [number for number in unfinished if number >= everyone_started]
        possible = [n for n in unfinished if not any(c["finished"] for c in self.calls[n].values())]
        return next(iter(certain or (possible if has_silent_members else ())), None)

    def _clashes(self, calls: Calls) -> bool:
        if _differ(calls, lambda call: (call["signature"], call["transport"], call["tag"])):
            return True
        balances = (int(call["balance"], 16) for call in calls.values())
        return len(calls) == len(self.members) and functools.reduce(operator.xor, balances) != 0

    def _first_drift(self, numbers: list[int]) -> int | None:
        # Ranks often make one call from different lines, so only a difference that lasts counts.
        first = None
        for number in reversed(numbers):
            if not _differ(self.calls[number], operator.itemgetter("site")):
                break
            first = number
        return first

    def _compare(self, title: str, number: int) -> str:
        calls = self.calls[number]
        shows_transport = _differ(calls, operator.itemgetter("transport"))
        return _listing(title, {r: _describe(call, shows_transport) for r, call in calls.items()})


def _groups(histories: Mapping[int, History]) -> list[_Group]:
    groups: dict[tuple[str, str], _Group] = {}
    for rank, history in histories.items():
        for own in history["groups"]:
            if (key := (own["name"], own["ranks"])) not in groups:
                members = history_file.parse_ranks(own["ranks"])
                started = {member: 0 for member in members if member in histories}
                groups[key] = _Group(own["name"], members, started)
            group = groups[key]
            group.started[rank] = own["started"]
            for call in own["calls"]:
                group.calls[call["sequence"]][rank] = call
            group.seen_missing.update(r for r in own["not_arrived"] if r not in histories)
    return list(groups.values())


def _awaited(histories: Mapping[int, History]) -> list[str]:
    """For waits that belong to no call, such as making a group."""
    missing: dict[str, set[int]] = defaultdict(set)
    for history in histories.values():
        for wait in history["waits"]:
            missing[wait["subject"].rstrip(",")].update(wait["not_arrived"])
    return [
        f"Missing from {subject}: {name_world_ranks(sorted(ranks))}."
        for subject, ranks in missing.items()
        if ranks
    ]


def _differ(calls: Calls, aspect: Callable[[Call], object]) -> bool:
    return len({aspect(call) for call in calls.values()}) > 1


def _describe(call: Call, shows_transport: bool) -> str:
    transport = f" on {call['transport']}" if shows_transport else ""
    tag = f", tag {call['tag']!r}," if call["tag"] else ""
    return f"{call['call']}{transport}{tag} at {call['site']}"


def _state(history: History) -> str:
    place = f"\n    at {history['stack'][-1]}" if history["stack"] else ""
    if history["error"]:
        headline = history["error"].partition("\n")[0]
        return f"failed with {headline}{place}"
    if history["leaving"]:
        return history["leaving"] + place
    if waits := [wait["subject"].rstrip(",") for wait in history["waits"]]:
        return f"waiting for {' and '.join(waits)}{place}"
    return f"running, or blocked outside mpicoll, on {history['host']}{place}"


def _listing(title: str, texts: Mapping[int, str]) -> str:
    """Ranks with equal texts share a line. The odd ones out come first."""
    ranks_by_text: dict[str, list[int]] = defaultdict(list)
    for rank, text in texts.items():
        ranks_by_text[text].append(rank)
    variants = sorted(ranks_by_text.items(), key=lambda variant: len(variant[1]))
    lines = [f"{name_world_ranks(ranks)}: {text}" for text, ranks in variants[:_MOST_VARIANTS]]
    others: Iterable[int] = (rank for _, ranks in variants[_MOST_VARIANTS:] for rank in ranks)
    if rest := sorted(others):
        lines.append(f"{name_world_ranks(rest)}: see their files")
    return "\n  ".join((title, *lines))
