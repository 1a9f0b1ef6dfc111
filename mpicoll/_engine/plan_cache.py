"""The plans that `kernels.keys` searches: a tuple of them for each bucket."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from mpicoll import _tuning
from mpicoll._engine.plan import Plan
from mpicoll._native.records import runtime

Planned = TypeVar("Planned")

_added = 0
_of_front_ends: dict[Hashable, Any] = {}


def variants(key: bytes) -> list[Plan]:
    """The plans of calls that differ from this one only in their lengths."""
    return [plan for plan in runtime.plans[_bucket(key)] if plan.key == key]


def add(key: bytes, plan: Plan) -> None:
    _make_room()
    plan.key, bucket = key, runtime.plans[_bucket(key)]
    runtime.plans[_bucket(key)] = (*bucket[1 - _tuning.MAX_VARIANTS :], plan)


def remembered(key: Hashable, make: Callable[[], Planned]) -> Planned:
    """For what goes with plans, and is forgotten with them."""
    if (planned := _of_front_ends.get(key)) is None:
        _make_room()
        planned = _of_front_ends[key] = make()
    return planned


def forget(is_stale: Callable[[Plan], bool]) -> None:
    for index in itertools.compress(itertools.count(), runtime.plans):
        runtime.plans[index] = tuple(itertools.filterfalse(is_stale, runtime.plans[index]))


def clear() -> None:
    global _added
    runtime.plans[:], _added = [()] * len(runtime.plans), 0
    _of_front_ends.clear()


def _make_room() -> None:
    global _added
    if _added >= _tuning.MAX_PLANS:
        clear()
    _added += 1


def _bucket(key: bytes) -> int:
    return memoryview(key).cast("q")[0]
