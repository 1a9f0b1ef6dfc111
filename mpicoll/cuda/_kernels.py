"""The CUDA kernels. CuPy's compiler builds one for each op and dtype that a program uses."""

from __future__ import annotations

import functools
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from mpicoll._model import arithmetic
from mpicoll._native.device_layout import ARGUMENT_WORDS
from mpicoll.cuda._device import Gpu, cupy

#: The rows that a thread of sorting.cu takes.
CHUNK = 128

_FUNCTIONS = {"min": "least", "max": "greatest"}
_C_TYPES = {
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned int",
    "uint64": "unsigned long long",
    "float32": "float",
    "float64": "double",
    "complex64": "Complex<float>",
    "complex128": "Complex<double>",
}


class Kernel(NamedTuple):
    file: str
    definitions: str

    def compiled(self) -> bytes:
        """For the current GPU. RawKernel would not do, since it flushes subnormals to zero."""
        source = self.definitions + resources.files(__package__).joinpath(self.file).read_text()
        options = ("--std=c++17", "--fmad=false")  # a fused product would round unlike the host's
        image: bytes = cupy.cuda.compiler.compile_using_nvrtc(
            source, options, cache_in_memory=True
        )[0]
        return image


def _kernel(file: str, **macros: Any) -> Kernel:
    return Kernel(file, "".join(f"#define {name} {value}\n" for name, value in macros.items()))


COPY = _kernel("boxes.cu", WORDS=ARGUMENT_WORDS, COPY=1)


@functools.cache
def fold(op: str, target: np.dtype[Any], first: np.dtype[Any], other: np.dtype[Any]) -> Kernel:
    """The three dtypes accumulate in the same one."""
    plain, dtypes = arithmetic.simplify(op, first), dict(TARGET=target, FIRST=first, OTHER=other)  # noqa: C408
    elements = {name: _element(op, dtype) for name, dtype in dtypes.items()}
    return _kernel(
        "boxes.cu", WORDS=ARGUMENT_WORDS, OP=_FUNCTIONS.get(plain.op, plain.op), **elements
    )


def _element(op: str, dtype: np.dtype[Any]) -> str:
    plain, unsigned = arithmetic.simplify(op, dtype), f"uint{8 * dtype.itemsize}"
    if arithmetic.is_half(dtype):
        return dtype.name.capitalize()
    if plain.is_on_truths:
        return f"Truth<{_C_TYPES[unsigned]}>"
    is_signless = dtype.kind == "i" and op not in ("min", "max")
    return f"Plain<{_C_TYPES[unsigned if is_signless else dtype.name]}>"


def sorting(dest: np.dtype[Any]) -> Kernel:
    return _kernel("sorting.cu", CHUNK=CHUNK, DEST=_C_TYPES[dest.name])


@functools.cache
def loaded(kernel: Kernel, gpu: Gpu) -> Any:
    """Its function on that GPU, which must be current."""
    module = cupy.cuda.Module()
    module.load(kernel.compiled())
    return module.get_function("work")
