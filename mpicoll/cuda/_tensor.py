"""The lazy result of a collective on a device array."""

from __future__ import annotations

from typing import Any

import numpy as np

from mpicoll._arrays.lazy import AsyncCollectiveTensor


class AsyncCudaTensor(AsyncCollectiveTensor):
    """Its array is CuPy's. After a wait the values are in device memory, for any stream to use."""

    __slots__ = ()

    def numpy(self) -> np.ndarray:
        """Wait, and copy the result to the host."""
        host: np.ndarray = self.get()
        return host

    def get(self, *arguments: Any, **options: Any) -> Any:
        """Wait, then call the array's `get`."""
        with self.device:  # or the copy would go to a stream of another GPU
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
        """How CuPy's ufuncs and kernels take an object of another type."""
        return self.wait()
