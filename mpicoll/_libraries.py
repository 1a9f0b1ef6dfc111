"""The array libraries beside NumPy. Each adapter is imported when its first array is passed."""

from __future__ import annotations

import sys
from typing import Any

from mpicoll._arrays import adapters

_DLPACK_CUDA_DEVICES = (2, 13)  # kDLCUDA and kDLCUDAManaged


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _is_on_gpu(value: Any) -> bool:
    if hasattr(type(value), "__cuda_array_interface__"):
        return True
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES
    return hasattr(value, "__cuda_array_interface__")


def register() -> None:
    adapters.modules.update(
        {_is_tensor: "mpicoll.torch._library", _is_on_gpu: "mpicoll.cuda._library"}
    )
