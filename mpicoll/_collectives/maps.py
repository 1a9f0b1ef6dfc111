"""What IndexMap and BoxMap have in common."""

from __future__ import annotations

import functools
import weakref

from mpicoll._calls.collective import Shared
from mpicoll._engine import plan_cache
from mpicoll._engine.plan import Plan
from mpicoll._groups.process_group import ProcessGroup


def next_number(group: ProcessGroup) -> int:
    """All ranks count a group's maps alike, so a call can tell that they pass the same one."""
    group._channel.maps_made += 1
    return group._channel.maps_made


def forget_plans_with(owner: object, routes: Shared) -> None:
    """Once the map `owner` is dropped, no cached plan may keep its routes alive."""
    weakref.finalize(owner, plan_cache.forget, functools.partial(_uses, routes)).atexit = False


def _uses(routes: Shared, plan: Plan) -> bool:
    return any(argument is routes for argument in plan.notes.parts[0].arguments)
