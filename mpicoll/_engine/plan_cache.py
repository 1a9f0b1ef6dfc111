"""The plans that `kernels.keys` searches: a tuple of them for each bucket."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from mpicoll import _tuning
from mpicoll._engine.channel import Channel
from mpicoll._engine.plan import Plan
from mpicoll._engine.summaries import summarise_history, summarise_latest
from mpicoll._native.records import runtime

Planned = TypeVar("Planned")

#: Beside its table, a plan keeps its pattern and steps as Python objects. These are estimates.
_BYTES_PER_TABLE_BYTE, _BYTES_PER_ARRAY, _BYTES_PER_VALUE = 4, 1024, 200

_added = _bytes = 0
#: The estimated bytes of each plan in the cache, the oldest first.
_sizes: dict[Plan, int] = {}
#: Those that have left it, and that a call history may still refer to.
_evicted: weakref.WeakSet[Plan] = weakref.WeakSet()
_lock = threading.RLock()  # a finaliser may forget plans at any time
_of_front_ends: dict[Hashable, Any] = {}


def _renew_lock() -> None:
    """A forked child lacks the thread that may have held it."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def variants(key: bytes) -> list[Plan]:
    """The plans of calls that differ from this one only in their lengths."""
    return [plan for plan in runtime.plans[_bucket(key)] if plan.key == key]


def add(key: bytes, plan: Plan) -> None:
    global _bytes
    limit = _tuning.PLAN_CACHE_BYTES + plan.channel.size * _tuning.PLAN_CACHE_BYTES_PER_RANK
    with _lock:
        _make_room()
        _evict(runtime.plans[_bucket(key)][: 1 - _tuning.MAX_VARIANTS])
        plan.key, _sizes[plan] = key, _bytes_of(plan)
        _bytes += _sizes[plan]
        plan.channel.plans[plan] = None
        runtime.plans[_bucket(key)] += (plan,)
        while _bytes > limit and len(_sizes) > _tuning.PLANS_ALWAYS_KEPT:
            _evict([next(iter(_sizes))])


def _bytes_of(plan: Plan) -> int:
    arrays = len(plan.pattern.inputs) + len(getattr(plan.notes, "singles", ()))
    own = _BYTES_PER_TABLE_BYTE * len(plan.table) + _BYTES_PER_VALUE * len(plan.formulas.values)
    return own + _BYTES_PER_ARRAY * arrays


def _evict(plans: Iterable[Plan]) -> None:
    channels = set()
    for plan in plans:
        _remove(plan)
        _evicted.add(plan)
        channels.add(plan.channel)
    for channel in channels:
        summarise_history(channel, _evicted)


def _remove(plan: Plan) -> None:
    global _bytes
    _bytes -= _sizes.pop(plan, 0)
    plan.channel.plans.pop(plan, None)
    index = _bucket(plan.key)
    runtime.plans[index] = tuple([x for x in runtime.plans[index] if x is not plan])


def remembered(key: Hashable, make: Callable[[], Planned]) -> Planned:
    """For what goes with plans, and is forgotten with them."""
    if (planned := _of_front_ends.get(key)) is None:
        _make_room()
        planned = _of_front_ends[key] = make()
    return planned


def forget(is_stale: Callable[[Plan], bool]) -> None:
    with _lock:
        _evict(filter(is_stale, list(_sizes)))


def forget_group(channel: Channel) -> None:
    """For one that has ended, and whose history will go with it."""
    with _lock:
        for plan in list(channel.plans):
            _remove(plan)


def let_go_of_group(channel: Channel) -> None:
    """Leave nothing here, or in the history of finished calls, that refers to the group."""
    with _lock:
        _evict(list(channel.plans))
        _of_front_ends.clear()
        summarise_history(channel, _evicted)
        summarise_latest(channel)


def clear() -> None:
    global _added
    with _lock:
        _evict(list(_sizes))
        _added = 0
        _of_front_ends.clear()


def _make_room() -> None:
    global _added
    if _added >= _tuning.MAX_PLANS:
        clear()
    _added += 1


def _bucket(key: bytes) -> int:
    return memoryview(key).cast("q")[0]
