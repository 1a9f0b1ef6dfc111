"""Every part and every case, in the order of a run.

Two modules are imported only when they are asked for:

- `cuda` has `CASES`, a sequence of Case, which replaces the list here under `--device cuda`.
  Its `hardware()` returns a dict that is added to the report's, and may raise Unavailable.
  All ranks call it once, before the first case.
- `torch_backend` has `CASE`, a Case of that name, which runs only when it is named.
"""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Sequence
from typing import Any

from mpicoll._bench import (
    fusion,
    gloo,
    half_precision,
    objects,
    overlap,
    simulation,
    splitting,
    sweeps,
)
from mpicoll._bench.case import Case
from mpicoll._bench.large_calls import LARGE_CALLS
from mpicoll._bench.nodes import NODES
from mpicoll._bench.part import Part
from mpicoll._bench.programs.timing import PROGRAMS
from mpicoll._bench.small.bound_calls import BOUND_CALLS
from mpicoll._bench.small.loops import SMALL_CALLS
from mpicoll._bench.small.plain_calls import PLAIN_CALLS

HEADLINE = (PLAIN_CALLS, BOUND_CALLS, LARGE_CALLS, PROGRAMS)
PARTS = (*HEADLINE, SMALL_CALLS)
_ON_CPU = (
    half_precision.FLOAT16,
    half_precision.BFLOAT16,
    overlap.OVERLAP,
    fusion.ALL_REDUCE,
    fusion.BATCH,
    fusion.ALL_GATHER,
    fusion.REDUCE_SCATTER,
    simulation.EXACT_SUM,
    simulation.TRANSPOSE,
    simulation.REDISTRIBUTE,
    simulation.EXCHANGE,
    simulation.HALO,
    objects.BROADCAST,
    splitting.SPLIT,
    gloo.GLOO,  # last, so that PyTorch's threads disturb no other case
)

#: The sweeps repeat `large_calls` at any size, so like `torch_backend` they run only when named.
CPU_NAMES = (*(case.name for case in (*sweeps.CASES, *_ON_CPU)), "torch_backend")
PART_NAMES = tuple(part.name for part in PARTS)


def expanded(names: Sequence[str]) -> list[str]:
    """With the headline parts in place of "headline"."""
    headline = [part.name for part in HEADLINE]
    return [found for name in names for found in (headline if name == "headline" else [name])]


def select_parts(device: str, names: Sequence[str] | None) -> list[Part]:
    """The parts that are named, whole or as "part.member", or else all that the device has."""
    if device != "cpu":
        return []
    chosen = (_narrowed(part, names or PART_NAMES) for part in (*PARTS, NODES))  # if named
    return [part for part in chosen if part.members]


def _narrowed(part: Part, names: Sequence[str]) -> Part:
    prefix = f"{part.name}."
    named = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    for member in named:
        if member not in part.members:
            raise ValueError(
                f"--cases: {prefix + member!r} is unknown; "
                f"after {prefix!r} choose from {', '.join(part.members)}"
            )
    if part.name in names:
        return part
    return dataclasses.replace(part, members=tuple(m for m in part.members if m in named))


def select(device: str, names: Sequence[str] | None) -> list[Case]:
    """The named cases, or the device's usual ones."""
    usual = {case.name: case for case in (_ON_CPU if device == "cpu" else _load(device).CASES)}
    known = CPU_NAMES if device == "cpu" else tuple(usual)
    parts = (*PART_NAMES, NODES.name) if device == "cpu" else ()
    for name in names or ():
        if name not in known and name.partition(".")[0] not in parts:
            choices = ", ".join((*known, *parts))
            raise ValueError(f"--cases: {name!r} is unknown; choose from {choices}")
    loaded = {case.name: case for case in sweeps.CASES} | usual
    return [loaded.get(name) or _load(name).CASE for name in known if name in (names or usual)]


def device_hardware(device: str) -> dict[str, Any]:
    return {} if device == "cpu" else dict(_load(device).hardware())


def _load(name: str) -> Any:
    return importlib.import_module(f"mpicoll._bench.{name}")
