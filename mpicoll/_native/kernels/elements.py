"""The arithmetic of reductions, one element at a time."""

from __future__ import annotations

from typing import Any, NamedTuple

import numba
from numba import float32, int32, types, uint16, uint32

from mpicoll._model.arithmetic import Custom
from mpicoll._native.kernels.intrinsics import float16_instructions, helper, reinterpret

_bits_of = reinterpret(float32, uint32)
_float_of = reinterpret(uint32, float32)
NOT_A_TIME = -(2**63)
#: It stands for a product that int64 cannot hold.
NOT_A_PRODUCT = -(2**63)


class Element(NamedTuple):
    """A type as it is stored, and the type in which it is combined."""

    stored: Any
    nbytes: int
    working: Any
    working_bytes: int
    widen: Any
    narrow: Any
    name: str


@helper
def _same(value: Any) -> Any:
    return value


@helper
def _truth(value: Any) -> Any:
    return types.uint8(value != 0)


@helper
def _widen_float16(half: Any) -> Any:
    shifted = uint32((uint32(half) & 0x7FFF) << 13)
    exponent = uint32(shifted & 0x0F800000)
    if exponent == 0:  # subnormal: give it a leading one, then subtract that
        bits = _bits_of(_float_of(uint32(shifted + (113 << 23))) - float32(2.0**-14))
    elif exponent == 0x0F800000:
        bits = uint32(shifted | 0x7F800000)
    else:
        bits = uint32(shifted + (112 << 23))
    return _float_of(uint32(bits | uint32((uint32(half) & 0x8000) << 16)))


@helper
def _narrow_float16(value: Any) -> Any:
    bits = _bits_of(value)
    size = int32(bits & 0x7FFFFFFF)
    if size > 0x7F800000:
        half = uint32(0x7E00)
    elif size >= 143 << 23:
        half = uint32(0x7C00)
    elif size < 113 << 23:  # subnormal: adding 0.5 rounds at the right place
        half = uint32(_bits_of(_float_of(uint32(size)) + float32(0.5)) - 0x3F000000)
    else:
        half = uint32(uint32(size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13)
    return uint16(half | uint32((bits >> 16) & 0x8000))


@helper
def _widen_bfloat16(half: Any) -> Any:
    return _float_of(uint32(uint32(half) << 16))


@helper
def _narrow_bfloat16(value: Any) -> Any:
    bits = _bits_of(value)
    rounded = uint16(uint32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    return rounded if value == value else uint16(0x7FC0)


@helper
def _checked_product(a: int, b: int) -> int:
    """No factor but 0 makes a product smaller, so the outcome does not depend on their order."""
    if a == 0 or b == 0:
        return 0
    if NOT_A_PRODUCT in (a, b) or abs(a) > (2**63 - 1) // abs(b):
        return NOT_A_PRODUCT
    return a * b


def element(name: str) -> Element:
    return Element(*_storage(name), name)


def _storage(name: str) -> tuple[Any, int, Any, int, Any, Any]:
    if name == "float16" and (instructions := float16_instructions()):
        return uint16, 2, float32, 4, *instructions
    if name in ("float16", "portable_float16"):
        return uint16, 2, float32, 4, _widen_float16, _narrow_float16
    if name == "bfloat16":
        return uint16, 2, float32, 4, _widen_bfloat16, _narrow_bfloat16
    if name == "bool":
        return types.uint8, 1, types.uint8, 1, _truth, _same
    if name == "located":  # an ordering key, an index, and the bits of the value
        triple = types.UniTuple(types.int64, 3)
        return triple, 24, triple, 24, _same, _same
    kind = types.int64 if name == "time" else getattr(types, name.removeprefix("truth_of_"))
    widen = helper(lambda value: kind(value != 0)) if name.startswith("truth_of_") else _same
    return kind, kind.bitwidth // 8, kind, kind.bitwidth // 8, widen, _same


def combiner(op: str, kind: Element) -> Any:
    """The binary function of `op`. Ours commute to the bit, except for the payload of a NaN."""
    working = kind.working
    if isinstance(op, Custom):
        function, seen_as = compiled_op(op, kind)
        return helper(lambda a, b: working(seen_as(function(seen_as(a), seen_as(b)))))
    if op == "checked_product":
        return _checked_product
    if kind.name == "time" and op == "max":  # NaT is the lowest integer, so `min` needs no care
        return helper(lambda a, b: NOT_A_TIME if min(a, b) == NOT_A_TIME else max(a, b))
    if isinstance(working, types.UniTuple):
        return helper(lambda a, b: a if a[0] < b[0] or (a[0] == b[0] and a[1] <= b[1]) else b)
    if isinstance(working, types.Float) and op in ("min", "max"):
        return _float_extreme(op == "min", working)
    return helper(
        {
            "sum": lambda a, b: working(a + b),
            "product": lambda a, b: working(a * b),
            "min": lambda a, b: a if a < b else b,
            "max": lambda a, b: a if a > b else b,
            "band": lambda a, b: working(a & b),
            "bor": lambda a, b: working(a | b),
            "bxor": lambda a, b: working(a ^ b),
            "last": lambda a, b: b,
        }[op]
    )


def compiled_op(op: Custom, kind: Element) -> tuple[Any, Any]:
    """The caller's function, and the type that it takes. Raises TypeError with the reason."""
    seen_as = types.boolean if kind.name == "bool" else kind.working
    plain = getattr(op.function, "py_func", op.function)
    try:
        function = numba.njit((seen_as, seen_as), error_model="numpy")(plain)
    except Exception as error:  # Numba has many kinds
        raise TypeError(f"Numba cannot compile it: {error}") from None
    result = function.nopython_signatures[0].return_type
    families = (types.Boolean, types.Integer, types.Float, types.Complex)
    ranks = [
        next((at for at, x in enumerate(families) if isinstance(t, x)), 4)
        for t in (result, seen_as)
    ]
    if ranks[0] > max(ranks[1], 1):
        raise TypeError(f"it returns {result}, which an element cannot hold")
    return function, seen_as


def _float_extreme(lowest: bool, working: Any) -> Any:
    integer = getattr(types, f"int{working.bitwidth}")
    bits_of, float_of = reinterpret(working, integer), reinterpret(integer, working)

    def extreme(a: Any, b: Any) -> Any:
        if a == b:  # the zeros: -0.0 counts as the smaller
            both = bits_of(a) | bits_of(b) if lowest else bits_of(a) & bits_of(b)
            return float_of(integer(both))
        return a if (a != a) | (a < b if lowest else a > b) else b

    return helper(extreme)


def nan_unifier(working: Any) -> Any:
    """A function that maps every NaN to the same one. Which NaN survives depends on order."""
    nan = float("nan")
    if isinstance(working, types.Float):
        return helper(lambda value: value if value == value else working(nan))
    if isinstance(working, types.Complex):
        part = nan_unifier(working.underlying_float)
        return helper(lambda value: working(complex(part(value.real), part(value.imag))))
    return _same


def divider(working: Any) -> Any:
    if isinstance(working, types.Float):
        return helper(lambda value, divisor: value / working(divisor))
    return helper(lambda value, divisor: value)
