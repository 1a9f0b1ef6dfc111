"""Tensors as NumPy arrays, and back, without a copy."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import torch

from mpicoll._torch.private import TheirLazyTensor, is_transformed, is_zero_tensor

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
TORCH_DTYPES = {ours: theirs for theirs, ours in NUMPY_DTYPES.items()}
FOREIGN_TO_NUMPY = frozenset(getattr(torch, name) for name in _ML_NAMES)
_TYPE_STRINGS = {
    theirs: f"|V{ours.itemsize}" if theirs in FOREIGN_TO_NUMPY else ours.str
    for theirs, ours in NUMPY_DTYPES.items()
}
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


class _Exported:
    """Stands in for `Tensor.numpy()`, after which the tensor could never be resized again."""

    __slots__ = ("__array_interface__", "tensor")
    __array_interface__: dict[str, Any]
    tensor: torch.Tensor


def check_tensor(call: str, tensor: torch.Tensor) -> None:
    if not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(
            f"{call}: the tensor is on device {tensor.device}, but must be on the CPU or on a "
            "CUDA device; pass x.cpu(), and move the result back"
        )
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{call}: the tensor is sparse or nested, but must be dense; convert it")
    if tensor.dtype not in NUMPY_DTYPES:
        raise TypeError(
            f"{call}: dtype {tensor.dtype} cannot be sent; convert the tensor, or view it as "
            "an integer dtype"
        )


def has_memory(tensor: torch.Tensor) -> bool:
    """As opposed to a wrapper of other tensors."""
    return type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH


def finished(call: str, tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that holds the memory. A lazy result is awaited."""
    if type(tensor) is not torch.Tensor:
        if isinstance(tensor, TheirLazyTensor):
            if not tensor.completed:
                tensor.trigger_wait()
            return finished(call, tensor.elem)
        if not has_memory(tensor):
            raise TypeError(
                f"{call}: a {type(tensor).__name__} has no memory of its own to send; "
                "pass a plain tensor, such as a DTensor's to_local()"
            )
    check_tensor(call, tensor)
    if is_transformed(tensor):
        raise TypeError(f"{call}: torch.func transforms are not supported; use torch.autograd")
    return tensor


def is_literal(tensor: torch.Tensor) -> bool:
    """Whether its memory holds its values, with no conjugation or negation still to apply."""
    return not (tensor.is_conj() or tensor.is_neg())


def with_values(call: str, tensor: torch.Tensor) -> torch.Tensor:
    """A `finished` tensor, or a copy of it, whose memory holds its values."""
    if not tensor.data_ptr() and tensor.numel():
        if not is_zero_tensor(tensor):  # one of autograd's zeros, which own no memory
            raise ValueError(f"{call}: the tensor's storage has been freed; allocate it again")
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_conj().resolve_neg()


def to_numpy(call: str, tensor: torch.Tensor) -> np.ndarray:
    """The memory of a CPU tensor, or a copy of a CUDA one."""
    tensor = finished(call, tensor)
    if not (tensor.is_cpu and (address := tensor.data_ptr()) and is_literal(tensor)):
        tensor = with_values(call, tensor).cpu()
        if not (address := tensor.data_ptr()):
            return np.zeros(tensor.shape, NUMPY_DTYPES[tensor.dtype])
    dtype, strides, exported = tensor.dtype, None, _Exported()
    if not tensor.is_contiguous():
        strides = tuple([step * dtype.itemsize for step in tensor.stride()])
    exported.tensor = tensor
    exported.__array_interface__ = {
        "data": (address, False),
        "shape": tensor.shape,
        "strides": strides,
        "typestr": _TYPE_STRINGS[dtype],
        "version": 3,
    }
    array = np.asarray(exported)
    return array.view(NUMPY_DTYPES[dtype]) if dtype in FOREIGN_TO_NUMPY else array


def from_numpy(array: np.ndarray) -> torch.Tensor:
    dtype = TORCH_DTYPES[array.dtype]
    if not array.size:  # NumPy's strides for these are not the ones that PyTorch expects
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    if dtype in FOREIGN_TO_NUMPY:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
    return torch.from_numpy(array)
