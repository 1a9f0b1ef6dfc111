"""A call that is planned once, and started many times. `kernels.bound` holds its methods."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from mpicoll._calls.batch import outside_batch, wait_for_dropped
from mpicoll._config import check_timeout
from mpicoll._engine.operation import Operation
from mpicoll._errors import CollectiveError
from mpicoll._native import capi
from mpicoll._native.loader import load
from mpicoll._native.records import BoundRecord, runtime


class BoundCall(BoundRecord):
    """A collective with fixed arrays, from `bind`. Its three uses also work inside `numba.njit`.

    `call.start()` captures what the inputs hold and starts it. `call.wait()` waits, and returns
    `out`. `call()` does both.

    >>> local = np.zeros(1)
    >>> total = bind(all_reduce, local, "sum", WORLD)
    >>> local[0] = 1.5
    >>> total.start()
    >>> total.wait()
    array([3.])
    """

    __module__ = "mpicoll"
    __slots__ = ("__weakref__", "_for_numba", "_has_out", "_name", "_ordered")
    _for_numba: tuple[Any, Any]  # its type there, and its result

    if TYPE_CHECKING:

        def start(self) -> None: ...
        def __call__(self) -> Any: ...
        def _wait(self, timeout: float | None, /) -> Any: ...

    def __init__(
        self, _name: str, _result: Any, _has_out: bool, _way: Operation | Callable[[], Any]
    ) -> None:
        _load_methods()
        self._name, self._result, self._has_out = _name, _result, _has_out
        self._ordered: Any = None  # the latest start, if only a stream has waited for it
        if isinstance(_way, Operation):
            self._template = _way
        else:
            self._restart = _way

    def wait(self, timeout: float | None = None, *, stream: Any = None) -> Any:
        """Wait, and return `out`, or else the bound call's own array.

        With device arrays, `stream` is as for a lazy result.
        """
        if timeout is not None:
            check_timeout("wait", timeout)
        if stream is not None and (latest := self._pending or self._ordered):
            if not hasattr(latest, "order"):
                raise TypeError("wait: stream= is for device arrays; leave it out")
            latest.order(stream, timeout)
            self._ordered, self._has_result = latest, True
            del self._pending  # which the kernels tell from None
        elif self._ordered:
            self._ordered.wait(timeout)
            self._ordered = None
        return self._wait(timeout)

    def __del__(self) -> None:
        if self._pending is not None and self._has_out:
            wait_for_dropped(self._pending)

    def __repr__(self) -> str:
        return f"BoundCall({self._name}{', pending' * (self._pending is not None)})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("a BoundCall cannot be copied or pickled; call bind again")


class Repeated:
    """One start of a call whose inputs need converting, and which is therefore made anew."""

    def __init__(self, call: Callable[[], Any], own: Sequence[Any]) -> None:
        with outside_batch():
            results = call()
        self._results = results if isinstance(results, list | tuple) else [results]
        self._own = own

    def wait(self, timeout: float | None = None, /) -> None:
        values = [result.wait(timeout) for result in self._results]
        for own, value in zip(self._own, values, strict=False):
            own[...] = value


def _refuse(call: BoundCall, has_arguments: bool = False) -> None:
    name = f"the bound {call._name}"
    if has_arguments:
        raise TypeError(f"{name} takes no arguments; write to its arrays, or call bind again")
    if call._pending is not None:
        raise CollectiveError(f"{name} is still pending; call wait() before starting it again")
    raise CollectiveError(f"{name} has no result to wait for; call start() first")


@functools.cache
def _load_methods() -> None:
    runtime.use_bound_call = load("bound.use").address
    for name, kernel in (("start", "start"), ("__call__", "call"), ("_wait", "wait")):
        capi.add_method(BoundCall, name, load(f"bound.{kernel}").address)


runtime.refuse_bound_call, runtime.wait_name = _refuse, "wait"
