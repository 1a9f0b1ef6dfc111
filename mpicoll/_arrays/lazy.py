"""The lazy result of a collective."""

from __future__ import annotations

import math
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import EllipsisType, GenericAlias
from typing import Any, Protocol, Self, overload

import numpy as np

from mpicoll._arrays.buffers import refuse_as_buffer
from mpicoll._config import check_timeout
from mpicoll._hints import ArrayMembers, ArrayT, ArrayT_co, Input, InputOfAnyDtype, PlainT
from mpicoll._native.records import runtime
from mpicoll._native.upcalls import upcalls

_PYBUF_INDIRECT = 0x100  # among the flags of a request that comes through a memoryview
_Slicing = slice | EllipsisType | None


class Waitable(Protocol):
    """What stands behind a lazy result."""

    def wait(self, timeout: float | None = None, /) -> None:
        """Return once the outputs are ready, or raise why they never will be."""

    def test(self) -> bool:
        """Whether `wait` would end at once. Never blocks on a peer."""


#: Set from above. It gives the adapter of a PyTorch tensor, and None for any other value.
tensor_library: Callable[[Any], Any] = lambda _: None  # noqa: E731


def lazy_tensor(value: Any) -> Any:
    """None unless `value` is PyTorch's."""
    library = tensor_library(value)
    return library.as_lazy(value) if library else None


class _OrTensor(type):
    """For PyTorch's programs, which recognise its lazy tensors by this class."""

    def __instancecheck__(cls, value: Any) -> bool:
        if cls is AsyncCollectiveTensor and (library := tensor_library(value)):
            return bool(library.is_lazy(value))
        return super().__instancecheck__(value)


class AsyncCollectiveTensor(ArrayMembers[ArrayT_co], metaclass=_OrTensor):
    """A lazy array: the result of a collective that may still be running.

    Use it as you would use the array. It waits for the collective when its values are first needed,
    as by an operator, an array method, a NumPy function, `float` or `print`, or when you pass it to
    mpi4py or to a Numba function.

    Its `shape`, `dtype` and other sizes never wait. Nor do `T`, `transpose`, `swapaxes`, `squeeze`
    and basic slices, which give lazy views. `repr` waits only if the call had an `out`, so that a
    call on the last line of a notebook cell fills that array.

    Parameters
    ----------
    elem : array
        A finished array to wrap. You rarely need this, since the collectives make their own
        results.

    Notes
    -----
    It is not a subclass of `ndarray`, because `np.asarray` would then skip the wait. Code that
    insists on a real array, such as a C extension or `memoryview`, raises an error. Pass it
    `x.wait()` instead.

    The result for a number is a 0-d array that no operator changes in place, so `t += dt` acts as
    it does on numbers. The result for a PyTorch tensor is a lazy subclass of `torch.Tensor`, which
    also counts as an instance of this class.

    In an annotation, name the type that `wait` returns, as in `AsyncCollectiveTensor[np.ndarray]`.

    Examples
    --------
    >>> total = all_reduce(np.ones((2, 3)), "sum", WORLD)
    >>> total.T.shape
    (3, 2)
    >>> total[0] / 4
    array([0.5, 0.5, 0.5])
    """

    __module__ = "mpicoll"
    __slots__ = ("__weakref__", "_array", "_pending")  # `kernels.results` sets the last two
    __hash__ = None  # type: ignore[assignment]
    __class_getitem__: Any = classmethod(GenericAlias)
    _array: Any

    def __new__(cls, elem: Any = None, *arguments: Any, **options: Any) -> Any:
        tensor = lazy_tensor(elem) if cls is AsyncCollectiveTensor else None
        return object.__new__(cls) if tensor is None else tensor

    def __init__(self, elem: Input[ArrayT_co], _pending: Waitable | None = None) -> None:
        refuse_as_buffer(AsyncCollectiveTensor)
        array: Any = elem
        if _pending is None:
            array = wait_tensor(array)
            if not hasattr(array, "__array_function__"):
                array = np.asarray(array)
        self._array = array
        self._pending = _pending

    def wait(self, timeout: float | None = None, stream: Any = None) -> ArrayT_co:
        """Wait for the collective, and return the plain array. You may call this repeatedly.

        Parameters
        ----------
        timeout : float, optional
            The most seconds to wait. It overrides the timeout in the call's `Config`.
        stream : CUDA stream, optional
            For a CuPy result, this stream waits for the last copy to the GPU in place of the host.
            Only that stream may use the array until you wait without a stream. NumPy results ignore
            it.

        Returns
        -------
        array
            The finished array, without a copy. If the call had an `out`, this is `out` itself.

        Raises
        ------
        CollectiveTimeout
            If the time runs out. The collective goes on, and you may wait again.
        CollectiveMismatch
            If the ranks made different calls.
        CollectiveError
            If another rank has failed or exited, or if this thread is still inside `batch`.

        Examples
        --------
        >>> all_reduce([1, 2], "sum", WORLD).wait(timeout=60)
        array([2, 4])
        """
        if timeout is not None:
            check_timeout("wait", timeout)
        pending = self._pending
        if pending is not None:
            pending.wait(timeout)
            self._pending = None
        return self._array

    def trigger_wait(self) -> ArrayT_co:
        """Do the same as `wait()`, under PyTorch's other name for it."""
        return self.wait()

    def is_completed(self) -> bool:
        """Advance the collective without blocking, and return whether a wait would end at once."""
        pending = self._pending
        return pending is None or pending.test()

    def numpy(self) -> np.ndarray:
        """Wait, and return the result as a NumPy array."""
        return np.asarray(self.wait())

    def tolist(self) -> Any:
        """Wait, and return the result as nested lists."""
        return self.wait().tolist()

    # What never waits

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis. Reading it does not wait."""
        return tuple(self._array.shape)

    @property
    def dtype(self) -> Any:
        """The type of the elements. Reading it does not wait."""
        return self._array.dtype

    @property
    def ndim(self) -> int:
        """The number of axes. Reading it does not wait."""
        return int(self._array.ndim)

    @property
    def size(self) -> int:
        """The number of elements. Reading it does not wait."""
        return int(self._array.size)

    @property
    def itemsize(self) -> int:
        """The number of bytes in one element. Reading it does not wait."""
        return int(self._array.itemsize)

    @property
    def nbytes(self) -> int:
        """The number of bytes in all the elements. Reading it does not wait."""
        return int(self._array.nbytes)

    def __len__(self) -> int:
        return len(self._array)

    def __repr__(self) -> str:
        if self._pending is None:
            return f"AsyncCollectiveTensor({self._array!r})"
        return f"AsyncCollectiveTensor(shape={self.shape}, dtype={self.dtype}, not yet awaited)"

    def __dir__(self) -> list[str]:
        """A debugger reads whatever is listed, so the attributes that would wait are left out."""
        hidden = () if self._pending is None else _attributes_that_wait
        return sorted({*super().__dir__()} - {"_numba_type_", *hidden})

    @property
    def T(self) -> Self:
        """A lazy view with the axes in reverse order."""
        return self._with_array(self._array.T)

    def transpose(self, *axes: Any) -> Self:
        """Return a lazy view with its axes in another order, without waiting.

        Parameters
        ----------
        *axes : int
            The new order of the axes. By default they are reversed.
        """
        return self._with_array(self._array.transpose(*axes))

    def swapaxes(self, axis1: int, axis2: int) -> Self:
        """Return a lazy view in which two axes have changed places, without waiting.

        Parameters
        ----------
        axis1, axis2 : int
            The two axes.
        """
        return self._with_array(self._array.swapaxes(axis1, axis2))

    def squeeze(self, axis: int | tuple[int, ...] | None = None) -> Self:
        """Return a lazy view that lacks axes of length 1, without waiting.

        Parameters
        ----------
        axis : int or tuple of int, optional
            The axes to remove. By default all those of length 1 are removed.
        """
        return self._with_array(self._array.squeeze(axis))

    def reshape(self, *shape: Any, **options: Any) -> Self:
        """Return a lazy view with another shape. It waits only if NumPy would have to copy.

        Parameters
        ----------
        *shape : int or tuple of int
            The new shape.
        **options
            As in `ndarray.reshape`.
        """
        return self._view_or_copy(lambda array: array.reshape(*shape, **options))

    def ravel(self, order: str = "C") -> Self:
        """Return a lazy view with one axis. It waits only if NumPy would have to copy.

        Parameters
        ----------
        order : str, optional
            As in `ndarray.ravel`.
        """
        return self._view_or_copy(lambda array: array.ravel(order))

    @overload
    def __getitem__(self, index: _Slicing | tuple[_Slicing, *tuple[_Slicing, ...]]) -> Self: ...
    @overload
    def __getitem__(self, index: object) -> Any: ...
    def __getitem__(self, index: Any) -> Any:
        if _is_basic(index) and type(view := self._array[index]) is type(self._array):
            return self._with_array(view)
        return self.wait()[_unwrap(index)]

    def _with_array(self, view: Any) -> Self:
        twin = object.__new__(type(self))
        twin._array, twin._pending = view, self._pending
        return twin

    def _view_or_copy(self, change: Callable[[Any], Any]) -> Self:
        is_pending = self._pending is not None  # asked first, since the wait may end meanwhile
        result = change(self._array)
        if is_pending and result.size and not np.may_share_memory(result, self._array):
            result = change(self.wait())
        return self._with_array(result)

    # What waits. The loops below the class add the operators and ndarray's other members.

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        array = self.wait()
        if dtype is None and not copy and type(array) is np.ndarray:
            return array
        return np.array(array, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*_unwrap(inputs), **_unwrap(options))

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function in (np.shape, np.ndim, np.size) and arguments and arguments[0] is self:
            return function(self._array, *arguments[1:], **options)
        # `_implementation` does not dispatch again, to lazy results in containers we cannot open.
        arguments, options = _unwrap(arguments), _unwrap(options)
        on_host = type(self._array) is np.ndarray and set(types) <= _ON_HOST
        target = getattr(function, "_implementation", function) if on_host else function
        return target(*arguments, **options)

    def __iter__(self) -> Iterator[Any]:
        rows: Iterator[Any] = iter(self.wait())
        return rows

    def __float__(self) -> float:
        return float(self.wait())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.wait()[()], digits)

    @overload
    def __pow__(
        self: AsyncCollectiveTensor[np.ndarray], other: Any, modulus: Any = None
    ) -> np.ndarray: ...
    @overload
    def __pow__(self, other: Any, modulus: Any = None) -> ArrayT_co: ...
    def __pow__(self, other: Any, modulus: Any = None) -> Any:
        return pow(self.wait(), _unwrap(other), _unwrap(modulus))

    def __bytes__(self) -> bytes:
        return bytes(self.wait())

    def __buffer__(self, flags: int) -> memoryview:
        """From Python 3.12, for mpi4py, and only where DLPack cannot serve.

        NumPy would prefer it to `__array__` and lose dtypes. Both swallow Ctrl-C in its wait.
        """
        if flags & _PYBUF_INDIRECT or not _lacks_dlpack(self._array):
            raise TypeError("a lazy result is no bytes-like object; pass x.wait()")
        return memoryview(self.wait())

    def __dlpack__(self, *arguments: Any, **options: Any) -> Any:
        if _lacks_dlpack(self._array):
            raise BufferError(f"DLPack cannot carry dtype {self.dtype}; pass x.wait()")
        return self.wait().__dlpack__(*arguments, **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.wait().__reduce_ex__(protocol)


def _lacks_dlpack(array: Any) -> bool:
    dtype = array.dtype
    return isinstance(array, np.ndarray) and not (
        dtype.kind in "biufc" and dtype.isnative and dtype.char not in "gG"
    )


def _is_number(result: AsyncCollectiveTensor) -> bool:
    """As opposed to the caller's own array, or a view of one cell of a larger result."""
    array = result._array
    is_cell = isinstance(base := getattr(array, "base", None), np.ndarray) and base.ndim
    return not (array.ndim or is_cell or type(result) is LazyOut)


def _is_basic(index: Any) -> bool:
    return all(
        entry is None
        or entry is ...
        or type(entry) in (int, slice)
        or isinstance(entry, np.integer)
        for entry in (index if type(index) is tuple else (index,))
    )


#: `isinstance` without the look at tensors, which would slow down every operator.
is_lazy = type.__instancecheck__.__get__(AsyncCollectiveTensor)


def _unwrap(value: Any) -> Any:
    if is_lazy(value):
        return value.wait()
    if type(value) in (list, tuple):
        return type(value)(map(_unwrap, value))
    if type(value) is dict:
        return {key: _unwrap(entry) for key, entry in value.items()}
    return value


def _forward_method(name: str) -> Callable[..., Any]:
    def method(self: AsyncCollectiveTensor, *arguments: Any, **options: Any) -> Any:
        return getattr(self.wait(), name)(*_unwrap(arguments), **_unwrap(options))

    method.__name__, method.__doc__ = name, f"Wait, then call the array's `{name}`."
    return method


def _forward_operator(function: Callable[[Any, Any], Any], is_reflected: bool = False) -> Any:
    """Python chooses the method anew, and so lets a subclass of ndarray go first."""

    def method(self: AsyncCollectiveTensor, other: Any) -> Any:
        return function(self.wait(), _unwrap(other))

    def reflected(self: AsyncCollectiveTensor, other: Any) -> Any:
        return function(_unwrap(other), self.wait())

    return reflected if is_reflected else method


def _forward_in_place(name: str) -> Callable[..., Any]:
    in_place, plain = getattr(operator, f"__i{name}__"), getattr(operator, f"__{name}__")

    def method(self: AsyncCollectiveTensor, other: Any) -> Any:
        array, other = self.wait(), _unwrap(other)
        if not _is_number(self):
            outcome = in_place(array, other)
            return self if outcome is array else outcome
        # After `t = dt`, `t += dt` must leave `dt` alone.
        try:
            outcome = in_place(copy := array.copy(), other)
        except (TypeError, ValueError):  # a number may take another dtype or shape
            return plain(array, other)
        return self._with_array(copy) if outcome is copy else outcome

    return method


def _forward_rounding(function: Callable[[Any], int]) -> Callable[..., int]:
    def method(self: AsyncCollectiveTensor) -> int:
        array = self.wait()
        return function(array if array.ndim else array.item())  # a float would round an int64

    return method


_attributes_that_wait = {"__cuda_array_interface__"}


def _forward_attribute(name: str) -> property:
    _attributes_that_wait.add(name)
    return property(
        lambda self: getattr(self.wait(), name),
        lambda self, value: setattr(self.wait(), name, _unwrap(value)),
    )


def _add_array_members() -> None:
    """Real members, since a `__getattr__` would slow down every other attribute."""
    arithmetic = (
        *("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow"),
        *("lshift", "rshift", "and", "or", "xor"),
    )
    special = (
        *("neg", "pos", "abs", "invert", "bool", "int", "complex", "index", "str", "format"),
        *("contains", "setitem", "copy", "deepcopy", "dlpack_device"),
    )
    members = {name: _forward_method(f"__{name}__") for name in special}
    for name in ("lt", "le", "eq", "ne", "gt", "ge", "divmod", *arithmetic):
        function = divmod if name == "divmod" else getattr(operator, f"__{name}__")
        members[name] = _forward_operator(function)
        if name in (*arithmetic, "divmod"):
            members[f"r{name}"] = _forward_operator(function, is_reflected=True)
    members |= {f"i{name}": _forward_in_place(name) for name in arithmetic}
    members |= {x.__name__: _forward_rounding(x) for x in (math.floor, math.ceil, math.trunc)}
    for name, method in members.items():
        if f"__{name}__" not in vars(AsyncCollectiveTensor):
            setattr(AsyncCollectiveTensor, f"__{name}__", method)
    for name, member in vars(np.ndarray).items():
        if not name.startswith("_") and name not in vars(AsyncCollectiveTensor):
            forward = _forward_method if callable(member) else _forward_attribute
            setattr(AsyncCollectiveTensor, name, forward(name))


_add_array_members()


class InOut(AsyncCollectiveTensor):
    """A result in the caller's array, or a view of one."""

    __slots__ = ()

    def __repr__(self) -> str:
        """It waits, because a prompt keeps the value that it shows, and so never drops it.

        Inside `batch()` the wait comes at the end of the scope, as it does for a dropped result.
        """
        if threading.get_ident() not in runtime.open_scopes:
            self.wait()
        elif (pending := self._pending) is not None:
            upcalls.wait_for_dropped(pending)
        return super().__repr__()


class LazyOut(InOut):
    """The whole result. Its native finaliser waits, if nobody has."""

    __slots__ = ()

    def _with_array(self, view: Any) -> Any:
        """A view keeps the result alive, so that dropping either alone does not wait."""
        return lazy_result(view, self._pending and Afterwards(self, id), InOut)


_ON_HOST = {AsyncCollectiveTensor, InOut, LazyOut, np.ndarray}


def lazy_result(
    array: Any, pending: Waitable | None, kind: type[AsyncCollectiveTensor] = AsyncCollectiveTensor
) -> AsyncCollectiveTensor:
    """At a third of the cost of calling the class."""
    result = object.__new__(kind)
    result._array, result._pending = array, pending
    return result


class Afterwards:
    """A Waitable that takes a local step with the values of another lazy result.

    The step must be safe to repeat: a signal handler that waits in the middle of it takes it too.
    """

    __slots__ = ("_first", "_lock", "_step")

    def __init__(self, first: AsyncCollectiveTensor, step: Callable[[Any], object]) -> None:
        self._first: AsyncCollectiveTensor | None = first
        self._step, self._lock = step, threading.RLock()

    def wait(self, timeout: float | None = None, /) -> None:
        if (first := self._first) is not None:
            values = first.wait(timeout)
            with self._lock:
                if self._first is not None:
                    self._step(values)
                    self._first = None

    def test(self) -> bool:
        first = self._first
        return first is None or first.is_completed()


@overload
def wait_tensor(tensor: AsyncCollectiveTensor[ArrayT]) -> ArrayT: ...
@overload
def wait_tensor(tensor: PlainT) -> PlainT: ...
def wait_tensor(tensor: Any) -> Any:
    """Wait for a lazy result, and return its plain array.

    Parameters
    ----------
    tensor : lazy array or any other value
        For a PyTorch tensor, this also waits for any collective of PyTorch's that is filling it.

    Returns
    -------
    array
        The finished array, without a copy. A value that is not lazy is returned as it is.

    Raises
    ------
    CollectiveError
        If the collective cannot finish, as in `AsyncCollectiveTensor.wait`.

    Examples
    --------
    >>> wait_tensor(all_reduce([1, 2], "sum", WORLD))
    array([2, 4])
    """
    if is_lazy(tensor):
        return tensor.wait()
    library = tensor_library(tensor)
    return library.wait(tensor) if library else tensor


def wait_tensors(tensors: Iterable[InputOfAnyDtype[ArrayT]]) -> list[ArrayT]:
    """Wait for several lazy results, and return their plain arrays.

    Parameters
    ----------
    tensors : list of lazy arrays
        The results of one collective or of many. Values that are not lazy are passed through.

    Returns
    -------
    list of arrays
        The finished arrays, in the same order and without copies.

    Raises
    ------
    TypeError
        If `tensors` is a single array or a dictionary.
    CollectiveError
        If a collective cannot finish, as in `AsyncCollectiveTensor.wait`.

    Examples
    --------
    >>> wait_tensors(all_reduce_coalesced([[1], [2.5]], "sum", WORLD))
    [array([2]), array([5.])]
    """
    if type(tensors) is not list:
        _check_iterable(tensors)
    return [x.wait() if type(x) is AsyncCollectiveTensor else wait_tensor(x) for x in tensors]  # type: ignore[misc, type-var]


def _check_iterable(tensors: object) -> None:
    if isinstance(tensors, Mapping):
        raise TypeError(
            f"wait_tensors: tensors must be a list of results, not a {type(tensors).__name__}; "
            "pass its values()"
        )
    if hasattr(tensors, "shape") or not isinstance(tensors, Iterable):
        raise TypeError(
            f"wait_tensors: tensors must be a list of results, not a {type(tensors).__name__}; "
            "use wait_tensor for a single one"
        )
