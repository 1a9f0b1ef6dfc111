"""Tensors as NumPy arrays, and back, without a copy."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

_NUMPY_NAMES = (
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
)
_ML_NAMES = ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")

NUMPY_DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    getattr(torch, name): np.dtype(getattr(library, name))
    for library, names in ((np, _NUMPY_NAMES), (ml_dtypes, _ML_NAMES))
    for name in names
}
_TORCH_DTYPES = {ours: theirs for theirs, ours in NUMPY_DTYPES.items()}
_FOREIGN_TO_NUMPY = frozenset(getattr(torch, name) for name in _ML_NAMES)
_TYPE_STRINGS = {
    theirs: f"|V{ours.itemsize}" if theirs in _FOREIGN_TO_NUMPY else ours.str
    for theirs, ours in NUMPY_DTYPES.items()
}
_is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


class _Exported:
    """Stands in for `Tensor.numpy()`, after which the tensor could never be resized again."""

    __slots__ = ("__array_interface__", "tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        strides = None
        if not tensor.is_contiguous():
            strides = tuple([step * tensor.itemsize for step in tensor.stride()])
        self.tensor = tensor
        self.__array_interface__ = {
            "data": (tensor.data_ptr(), False),
            "shape": tensor.shape,
            "strides": strides,
            "typestr": _TYPE_STRINGS[tensor.dtype],
            "version": 3,
        }


def check_tensor(call: str, tensor: torch.Tensor) -> None:
    if not tensor.is_cpu:
        raise TypeError(
            f"{call}: the tensor is on device {tensor.device}, but PyTorch tensors must be on the "
            "CPU; pass x.cpu(), and move the result back"
        )
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{call}: the tensor is sparse or nested, but must be dense; convert it")
    if tensor.dtype not in NUMPY_DTYPES:
        raise TypeError(
            f"{call}: dtype {tensor.dtype} cannot be sent; convert the tensor, or view it as "
            "an integer dtype"
        )


def finished(call: str, tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that holds the memory. A lazy result is awaited."""
    if type(tensor) is not torch.Tensor:
        if isinstance(tensor, AsyncCollectiveTensor):
            tensor.trigger_wait()
            return finished(call, tensor.elem)
        if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
            raise TypeError(
                f"{call}: a {type(tensor).__name__} has no memory of its own to send; "
                "pass a plain tensor, such as a DTensor's to_local()"
            )
    check_tensor(call, tensor)
    return tensor


def is_literal(tensor: torch.Tensor) -> bool:
    """Whether its memory holds its values, with no conjugation or negation still to apply."""
    return not (tensor.is_conj() or tensor.is_neg())


def to_numpy(call: str, tensor: torch.Tensor) -> np.ndarray:
    tensor = finished(call, tensor)
    if _is_transformed(tensor):
        raise TypeError(f"{call}: torch.func transforms are not supported; use torch.autograd")
    if not tensor.data_ptr():  # it is empty, or one of autograd's zeros that own no memory
        if tensor.numel() and not tensor._is_zerotensor():
            raise ValueError(f"{call}: the tensor's storage has been freed; allocate it again")
        return np.zeros(tensor.shape, NUMPY_DTYPES[tensor.dtype])
    if not is_literal(tensor):
        tensor = tensor.resolve_conj().resolve_neg()
    array = np.asarray(_Exported(tensor))
    return array.view(NUMPY_DTYPES[tensor.dtype]) if tensor.dtype in _FOREIGN_TO_NUMPY else array


def from_numpy(array: np.ndarray) -> torch.Tensor:
    dtype = _TORCH_DTYPES[array.dtype]
    if not array.size:  # NumPy's strides for these are not the ones that PyTorch expects
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    if dtype in _FOREIGN_TO_NUMPY:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
    return torch.from_numpy(array)
