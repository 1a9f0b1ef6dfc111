"""The places at which mpicoll first meets a tensor, or Dynamo first meets mpicoll.

The modules that serve them import PyTorch, and so are loaded only then.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Iterable
from typing import Any

from mpicoll._arrays import adapters, lazy
from mpicoll._calls.reduce_op import ReduceOp
from mpicoll._groups.mesh import sub_mesh
from mpicoll._torch import private

_TENSORS = "mpicoll._torch.tensors.library"
_TRACING = "mpicoll._torch.graphs.tracing"


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _tensor_library(value: Any) -> Any:
    if _is_tensor(value):
        return sys.modules.get(_TENSORS) or importlib.import_module(_TENSORS)
    return None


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
    adapters.modules[_is_tensor] = _TENSORS
