"""Binding a collective to its arrays."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from mpicoll._arrays.lazy import wait_tensor, wait_tensors
from mpicoll._calls.bound import BoundCall, Repeated
from mpicoll._calls.collective import by_name
from mpicoll._calls.entry import Binding
from mpicoll._collectives.barrier import barrier, plan_barrier


def bind(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> BoundCall:
    """Check and plan `function(*args, **kwargs)`, and send nothing.

    `function` is `barrier`, or any collective that takes `out`. The arrays are fixed, and each
    start captures what they hold then.

    >>> u = np.arange(4) + 10 * rank
    >>> ring = init_device_mesh("cpu", (2,), periodic=True)
    >>> update_ghosts = bind(halo_exchange, u[1:-1], 1, ring, out=u)
    >>> update_ghosts().tolist()  # on rank 0
    [12, 1, 2, 11]
    """
    name = getattr(function, "__name__", type(function).__name__)
    is_ours = inspect.isfunction(function) and name.removesuffix("_coalesced") in by_name
    if not is_ours or (function is not barrier and "out" not in (function.__kwdefaults__ or ())):
        raise TypeError(
            f"bind: function={name} must be barrier or a collective that takes out=; "
            "pass the function itself, and then its arguments"
        )
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"bind: the arguments do not fit {name}: {error}") from None
    binding = Binding(out := kwargs.get("out"))
    planning: Any = plan_barrier if function is barrier else function
    planned = planning(*args, **kwargs | {"out": binding})
    is_list = isinstance(planned, list | tuple)
    arrays = wait_tensors(planned if is_list else [planned])
    result = type(planned)(arrays) if is_list else arrays[0]
    if out is not None:
        result = wait_tensor(out)
    call = functools.partial(function, *args, **kwargs)
    again = functools.partial(Repeated, call, arrays if out is None else ())
    return BoundCall(name, result, out is not None, binding.operation or binding.restart or again)
