"""Compiling a small call into loops, timing those, and checking the results."""

from __future__ import annotations

import ast
import inspect
import itertools
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import mpicoll
from mpicoll._bench import harness, part
from mpicoll._bench.case import Contender, Settings, Trial
from mpicoll._bench.part import BASELINE, Effort, Part
from mpicoll._bench.results import Record
from mpicoll._bench.small.calls import CALLS, Call
from mpicoll._bench.small.inputs import namespace

LOOP_LENGTH = 250
_TAKE_NO_CONFIG = ("batch", "wait_tensors")


def compile_loop(statement: str, names: dict[str, Any], yielding: bool = False) -> Callable:
    """A function that runs `statement` for each of its items. It gives the last `out`, or each."""
    body = _source(statement) + "\nyield out" * yielding
    lines = ("def loop(items):", " for item in items:", textwrap.indent(body, "  "), " return out")
    tree = ast.parse("\n".join(lines))
    if names["config"]:
        _pass_config(tree)
    defined: dict[str, Callable] = {}
    exec(compile(ast.fix_missing_locations(tree), "<small call>", "exec"), names, defined)
    return defined["loop"]


def _set_up(call: Call, names: dict[str, Any]) -> dict[str, Any]:
    """Each contender gets arrays of its own, or their results could not differ."""
    own = dict(names)
    exec(_source(call.setup), own)
    return own


def _source(statement: str) -> str:
    return inspect.cleandoc(statement).strip()


def _pass_config(tree: ast.AST) -> None:
    """Only a run whose flags need a Config pays for the keyword."""
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.Call)
            and isinstance(node.func, ast.Name)
            and node.func.id in mpicoll.__all__
            and node.func.id not in _TAKE_NO_CONFIG
            and all(keyword.arg != "config" for keyword in node.keywords)
        ):
            node.keywords.append(ast.keyword("config", ast.Name("config", ast.Load())))


def same(got: Any, wanted: Any) -> bool:
    if isinstance(wanted, tuple | list):
        return len(got) == len(wanted) and all(map(same, got, wanted))
    if not isinstance(wanted, np.ndarray):
        return type(got) is type(wanted) and bool(got == wanted)
    return (
        type(got) is np.ndarray
        and got.shape == wanted.shape
        # MINLOC's index is a C int, and widening it would only slow the baseline.
        and (got.dtype == wanted.dtype or got.dtype.kind == wanted.dtype.kind == "i")
        and np.array_equal(got, wanted)
    )


class Loop:
    """One contender. Each of its loops takes up the feed where the last one left off."""

    def __init__(self, statement: str, names: dict[str, Any], feed: str, length: int) -> None:
        self._run, self._feed = compile_loop(statement, names), itertools.cycle(names[feed])
        self._length = length
        self._items: list[Any] = []

    def refill(self, version: int) -> None:
        self._items = list(itertools.islice(self._feed, self._length))

    def run(self) -> None:
        self._run(self._items)


def wrong_here(call: Call, names: dict[str, Any], length: int) -> set[str]:
    """The contenders whose results, call by call, differ from the baseline's on this rank."""
    # The end of the feed, so that the timed loops begin with lengths that are new.
    items = (names[call.feed] * length)[-length:]
    loops = {
        name: compile_loop(statement, _set_up(call, names), yielding=True)(items)
        for name, statement in call.statements.items()
    }
    wrong = set()
    for _ in items:  # in step, since a baseline's next call overwrites its result
        results = {name: next(loop) for name, loop in loops.items()}
        wrong |= {n for n, got in results.items() if not same(got, results[BASELINE])}
    return wrong


def _measure(name: str, settings: Settings, effort: Effort) -> Iterator[Record]:
    call, names = CALLS[name], namespace(settings.config, 0)
    length = part.CROWDED_LOOP_LENGTH if effort.crowded else LOOP_LENGTH
    wrong = wrong_here(call, names, length)
    contenders = []
    for contender, statement in call.statements.items():
        loop = Loop(statement, _set_up(call, names), call.feed, length)
        contenders.append(Contender(contender, loop.run, loop.refill))
    trial = Trial(contenders, rewrite=int, is_right=lambda result, version: True)
    measured = harness.measure(trial, effort.seconds, longest_turn=1)
    wrong |= wrong_here(call, namespace(settings.config, 1), length)  # a stale result would show
    measured = measured._replace(wrong=harness.on_any_rank(wrong))
    code = {contender: _source(statement) for contender, statement in call.statements.items()}
    details = {"code": code, "setup": _source(call.setup)}
    yield part.row(name, name, measured, length, in_mean=call.in_mean, details=details)


SMALL_CALLS = Part(
    "small_calls",
    "every kind of call into a new result, against mpi4py on reused buffers",
    tuple(CALLS),
    _measure,
)
