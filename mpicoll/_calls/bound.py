"""A call that is planned once, and started many times. `kernels.bound` holds its methods."""

from __future__ import annotations

import functools
import itertools
import traceback
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, NoReturn

import numpy as np

from mpicoll._calls.batch import outside_batch, wait_for_dropped
from mpicoll._config import check_timeout
from mpicoll._engine.operation import Operation
from mpicoll._errors import CollectiveError
from mpicoll._hints import ResultT_co
from mpicoll._native import capi
from mpicoll._native.loader import load
from mpicoll._native.records import BoundRecord, runtime
from mpicoll._process import failure


class BoundCall(BoundRecord, Generic[ResultT_co]):
    """A collective that `bind` has planned, and that you can run many times.

    `call()` runs the collective and returns its result. To compute while it runs, use
    `call.start()` and later `call.wait()`. The start copies what the input arrays hold at that
    moment.

    Without `out`, a result never changes while you hold it or a view of it, so
    `history.append(call())` is safe. The call reuses the memory of results that you have dropped.

    Raises
    ------
    CollectiveError
        If you start the call while its previous start is still pending.
    ValueError
        If one of its arrays has been resized, or given another shape or dtype in place. Nothing has
        been sent then, and you must bind the call again.

    Notes
    -----
    All three uses work inside `numba.njit`, also with `cache=True` and `nogil=True`. Pass the bound
    call as an argument, or keep it in a jitclass or a typed list. Put any timeout into its
    `config`. A result that Numba has no type for, such as float16, is None there.

    A collective inside a `prange` loop is refused with a `TypingError`, because Numba would lose
    its errors. To overlap the two, put the loop between `start()` and `wait()`.

    Examples
    --------
    >>> local = np.zeros(1)
    >>> total = bind(all_reduce, local, "sum", WORLD)
    >>> local[0] = 1.5
    >>> total.start()
    >>> total.wait()
    array([3.])
    """

    __module__ = "mpicoll"
    __slots__ = (
        "__weakref__",
        "_dtypes",
        "_example",
        "_for_numba",
        "_has_out",
        "_name",
        "_ordered",
    )
    #: Its type there, its `out`, and each array of that with its number of axes.
    _for_numba: tuple[Any, Any, list[tuple[np.ndarray, int]]]

    if TYPE_CHECKING:

        def start(self) -> None: ...
        def __call__(self) -> ResultT_co: ...
        def _wait(self, timeout: float | None, /) -> ResultT_co: ...

    def __init__(
        self,
        _name: str,
        _result: Any,
        _has_out: bool,
        _way: Operation | Callable[[], Any],
        _arrays: Sequence[np.ndarray],
    ) -> None:
        _load_methods()
        self._name, self._result, self._has_out = _name, _result, _has_out
        self._makes_results = not _has_out and _result is not None
        self._example = _stand_in(_result) if self._makes_results else _result
        if self._makes_results and isinstance(_result, list | tuple):
            self._container = type(_result)
        self._arrays = tuple({id(array): array for array in _arrays}.values())
        self._dtypes = [array.dtype for array in self._arrays]  # so that their addresses last
        layouts = [word for array in self._arrays for word in _layout_of(array)]
        self._layouts = np.array(layouts, np.int64).tobytes()
        self._ordered: Any = None  # the latest start, if only a stream has waited for it
        if isinstance(_way, Operation):
            self._template = _way
        else:
            self._restart = _way

    def wait(self, timeout: float | None = None, *, stream: Any = None) -> ResultT_co:
        """Wait for the latest start, and return its result.

        Parameters
        ----------
        timeout : float, optional
            The most seconds to wait. It overrides the timeout in the call's `Config`.
        stream : CUDA stream, optional
            For CuPy arrays, a stream that waits in place of the host, as in
            `AsyncCollectiveTensor.wait`.

        Returns
        -------
        array, list or tuple of arrays, or None
            `out` if the call has one. Otherwise it is what the function returns, with plain arrays
            in place of lazy ones.

        Raises
        ------
        CollectiveError
            If the call has not been started, or the collective cannot finish.
        """
        if timeout is not None:
            check_timeout("wait", timeout)
        if stream is not None and (latest := self._pending or self._ordered):
            if not hasattr(latest, "order"):
                raise TypeError("wait: stream= is for device arrays; leave it out")
            result = latest.order(stream, timeout)
            if self._makes_results:
                self._result = result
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

    def __init__(self, call: Callable[[], Any]) -> None:
        with outside_batch():
            self._results = call()

    def wait(self, timeout: float | None = None, /, **options: Any) -> Any:
        if isinstance(results := self._results, list | tuple):
            return type(results)([result.wait(timeout, **options) for result in results])
        return results.wait(timeout, **options)

    def order(self, stream: Any, timeout: float | None) -> Any:
        return self.wait(timeout, stream=stream)


def _layout_of(array: np.ndarray) -> list[int]:
    """As `BoundRecord` describes it, whatever a subclass says of itself."""
    pointer, dtype, shape, strides = (
        getattr(np.ndarray, name).__get__(array) for name in ("ctypes", "dtype", "shape", "strides")
    )
    axes = itertools.chain.from_iterable(zip(shape, strides, strict=True))
    return [pointer.data, id(dtype), len(shape), *axes]


def _stand_in(result: Any) -> Any:
    """Something of the same type to Numba, which does not keep the result from being reused."""
    if isinstance(result, list | tuple):
        return tuple(map(_stand_in, result))
    return np.empty((0,) * result.ndim, result.dtype) if type(result) is np.ndarray else None


def refuse_use(call: BoundCall, has_arguments: bool = False) -> None:
    name = f"the bound {call._name}"
    if has_arguments:
        raise TypeError(f"{name} takes no arguments; write to its arrays, or call bind again")
    if call._holds_number:
        raise CollectiveError(
            "all_reduce: another thread is in the same call on this group; "
            "give each thread a group of its own"
        )
    if call._is_starting:
        raise CollectiveError(f"{name} is being started by another thread; bind one for each")
    if call._pending is not None:
        raise CollectiveError(f"{name} is still pending; call wait() before starting it again")
    raise CollectiveError(f"{name} has no result to wait for; call start() first")


def refuse_changed_arrays(call: BoundCall) -> NoReturn:
    raise ValueError(
        f"an array of the bound {call._name} has been resized, or given another shape or dtype in "
        "place; call bind again, with the arrays as they are now"
    )


def end_job_for_thread(error: BaseException) -> None:
    cause = "".join(traceback.format_exception_only(error))
    failure.end_job(error, f"compiled code cannot raise this from a thread of its own:\n{cause}")


@functools.cache
def _load_methods() -> None:
    runtime.use_bound_call = load("bound.use").address
    for name, kernel in (("start", "start"), ("__call__", "call"), ("_wait", "wait")):
        capi.add_method(BoundCall, name, load(f"bound.{kernel}").address)
