"""The libraries beside NumPy. Each one's module is imported when it is first needed."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Iterable
from typing import Any

from mpicoll import _torch_private as private
from mpicoll._arrays import adapters, lazy
from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls.bound import BoundCall
from mpicoll._calls.reduce_op import ReduceOp
from mpicoll._groups.mesh import DeviceMesh, sub_mesh
from mpicoll._groups.process_group import ProcessGroup

_COMPILED = "mpicoll._compiled"
_TENSORS = "mpicoll._tensors.library"
_TRACING = "mpicoll._graphs.tracing"
_DLPACK_CUDA_DEVICES = (2, 13)  # kDLCUDA and kDLCUDAManaged


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _tensor_library(value: Any) -> Any:
    if _is_tensor(value):
        return sys.modules.get(_TENSORS) or importlib.import_module(_TENSORS)
    return None


def _is_on_gpu(value: Any) -> bool:
    if hasattr(type(value), "__cuda_array_interface__"):
        return True
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES
    return hasattr(value, "__cuda_array_interface__")


def _numba_type(function: str) -> property:
    def get(value: Any) -> Any:
        module = sys.modules.get(_COMPILED) or importlib.import_module(_COMPILED)
        return getattr(module, function)(value)

    return property(get)


#: The functions at which Dynamo may first meet mpicoll.
_gates: list[Any] = []


@functools.cache
def load_tracing() -> Exception | None:
    """Teach Dynamo the collectives. Returns the error, on a release that cannot be taught."""
    try:
        importlib.import_module(_TRACING)
    except Exception as error:
        return error
    while _gates:
        delattr(_gates.pop(), private.TRACED_INSTEAD)
    return None


def _load_and_retrace() -> None:
    """Dynamo runs this for real."""
    if not _gates:  # functools.wraps has copied the attribute to another function
        raise RuntimeError("import mpicoll.torch before you wrap a collective for torch.compile")
    if error := load_tracing():
        raise RuntimeError(
            f"torch.compile cannot trace mpicoll on PyTorch {sys.modules['torch'].__version__} "
            f"({error!r}); make the call in a function under torch.compiler.disable, or use a "
            "release that mpicoll's PyTorch page lists"
        ) from error
    private.retrace()


def _gate(*arguments: Any, **options: Any) -> None:
    """What Dynamo traces in the place of a public function, until it has been taught."""
    _load_and_retrace()


def register(public: Iterable[Any]) -> None:
    _gates.extend({*filter(inspect.isfunction, public), sub_mesh, ReduceOp.PREMUL_SUM})
    for function in _gates:
        setattr(function, private.TRACED_INSTEAD, _gate)
    setattr(_load_and_retrace, private.IS_CONSTANT, True)
    lazy.tensor_library = _tensor_library
    for owner, function in (
        (AsyncCollectiveTensor, "type_of_lazy"),
        (BoundCall, "type_of_bound_call"),
        (DeviceMesh, "type_of_group"),
        (ProcessGroup, "type_of_group"),
    ):
        owner._numba_type_ = _numba_type(function)  # type: ignore[union-attr]
    adapters.modules.update({_is_tensor: _TENSORS, _is_on_gpu: "mpicoll.cuda._library"})
