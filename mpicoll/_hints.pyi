"""What type checkers know about the arrays that go into a collective and come out of it.

The arguments from PyTorch and CuPy are described by protocols. A class from a library that is
missing or untyped would count as `Any`, and its parameter would then accept every mistake.
"""

from collections.abc import Sequence
from typing import Any, Generic, Protocol, Self, TypeAlias, overload

import numpy as np
import torch
from numpy.typing import NDArray
from typing_extensions import TypeVar

from mpicoll._arrays.lazy import AsyncCollectiveTensor

# A number or a list says nothing about ArrayT, and so its result is the default.
ArrayT = TypeVar("ArrayT", default=NDArray[Any])
ArrayT_co = TypeVar("ArrayT_co", bound=Any, covariant=True, default=Any)
ObjectT = TypeVar("ObjectT", default=Any)
ResultT_co = TypeVar("ResultT_co", covariant=True, default=Any)

class _AnyArray(Protocol[ArrayT_co]):
    """An array of any library.

    The result of `squeeze` has the right type for the result of a collective: it keeps the library
    and the dtype, but neither the shape nor a subclass. The other two members rule out NumPy's
    scalars and lazy results, whose `squeeze` does not give a plain array.
    """

    def squeeze(self) -> ArrayT_co: ...
    def __len__(self) -> int: ...
    @property
    def __array_priority__(self) -> float: ...

class _OtherArray(_AnyArray[ArrayT_co], Protocol[ArrayT_co]):
    """An array of PyTorch or CuPy, whose type does not name its dtype."""

    @property
    def __cuda_array_interface__(self) -> object: ...

_PlainData: TypeAlias = complex | np.generic | Sequence[Any]

#: An input whose result is an ArrayT.
Input: TypeAlias = _AnyArray[ArrayT] | ArrayMembers[ArrayT] | _PlainData

#: An array whose results belong to its library, but may have other dtypes.
ArrayOfAnyDtype: TypeAlias = (
    _OtherArray[ArrayT]
    | ArrayMembers[_OtherArray[ArrayT]]
    | NDArray[Any]
    | ArrayMembers[NDArray[Any]]
)
InputOfAnyDtype: TypeAlias = ArrayOfAnyDtype[ArrayT] | _PlainData

#: An array or a lazy result, whose type has no bearing on the type of the result.
Array: TypeAlias = _AnyArray[Any] | ArrayMembers[Any]
Integers: TypeAlias = Sequence[int | np.integer[Any]] | Array

#: A value that is not lazy.
PlainT = TypeVar("PlainT", bound=_AnyArray[Any] | _PlainData | None)

class TorchTensor(_AnyArray[Any], Protocol):
    @property
    def requires_grad(self) -> bool: ...

class TorchGroup(Protocol):
    @property
    def group_name(self) -> str: ...

class TorchMesh(Protocol):
    @property
    def mesh_dim_names(self) -> object: ...

class _TorchOpConstant(Protocol):
    @property
    def name(self) -> str: ...
    def __call__(self, factor: float) -> object: ...

class _TorchOpWithFactor(Protocol):
    @property
    def factor(self) -> object: ...

TorchOp: TypeAlias = _TorchOpConstant | _TorchOpWithFactor

class LazyTensor(torch.Tensor, AsyncCollectiveTensor[torch.Tensor]):  # type: ignore[misc, metaclass, unused-ignore]
    """The result for a tensor, which is itself a tensor. Each collective has an overload for it."""

class ArrayMembers(Generic[ArrayT_co]):
    """The members that `_arrays.lazy` adds to a lazy result in a loop, which no checker follows."""

    __slots__ = ()

    # These may give another dtype than the result has.
    @overload
    def __add__(self: ArrayMembers[NDArray[Any]], other: Any, /) -> NDArray[Any]: ...
    @overload
    def __add__(self, other: Any, /) -> ArrayT_co: ...
    __sub__ = __mul__ = __matmul__ = __truediv__ = __floordiv__ = __mod__ = __add__
    __lshift__ = __rshift__ = __and__ = __or__ = __xor__ = __add__
    __radd__ = __rsub__ = __rmul__ = __rmatmul__ = __rtruediv__ = __rfloordiv__ = __add__
    __rmod__ = __rpow__ = __rlshift__ = __rrshift__ = __rand__ = __ror__ = __rxor__ = __add__
    __lt__ = __le__ = __gt__ = __ge__ = __add__
    @overload
    def __abs__(self: ArrayMembers[NDArray[Any]]) -> NDArray[Any]: ...
    @overload
    def __abs__(self) -> ArrayT_co: ...
    @overload
    def astype(self: ArrayMembers[NDArray[Any]], *args: Any, **kwargs: Any) -> NDArray[Any]: ...
    @overload
    def astype(self, *args: Any, **kwargs: Any) -> ArrayT_co: ...
    argpartition = argsort = choose = clip = cumprod = cumsum = getfield = view = astype

    # These keep the dtype.
    def __neg__(self) -> ArrayT_co: ...
    __pos__ = __invert__ = __copy__ = __neg__
    def __deepcopy__(self, memo: Any, /) -> ArrayT_co: ...
    def __iadd__(self, other: Any, /) -> Self: ...  # type: ignore[misc]
    __isub__ = __imul__ = __imatmul__ = __itruediv__ = __ifloordiv__ = __imod__ = __iadd__
    __ipow__ = __ilshift__ = __irshift__ = __iand__ = __ior__ = __ixor__ = __iadd__
    def copy(self, *args: Any, **kwargs: Any) -> ArrayT_co: ...
    byteswap = compress = conj = conjugate = diagonal = flatten = repeat = round = copy
    to_device = copy
    @property
    def mT(self) -> ArrayT_co: ...

    # Whether these give a number or an array depends on their arguments.
    def sum(self, *args: Any, **kwargs: Any) -> Any: ...
    all = any = argmax = argmin = dot = item = max = mean = min = nonzero = prod = sum
    searchsorted = std = take = trace = var = sum

    def fill(self, *args: Any, **kwargs: Any) -> None: ...
    dump = partition = put = resize = setfield = setflags = sort = tofile = fill
    def tobytes(self, order: str = "C") -> bytes: ...
    def dumps(self) -> bytes: ...
    def get(self: ArrayMembers[_OtherArray[Any]], *args: Any, **kwargs: Any) -> NDArray[Any]: ...
    def __eq__(self, other: object, /) -> Any: ...
    def __ne__(self, other: object, /) -> Any: ...
    def __divmod__(self, other: Any, /) -> tuple[Any, Any]: ...
    def __rdivmod__(self, other: Any, /) -> tuple[Any, Any]: ...
    def __contains__(self, value: object, /) -> bool: ...
    def __setitem__(self, index: Any, value: Any, /) -> None: ...
    def __bool__(self) -> bool: ...
    def __complex__(self) -> complex: ...
    def __int__(self) -> int: ...
    __index__ = __floor__ = __ceil__ = __trunc__ = __int__
    def __dlpack_device__(self) -> Any: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def device(self) -> Any: ...
    base: Any
    ctypes: Any
    data: Any
    flags: Any
    flat: Any
    imag: Any
    real: Any
