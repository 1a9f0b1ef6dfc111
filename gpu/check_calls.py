"""Check mpicoll's calls, and the tests' double, against the installed CuPy and numba-cuda.

It needs no GPU. Usage: python -m gpu.check_calls
"""

from __future__ import annotations

import ast
import functools
import inspect
import re
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import cupy
import cupyx
import ml_dtypes
import numba.cuda
import numpy as np
from numba.cuda import dispatcher
from numba.cuda.cudadrv import devices, driver

import mpicoll
from mpicoll._model.pattern import Box, whole
from mpicoll.cuda import _device, _kernels, _packing
from mpicoll.cuda._launching import Launcher
from mpicoll.cuda._tensor import AsyncCudaTensor
from tests.cuda import double

_REAL = {"cupy": cupy, "cupyx": cupyx, "numba": numba, "cuda": numba.cuda}
_PACKAGE = Path(mpicoll.__file__).parent
#: Each thing that was checked, and whether it holds.
Checks = Iterator[tuple[str, bool]]


def signature(function: Any) -> inspect.Signature:
    """Cython's functions have theirs in the first line of the docstring, with C types."""
    try:
        return inspect.signature(function)
    except ValueError:
        listed = re.match(r"[\w.]+\((.*)\)", function.__doc__)[1]
        untyped = re.sub(r"\b\w+ (?=\w+)", "", listed)
        return inspect.signature(eval(f"lambda {untyped}: None"))


def accepts(function: Any, positional: int, keywords: list[str]) -> bool:
    try:
        signature(function).bind(*[None] * positional, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def calls_in_the_source() -> Checks:
    """Every call of a library's function. Calls of methods are checked through the double."""
    for path in (*_PACKAGE.glob("cuda/*.py"), _PACKAGE / "_bench" / "cuda.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            name = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
            root, *attributes = name.split(".")
            if root not in _REAL or "(" in name:
                continue
            function = functools.reduce(getattr, attributes, _REAL[root])
            fits = name in ("cuda.grid", "cuda.gridsize") or accepts(  # those two are intrinsics
                function, len(node.args), [keyword.arg for keyword in node.keywords]
            )
            yield f"{path.name}:{node.lineno} calls {name}", fits


def has_same_parameters(ours: Any, real: Any) -> bool:
    """The double may leave out optional ones. The rest have the same places and defaults."""
    own, theirs = (list(signature(f).parameters.values()) for f in (ours, real))
    by_name = {parameter.name: parameter for parameter in theirs}
    for place, parameter in enumerate(own):
        match = by_name.get(parameter.name)
        if match is None or match.default != parameter.default:
            return False
        if parameter.kind != parameter.KEYWORD_ONLY and theirs[place] is not match:
            return False
    names = {parameter.name for parameter in own}
    needed = (p for p in theirs if p.default is p.empty and p.kind != p.VAR_KEYWORD)
    return all(parameter.name in names for parameter in needed)


def members_of_the_double(path: str, ours: Any, real: Any) -> Checks:
    for name, member in vars(ours).items():
        if name.startswith("_") and not (
            name.startswith(("__cuda", "__dlpack", "__array")) or name in ("__enter__", "__exit__")
        ):
            continue
        counterpart, where = getattr(real, name, None), f"{path}.{name}"
        yield f"{where} exists", counterpart is not None
        if isinstance(member, types.ModuleType | type) and counterpart is not None:
            yield from members_of_the_double(where, member, counterpart)
        is_intrinsic_or_ufunc = name in ("grid", "gridsize", "add")
        comparable = inspect.isfunction(member) or name in ("Device", "Event", "Stream")
        if comparable and counterpart and not name.startswith("_") and not is_intrinsic_or_ufunc:
            yield f"{where} has the same parameters", has_same_parameters(member, counterpart)


def unbacked(shape: tuple[int, ...], dtype: Any) -> cupy.ndarray:
    """A real CuPy array on addresses that nobody reads. Its views work without a GPU."""
    memory = cupy.cuda.UnownedMemory(1 << 20, 1 << 12, None, device_id=0)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


class _Never:
    def wait(self, timeout: float | None = None) -> None:
        raise TimeoutError


def waits(use: Any) -> bool:
    try:
        use(AsyncCudaTensor(unbacked((4, 6), np.float32), _Never()))
    except TimeoutError:
        return True
    return False


def views_of_real_arrays() -> Checks:
    for dtype in map(np.dtype, (bool, np.float16, ml_dtypes.bfloat16, np.complex128)):
        grid, point, flat = (unbacked(shape, dtype) for shape in ((4, 6), (), (24,)))
        start, step = grid.data.ptr, dtype.itemsize
        box = Box(0, (1, 2), (2, 3))
        places = [place for _, place in _packing.places([whole(()), box], flat)]
        for what, view, offset, shape in (
            ("a box", _device.window(grid, box), 8, (2, 3)),
            ("a 0-d box", _device.window(point, whole(())), 0, ()),
            ("a 0-d place", places[0], 0, ()),
            ("a place", places[1], 1, (2, 3)),
            ("ravel", grid.ravel(), 0, (24,)),
        ):
            expected = (start + offset * step, shape)
            yield f"{what} of {dtype} is a view", (view.data.ptr, view.shape) == expected
        part = _device.mpi_buffer(grid)[step : 3 * step]
        is_bare = (part.ctypes.data, part.nbytes) == (start + step, 2 * step)
        yield f"MPI gets the addresses of {dtype}", is_bare
    yield "lazy views do not wait", not waits(lambda x: (x.reshape(6, 4).T[1:].device, repr(x)))
    for what, use in (
        ("cupy.sum", cupy.sum),
        ("np.concatenate", lambda x: np.concatenate([unbacked((4, 6), np.float32), x])),
        ("an operator of CuPy's", lambda x: unbacked((4, 6), np.float32) + x),
        ("the CUDA Array Interface", lambda x: x.__cuda_array_interface__),
        ("DLPack", lambda x: x.__dlpack__()),
    ):
        yield f"{what} waits for a lazy result", waits(use)


def a_launch_up_to_the_driver() -> Checks:
    """Numba compiles, links and marshals as it would for a GPU. Only the driver is replaced."""
    context, half = mock.MagicMock(), np.dtype(np.float16)
    context.device.compute_capability = (9, 0)
    context.create_external_stream = functools.partial(driver.Context.create_external_stream, None)
    target, rows = unbacked((2, 3), half), unbacked((18,), half)[6:]
    with (
        mock.patch.object(devices._runtime, "get_or_create_context", return_value=context),
        mock.patch.object(driver.driver, "get_active_context"),
        mock.patch.object(dispatcher, "LaunchConfig"),
        mock.patch.object(dispatcher, "launch") as launch,
    ):
        fold = Launcher(_kernels.fold("avg", half, half))
        image = context.create_module_image.call_args.args[0]
        yield "a kernel is linked to a cubin", image.code.startswith(b"\x7fELF")
        for pointer in (0, 0x1230):
            with mock.patch.object(_device, "stream_pointer", return_value=pointer):
                fold((target, rows), 6, 2, 2)
            stream, _, _, *passed = launch.call_args.args
            words = [getattr(word, "value", word) for word in passed]
            # An array is two unused words, its size, item size, address, shape and stride.
            expected = [w for x in (target, rows) for w in (0, 0, x.size, 2, x.data.ptr, x.size, 2)]
            yield f"a launch goes to stream {pointer}", int(stream.handle) == pointer
            yield "a launch passes its arguments", words == [*expected, 6, 2, 2]


def main() -> int:
    checks = [*calls_in_the_source(), *views_of_real_arrays(), *a_launch_up_to_the_driver()]
    for name, module in double.MODULES.items():
        checks += members_of_the_double(name, module, _REAL[name])
    failed = [what for what, holds in checks if not holds]
    for what in failed:
        print(f"not true: {what}")
    print(f"{len(checks)} checks against CuPy {cupy.__version__}, {len(failed)} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
