"""The lazy result of a collective on a device array."""

from __future__ import annotations

from typing import Any

import numpy as np

from mpicoll._arrays.lazy import AsyncCollectiveTensor, InOut, LazyOut, lazy_result
from mpicoll._calls.batch import wait_for_dropped
from mpicoll._config import check_timeout
from mpicoll.cuda._device import gpus
from mpicoll.cuda._transfer import pointer_of


class AsyncCudaTensor(AsyncCollectiveTensor):
    """Its array is CuPy's. After a wait the values are in device memory, for any stream to use."""

    __slots__ = ("_is_ordered",)  # set once a stream has waited
    _pending: Any

    def wait(self, timeout: float | None = None, stream: Any = None) -> Any:
        """The finished array, without a copy.

        With `stream`, the host waits only for the peers. That stream waits for the last copy,
        and it alone may use the array, until a plain wait.
        """
        if timeout is not None:
            check_timeout("wait", timeout)
        pending = self._pending
        if stream is not None:
            pending.order(stream, timeout) if pending else pointer_of(stream)
            self._is_ordered = True
        elif pending is not None:
            pending.wait(timeout)
            self._pending = None
        return self._array

    def numpy(self) -> np.ndarray:
        """Wait, and copy the result to the host."""
        host: np.ndarray = self.get()
        return host

    def get(self, *arguments: Any, **options: Any) -> Any:
        """Wait, then call the array's `get`."""
        with gpus[self._array.data.device_id]:  # or the copy would go to a stream of another GPU
            return self.wait().get(*arguments, **options)

    def tolist(self) -> Any:
        return self.numpy().tolist()

    @property
    def device(self) -> Any:
        return self._array.device

    @property
    def __cuda_array_interface__(self) -> Any:
        if self.dtype.kind == "V":  # CuPy would prefer this to the method below
            raise AttributeError(f"the interface cannot name the dtype {self.dtype}; use wait()")
        return self.wait().__cuda_array_interface__

    def __cupy_get_ndarray__(self) -> Any:
        """How CuPy's ufuncs and elementwise kernels take an object of another type."""
        return self.wait()


class CudaOut(AsyncCudaTensor, LazyOut):
    """A result in the caller's array. It waits as it is dropped, unless a stream has."""

    __slots__ = ()

    def __del__(self) -> None:
        if self._pending is not None and not hasattr(self, "_is_ordered"):
            wait_for_dropped(self._pending)

    def _with_array(self, view: Any) -> Any:
        return lazy_result(view, self._pending and _Through(self), _ViewOfOut)


class _ViewOfOut(AsyncCudaTensor, InOut):
    __slots__ = ()


class _Through:
    """A view's Waitable. It keeps the result alive, so that dropping either alone does not wait."""

    def __init__(self, result: CudaOut) -> None:
        self._result, pending = result, result._pending
        self.wait, self.test, self.order = pending.wait, pending.test, pending.order
