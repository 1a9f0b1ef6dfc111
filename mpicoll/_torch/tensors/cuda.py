"""CUDA tensors as CuPy's arrays, through DLPack and on PyTorch's current stream.

All device memory of such a call comes from PyTorch's allocator. So `record_stream` works on a
result, and no second cache competes for the GPU's memory.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls import entry
from mpicoll._calls.collective import Inputs, Part
from mpicoll._torch.tensors.lazy import LazyOutTensor, LazyTensor, Started
from mpicoll._torch.tensors.memory import (
    FOREIGN_TO_NUMPY,
    NUMPY_DTYPES,
    TORCH_DTYPES,
    finished,
    with_values,
)
from mpicoll.cuda import _library
from mpicoll.cuda._device import DeviceArray, callers_stream, cupy, gpus

_INTEGERS = {1: torch.int8, 2: torch.int16}  # as which DLPack carries the dtypes that NumPy lacks


class _Storage(cupy.cuda.UnownedMemory):
    """PyTorch's memory, as CuPy sees it."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.storage = torch.UntypedStorage(nbytes, device=device)
        super().__init__(self.storage.data_ptr(), nbytes, None, device.index)


@contextlib.contextmanager
def _on_current_stream(device: torch.device) -> Iterator[None]:
    with (
        gpus[device.index],
        cupy.cuda.Stream.from_external(torch.cuda.current_stream(device)),
        cupy.cuda.using_allocator(lambda n: cupy.cuda.MemoryPointer(_Storage(n, device), 0)),
    ):
        yield


def _to_cupy(call: str, tensor: torch.Tensor) -> DeviceArray:
    tensor = with_values(call, finished(call, tensor)).detach()
    if tensor.dtype not in FOREIGN_TO_NUMPY:
        return cupy.from_dlpack(tensor)
    bits = tensor.view(_INTEGERS[tensor.itemsize])
    return cupy.from_dlpack(bits).view(NUMPY_DTYPES[tensor.dtype])


def _started(result: AsyncCollectiveTensor, device: torch.device) -> Started:
    array = result._array
    tensor = torch.empty(0, dtype=TORCH_DTYPES[array.dtype], device=device)
    if not array.size:
        return tensor.new_empty(array.shape), result
    return tensor.set_(array.data.mem.storage, 0, array.shape), result


def start(
    name: str,
    parts: Sequence[Part],
    tensors: Sequence[torch.Tensor],
    options: tuple[Any, ...],
    outs: Sequence[torch.Tensor] = (),
) -> list[Started]:
    """`options` are the premultiplier, group, tag and config."""
    with _on_current_stream(device := tensors[0].device):
        arrays, targets = ([_to_cupy(name, x) for x in each] for each in (tensors, outs))
        results = _library.launch_on_device(name, parts, arrays, *options, targets)  # type: ignore[call-arg]
        if outs:
            return list(zip(outs, results, strict=True))
        return [_started(result, device) for result in results]


def launch(subject: Any, inputs: Any, outs: Sequence[torch.Tensor], *call: Any) -> Any:
    """Like `entry.launch`, for a call that needs no gradient."""
    is_list, name = type(inputs) is Inputs, subject.name
    values = inputs if is_list else (inputs,)
    with _on_current_stream(device := values[0].device):
        arrays = [_to_cupy(name, x) if torch.is_tensor(x) else x for x in values]
        targets = [_to_cupy(name, out) for out in outs]
        if is_list:
            results = entry.launch(subject, Inputs(arrays), targets or None, *call)
        else:
            results = [entry.launch(subject, arrays[0], targets[0] if outs else None, *call)]
        if outs:
            lazy = list(map(LazyOutTensor, outs, results))
        else:
            lazy = [LazyTensor(*_started(result, device)) for result in results]
    return lazy if is_list else lazy[0]


def check_startable(call: str, device: torch.device) -> None:
    with _on_current_stream(device):
        callers_stream(call)


def from_host(result: AsyncCollectiveTensor, device: torch.device) -> Started:
    with _on_current_stream(device):
        return _started(_library.from_host(result, cupy.empty(1, "u1")), device)
