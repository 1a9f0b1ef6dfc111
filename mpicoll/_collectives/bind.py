"""Binding a collective to its arrays."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Concatenate, ParamSpec, overload

import numpy as np

from mpicoll._arrays.lazy import AsyncCollectiveTensor, wait_tensor, wait_tensors
from mpicoll._calls.bound import BoundCall, Repeated
from mpicoll._calls.collective import by_name
from mpicoll._calls.entry import Binding
from mpicoll._collectives.barrier import barrier, plan_barrier
from mpicoll._hints import ArrayOfAnyDtype, ArrayT

#: The parameters of the bound function, apart from its input.
Rest = ParamSpec("Rest")


@overload
def bind(
    function: Callable[Concatenate[Any, Rest], AsyncCollectiveTensor],
    input: ArrayOfAnyDtype[ArrayT],
    /,
    *args: Rest.args,
    **kwargs: Rest.kwargs,
) -> BoundCall[ArrayT]: ...
@overload
def bind(
    function: Callable[Concatenate[Any, Rest], list[Any]],
    input: Sequence[ArrayOfAnyDtype[ArrayT]],
    /,
    *args: Rest.args,
    **kwargs: Rest.kwargs,
) -> BoundCall[list[ArrayT]]: ...
# With `Any` for `ndarray`, any overload for tensors would fit this one if PyTorch is missing.
@overload
def bind(
    function: Callable[Concatenate[np.ndarray, Rest], tuple[Any, Any]],
    input: ArrayOfAnyDtype[ArrayT],
    /,
    *args: Rest.args,
    **kwargs: Rest.kwargs,
) -> BoundCall[tuple[ArrayT, ArrayT]]: ...
@overload
def bind(
    function: Callable[Rest, None], /, *args: Rest.args, **kwargs: Rest.kwargs
) -> BoundCall[None]: ...
def bind(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> BoundCall:
    """Check and plan a call once, so that a time loop can start it many times at little cost.

    The call is tied to the arrays that you pass here, and each start sends what they hold at that
    moment. A program that swaps two buffers therefore binds a call for each.

    Parameters
    ----------
    function : callable
        `barrier`, or any collective that takes `out`.
    *args
        The arguments of `function`. The input must be an array, since a number could not change.
    **kwargs
        Its keyword arguments, such as `out`.

    Returns
    -------
    BoundCall
        Calling it runs the collective, also inside `numba.njit`.

    Raises
    ------
    TypeError
        If `function` cannot be bound, or the input is a number. Bad arguments raise what they would
        raise in `function` itself.

    Notes
    -----
    Binding sends nothing. If it is the first use of a group, however, it makes that group, and so
    waits for the other members.

    The other ranks may make the same call without binding it, as long as they do so outside
    `batch`. A bound call never joins a batch.

    Some calls are made anew at each start, and so are no faster than a plain call. These are calls
    on PyTorch tensors, on nested lists or on arrays in another byte order, calls with an array as a
    factor or as `fill`, and coalesced reductions or gathers of several dtypes.

    Examples
    --------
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
    container = type(planned) if isinstance(planned, list | tuple) else None
    if out is not None:
        result = wait_tensor(out)
    else:
        result = container(wait_tensors(planned)) if container else wait_tensor(planned)
    # A plan holds its fill as a number, whereas an array may hold another at each start.
    is_fill_fixed = np.isscalar(fill := kwargs.get("fill", 0)) or isinstance(fill, tuple)
    if binding.operation and is_fill_fixed:
        operation = binding.operation
        arrays = [*operation.inputs, *(() if out is None else operation.outputs)]
        return BoundCall(name, result, out is not None, operation, arrays + _owners(arrays))
    again = functools.partial(Repeated, functools.partial(function, *args, **kwargs))
    return BoundCall(name, result, out is not None, again, _owners([*args, *kwargs.values()]))


def _owners(arguments: Iterable[Any]) -> list[np.ndarray]:
    """The arrays that own the memory of those views that are arguments, or are listed in one."""
    owners = []
    for argument in arguments:
        for value in argument if isinstance(argument, list | tuple) else [argument]:
            base = value.base if isinstance(value, np.ndarray) else None
            while base is not None and not (isinstance(base, np.ndarray) and base.flags.owndata):
                base = getattr(base, "base", None)
            if base is not None:
                owners.append(base)
    return owners
