"""Reduce ops: their spellings, and the dtypes that each accepts."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from mpicoll import _mpi
from mpicoll._arguments import broadcasts_to
from mpicoll._arrays.lazy import wait_tensor
from mpicoll._arrays.meaning import plain_array
from mpicoll._hints import Input, TorchOp
from mpicoll._model import user_functions
from mpicoll._model.arithmetic import BITWISE_OPS, LOGICAL_OPS, Custom, accumulation_dtype, is_half
from mpicoll._model.quoting import shown
from mpicoll._mpi import MPI
from mpicoll._native import capi
from mpicoll._native.loader import load
from mpicoll._native.memory import pool

OpName = Literal[
    "sum", "avg", "mean", "product", "prod", "min", "max",
    "band", "bor", "bxor", "land", "lor", "lxor",
]  # fmt: skip
ReduceOpLike: TypeAlias = "OpName | ReduceOp | MPI.Op | TorchOp"


class ReduceOp:
    """The ways in which a reduction can combine the ranks' values.

    Wherever a function takes `reduceOp`, you may pass a name such as "sum", a constant such as
    `ReduceOp.SUM`, or mpi4py's `MPI.SUM`. The ops are:

    - "sum" and "product" (or "prod") take booleans and all numbers.
    - "avg" (or "mean") takes floats and complex numbers.
    - "min" and "max" take booleans, real numbers, datetimes and time deltas. They propagate NaN and
      NaT, and count -0.0 as less than 0.0.
    - The bitwise "band", "bor" and "bxor" take booleans and integers.
    - The logical "land", "lor" and "lxor" take booleans and integers, and give 0 or 1 in the
      input's dtype.
    - `ReduceOp.PREMUL_SUM` makes a weighted sum, and `ReduceOp.custom` an op of your own.

    Notes
    -----
    The numbers may be integers of 8 to 64 bits, float16, `ml_dtypes.bfloat16`, float32, float64,
    complex64 or complex128. The two 16-bit floats are accumulated in float32, and rounded once.

    NumPy's integers wrap around when they overflow. On NumPy's booleans, "sum" and "max" mean OR,
    and "product" and "min" mean AND.

    Python's own `bool` and `int` give Python's answer, so a sum of `bool` values counts them. Such
    a sum, and a product of `int` values, is an int64. If it might not fit, the wait raises an
    `OverflowError` that is also a `CollectiveError`. For a sum on N ranks, each integer must be
    below 2⁶³ / N, rounded down to a power of two. For larger numbers, pass `float(x)` or use
    `exact_sum`.

    Examples
    --------
    >>> all_reduce(np.ones(2), ReduceOp.PREMUL_SUM(rank + 0.5), WORLD).tolist()
    [2.0, 2.0]
    """

    __module__ = "mpicoll"
    __slots__ = ("_factor", "_name")

    SUM: ClassVar[ReduceOp]
    AVG: ClassVar[ReduceOp]
    PRODUCT: ClassVar[ReduceOp]
    MIN: ClassVar[ReduceOp]
    MAX: ClassVar[ReduceOp]
    BAND: ClassVar[ReduceOp]
    BOR: ClassVar[ReduceOp]
    BXOR: ClassVar[ReduceOp]
    LAND: ClassVar[ReduceOp]
    LOR: ClassVar[ReduceOp]
    LXOR: ClassVar[ReduceOp]

    def __init__(self, _name: str, _factor: Any = None) -> None:
        self._name, self._factor = _name, _factor

    @staticmethod
    def PREMUL_SUM(factor: Input[Any]) -> ReduceOp:
        """Make an op that sums `factor * input` over the ranks.

        Parameters
        ----------
        factor : number or array
            It must broadcast to the input's shape, and may differ between ranks.

        Returns
        -------
        ReduceOp
            The op. A collective raises `TypeError` if its input's dtype cannot hold the factor.

        Raises
        ------
        TypeError
            If `factor` is not numeric.

        Examples
        --------
        >>> all_reduce(10.0, ReduceOp.PREMUL_SUM(0.25 if rank == 0 else 0.5), WORLD).tolist()
        7.5
        """
        if type(factor) is not float and not hasattr(factor, "dtype"):
            kind = np.asarray(factor).dtype.kind
            if kind not in "biufc" and not isinstance(factor, int):
                raise TypeError(
                    f"ReduceOp.PREMUL_SUM: factor={shown(factor)} "
                    "must be a number or a numeric array"
                )
        return Premultiplier("premul_sum", factor)

    @staticmethod
    def custom(function: Callable[[Any, Any], Any]) -> ReduceOp:
        """Make an op from your own function of two elements.

        Parameters
        ----------
        function : callable
            A Python or `numba.njit` function `function(a, b)`. It must be associative, but need not
            be commutative, since it is applied in rank order. It may neither raise nor allocate.

        Returns
        -------
        ReduceOp
            The op, which has no gradient. It keeps the values that the function's globals have now.

        Raises
        ------
        TypeError
            If `function` is another kind of callable, such as a ufunc.

        Notes
        -----
        Numba compiles the function once for each dtype in every run, and it computes in that dtype.
        Ranks whose functions differ in their code, or in the numbers that they read, get
        `CollectiveMismatch`.

        Examples
        --------
        >>> first_nonzero = ReduceOp.custom(lambda a, b: a if a else b)
        >>> all_reduce([rank, 7 + rank], first_nonzero, WORLD).tolist()
        [1, 7]
        """
        if not inspect.isfunction(getattr(function, "py_func", function)):
            raise TypeError(
                f"ReduceOp.custom: function={shown(function)} must be a Python or njit function; "
                "wrap it, as in lambda a, b: function(a, b)"
            )
        op = CustomOp(_custom_name(function))
        op._function = function
        return op

    def __repr__(self) -> str:
        factor = "" if self._factor is None else f"({self._factor!r})"
        return f"ReduceOp.{self._name.upper()}{factor}"

    def __reduce__(self) -> Any:
        if self._factor is None:
            return getattr, (ReduceOp, self._name.upper())
        return ReduceOp.PREMUL_SUM, (self._factor,)


class Premultiplier(ReduceOp):
    """An op with a factor. A launch knows it by this type."""

    __slots__ = ()


class CustomOp(ReduceOp):
    __slots__ = ("_function",)
    _function: Callable[[Any, Any], Any]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CustomOp) and other._name is self._name

    def __hash__(self) -> int:
        return hash(self._name)

    def __repr__(self) -> str:
        return f"ReduceOp.custom({self._function.__name__})"

    def __reduce__(self) -> Any:
        return ReduceOp.custom, (self._function,)


#: By `user_functions.identity`. This keeps the names alive, as the keys of plans need.
_custom_names: dict[Hashable, Custom] = {}


def _custom_name(function: Callable[[Any, Any], Any]) -> Custom:
    if (name := _custom_names.get(key := user_functions.identity(function))) is None:
        name = Custom(f"custom({function.__name__}, digest {user_functions.digest(function)})")
        name.function = user_functions.frozen(function)
    return _custom_names.setdefault(key, name)


def release_functions() -> None:
    """At exit. Through a helper, a function refers to the program's globals and its open files."""
    for name in _custom_names.values():
        capi.keep_forever(name).function = _released
    _custom_names.clear()


def _released(a: Any, b: Any) -> Any:
    raise TypeError("the op was made before the program began to exit; make it again")


_INEXACT = (np.float32, np.float64, np.complex64, np.complex128)
_NUMBERS = (int, float, complex, np.number)
_FLOAT32_MAX = float(np.finfo(np.float32).max)
CANONICAL_NAMES = ("sum", "avg", "product", "min", "max", *BITWISE_OPS, *LOGICAL_OPS)
_BY_NAME = {name: ReduceOp(name) for name in CANONICAL_NAMES}
for _op in _BY_NAME.values():
    setattr(ReduceOp, _op._name.upper(), _op)
_BY_NAME |= {"prod": ReduceOp.PRODUCT, "mean": ReduceOp.AVG}


@functools.cache
def _by_mpi_handle() -> dict[int, ReduceOp]:
    names = ("SUM", "PROD", "MIN", "MAX", "BAND", "BOR", "BXOR", "LAND", "LOR", "LXOR")
    return {getattr(MPI, name).handle: _BY_NAME[name.lower()] for name in names}


#: Front ends add functions that turn their own ops into ours, and return None for the rest.
op_converters: list[Callable[[Any], ReduceOp | None]] = []


def resolve_op(call: str, op: object) -> ReduceOp:
    if isinstance(op, str):
        if found := _BY_NAME.get(op) or _BY_NAME.get(op.strip().lower()):
            return found
        fix = f"use one of {', '.join(CANONICAL_NAMES)}, or ReduceOp.PREMUL_SUM(factor)"
        if op.strip().lower() in ("minloc", "maxloc"):
            fix = f"write all_reduce_loc(value, index, {op.strip().lower()[:3]!r}, group)"
        raise ValueError(f"{call}: reduceOp={shown(op)} is unknown; {fix}")
    if isinstance(op, ReduceOp):
        return op
    if _mpi.is_imported() and isinstance(op, MPI.Op):
        if found := _by_mpi_handle().get(op.handle):
            return found
        if op in (MPI.MINLOC, MPI.MAXLOC):
            name = "min" if op == MPI.MINLOC else "max"
            raise ValueError(
                f"{call}: reduceOp=MPI.{name.upper()}LOC needs a value and an index; write "
                f"value, index = all_reduce_loc(value, index, {name!r}, group)"
            )
        raise ValueError(
            f"{call}: reduceOp is an MPI op that has no counterpart here; use MPI.SUM, PROD, MIN, "
            "MAX, BAND, BOR, BXOR, LAND, LOR or LXOR, or else ReduceOp.custom(function)"
        )
    for convert in op_converters:
        if found := convert(op):
            return found
    if op is ReduceOp.PREMUL_SUM:
        raise TypeError(f"{call}: reduceOp lacks its factor; write ReduceOp.PREMUL_SUM(factor)")
    raise TypeError(
        f"{call}: reduceOp={shown(op)} must be a name such as 'sum', a ReduceOp or an MPI op"
        + "; for a function, write ReduceOp.custom(function)" * callable(op)
        + "; the result is returned, or goes to out=" * isinstance(op, np.ndarray)
    )


def op_argument(call: str, given: object) -> str | ReduceOp:
    """An op as a collective's first argument: its name, unless it has a factor."""
    op = resolve_op(call, given)
    return op._name if op._factor is None else op


def number_kind(dtype: np.dtype[Any]) -> str:
    """NumPy's kind letter for a dtype that can be reduced, and "" for any other."""
    if is_half(dtype):
        return "f"
    return dtype.kind if dtype.kind in "biu" or dtype.type in _INEXACT else ""


def check_reducible(call: str, op: str, dtype: np.dtype[Any]) -> None:
    kind = number_kind(dtype)
    if dtype.kind in "Mm" and op in ("min", "max"):
        return
    if dtype.kind in "Mm":
        fix = "times have only min and max; view it as int64"
    elif not kind:
        fix = "convert it to bool, an integer, float16/32/64, bfloat16 or complex64/128"
    elif op == "avg" and kind in "biu":
        fix = "convert it to a float dtype, or use 'sum' and divide"
    elif op in BITWISE_OPS and kind in "fc":
        fix = "bitwise ops take integers and bool; view it as an integer dtype"
    elif op in LOGICAL_OPS and kind in "fc":
        fix = "logical ops take bool and integers; pass x != 0"
    elif op in ("min", "max") and kind == "c":
        fix = "complex numbers have no order; reduce their absolute values or their parts"
    elif not (isinstance(op, Custom) and (fix := _why_not_compiled(op, dtype))):
        return
    raise TypeError(f"{call}: reduceOp={op!r} cannot reduce an input of dtype {dtype}; {fix}")


def _why_not_compiled(op: Custom, dtype: np.dtype[Any]) -> str:
    """Every rank compiles it, so that those that would not apply it refuse it too."""
    try:
        load("reduce.fold", op, dtype.name, dtype.name)
    except TypeError as error:
        return f"change its function, since {error}"
    return ""


def combining_op(call: str, given: object) -> str:
    """An op that needs no count of its sources, and no factor."""
    op = resolve_op(call, given)._name
    if op in ("avg", "premul_sum"):
        raise ValueError(
            f"{call}: reduceOp={shown(given)} is not offered here; use 'sum', and scale it"
        )
    return op


def factor_for(call: str, op: ReduceOp, dtype: np.dtype[Any]) -> np.ndarray:
    """The factor of a premul_sum as an array of the dtype in which `dtype` accumulates."""
    if isinstance(op._factor, float) and dtype.type in _INEXACT and abs(op._factor) < _FLOAT32_MAX:
        return np.array(op._factor, dtype)  # a time step, say, which is new at every call
    check_reducible(call, op._name, dtype)
    if isinstance(op._factor, _NUMBERS) and op._factor:  # the zeros are equal, but not the same
        factor = _cast_number(op._factor, dtype, accumulation_dtype(dtype))
    else:
        given = wait_tensor(op._factor)
        if not isinstance(given, _NUMBERS):
            given = plain_array(call, given, "the factor of PREMUL_SUM")
        factor = exact_cast(given, dtype, accumulation_dtype(dtype))
    if factor is None:
        raise TypeError(
            f"{call}: the input's dtype {dtype} cannot hold the factor of "
            f"ReduceOp.PREMUL_SUM({shown(op._factor)}); "
            "convert the input to a dtype that can"
        )
    return factor


def check_factor_shape(call: str, factor: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if not broadcasts_to(factor, shape):
        raise ValueError(
            f"{call}: the factor of PREMUL_SUM has shape {factor}, "
            f"but must broadcast to the input's shape {shape}"
        )


def with_factors(op: ReduceOp, arrays: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...] | None:
    """Each array followed by the op's number. None leaves it, and any error, to the slow path."""
    if not isinstance(op._factor, _NUMBERS):
        return None
    inputs: list[np.ndarray] = []
    try:
        for array in arrays:
            inputs += array, factor_for("", op, array.dtype)
    except TypeError:
        return None
    return tuple(inputs)


def premultiplied(call: str, op: ReduceOp, array: np.ndarray) -> tuple[np.ndarray, ...]:
    """The array and a factor to apply as it is captured, or else the products."""
    factor = factor_for(call, op, array.dtype)
    if not factor.ndim:
        return array, factor
    check_factor_shape(call, factor.shape, array.shape)
    if factor.size == 1:
        return array, factor.reshape(())
    product = pool.empty(array.shape, accumulation_dtype(array.dtype))
    with np.errstate(all="ignore"):
        return (np.multiply(array, factor, out=product, dtype=product.dtype),)


def exact_cast(value: Any, dtype: np.dtype[Any], to: np.dtype[Any]) -> np.ndarray | None:
    """`value` as an array of `to`, or None if numeric `dtype` cannot hold it. Floats may round."""
    given, kind = np.asarray(value), number_kind(dtype)
    if isinstance(value, int) and given.dtype.hasobject and value.bit_length() < 1024:
        given = np.asarray(float(value) if kind in "fc" else np.nan)
    if not number_kind(given.dtype) and given.dtype.kind not in "fc":
        return None
    if given.dtype.kind == "c" and kind != "c":
        if given.imag.any():
            return None
        given = given.real
    with np.errstate(all="ignore"):
        held = given.astype(dtype)
        lost = held != given if kind in "biu" else np.isfinite(given) & ~np.isfinite(held)
        return None if lost.any() else given.astype(to)


_cast_number = functools.lru_cache(typed=True)(exact_cast)
