"""Every headline part and every case, in the order of a run.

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

from mpicoll._bench import fusion, gloo, movements, objects, overlap, reductions, simulation
from mpicoll._bench.case import Case
from mpicoll._bench.nodes import NODES
from mpicoll._bench.part import Part
from mpicoll._bench.programs.timing import PROGRAMS
from mpicoll._bench.small.loops import SMALL_CALLS

PARTS = (SMALL_CALLS, PROGRAMS)
_ON_CPU = (
    reductions.ALL_REDUCE,
    reductions.REDUCE_SCATTER,
    movements.ALL_GATHER,
    movements.ALL_TO_ALL,
    movements.BROADCAST,
    movements.PERMUTE,
    *movements.WITHOUT_COPIES,
    reductions.PREMUL_SUM,
    reductions.FLOAT16,
    reductions.BFLOAT16,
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
    gloo.GLOO,  # last, so that PyTorch's threads disturb no other case
)
_ON_REQUEST = ("torch_backend",)

CPU_NAMES = (*(case.name for case in _ON_CPU), *_ON_REQUEST)
PART_NAMES = tuple(part.name for part in PARTS)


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
    return [usual.get(name) or _load(name).CASE for name in known if name in (names or usual)]


def device_hardware(device: str) -> dict[str, Any]:
    return {} if device == "cpu" else dict(_load(device).hardware())


def _load(name: str) -> Any:
    return importlib.import_module(f"mpicoll._bench.{name}")
