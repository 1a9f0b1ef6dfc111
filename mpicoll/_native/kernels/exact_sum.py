"""Adding numbers to an integer accumulator, without rounding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import float64

from mpicoll._native.kernels.elements import element
from mpicoll._native.kernels.intrinsics import (
    helper,
    pointer_to,
    stack_bytes,
    words,
)
from mpicoll._native.layout import (
    ACCUMULATOR_WORDS,
    DIGIT_BITS,
    DIGITS,
    NANS,
    NEGATIVE_INFINITIES,
    POSITIVE_INFINITIES,
    WORD,
)
from mpicoll._native.word_types import NO_ADDRESS, Address

_FRACTION_BITS = 52
_FRACTION = (1 << _FRACTION_BITS) - 1
_MAGNITUDE = (1 << 63) - 1
_NON_FINITE = 0x7FF
_DIGIT = (1 << DIGIT_BITS) - 1
_BLOCK = 1024  # so many 53-bit numbers add up within an int64
_FEW = 512  # clearing and reading the bins would take longer than adding so many
_BLOCKS_PER_FLUSH = 1 << 19  # which keeps the bins from overflowing
_HALVES_PER_FLUSH = 1 << 16  # far fewer than would overflow an int64
_UNITS = 1074  # the position of 2**0 among the bits of an accumulator
_doubles = pointer_to(float64)
_INFINITY, _NAN = _NON_FINITE << _FRACTION_BITS, 0xFFF << (_FRACTION_BITS - 1)
_BIN_WORDS = 2 * _NON_FINITE  # the low and the high half of the sum, for each exponent


@helper
def _add_to_bin(bins: Address, exponent: int, value: int) -> None:
    words(bins)[2 * exponent] += value & _DIGIT
    words(bins)[2 * exponent + 1] += value >> DIGIT_BITS


@helper
def _add_similar(bins: Address, block: Address, count: int) -> bool:
    """Add a block in vectorised fixed point, if its values lie within 2**52 of each other."""
    values, largest, smallest = words(block), 0, _MAGNITUDE
    for index in range(count):
        magnitude = values[index] & _MAGNITUDE
        largest = max(largest, magnitude)
        smallest = min(smallest, magnitude if magnitude else _MAGNITUDE)
    top = largest >> _FRACTION_BITS
    bottom = top - _FRACTION_BITS
    if top == _NON_FINITE or bottom < 1 or smallest >> _FRACTION_BITS < bottom:
        return largest == 0
    high, low = 0, 0
    for index in range(count):
        bits = values[index]
        exponent, sign = (bits >> _FRACTION_BITS) & _NON_FINITE, bits >> 63
        significand = (bits & _FRACTION) | (1 << _FRACTION_BITS) if exponent else 0
        value, shift = (significand ^ sign) - sign, min(top - exponent, _FRACTION_BITS)
        high += value >> shift
        low += (value << (_FRACTION_BITS - shift)) & _FRACTION
    _add_to_bin(bins, top, high)
    _add_to_bin(bins, bottom, low)
    return True


@helper
def _add_each(bins: Address, block: Address, count: int, accumulator: Address) -> None:
    for index in range(count):
        bits = words(block)[index]
        exponent, fraction = (bits >> _FRACTION_BITS) & _NON_FINITE, bits & _FRACTION
        sign = bits >> 63
        if exponent == _NON_FINITE:
            infinities = NEGATIVE_INFINITIES if sign else POSITIVE_INFINITIES
            words(accumulator)[NANS if fraction else infinities] += 1
        else:
            significand = fraction | (1 << _FRACTION_BITS) if exponent else fraction
            if bins:
                _add_to_bin(bins, max(exponent, 1), (significand ^ sign) - sign)
            else:
                _add_to_digits(accumulator, max(exponent, 1) - 1, (significand ^ sign) - sign)


@helper
def _add_to_digits(accumulator: Address, position: int, value: int) -> None:
    digits, index, shift = words(accumulator), position // DIGIT_BITS, position % DIGIT_BITS
    low, high = (value & _DIGIT) << shift, (value >> DIGIT_BITS) << shift
    digits[index] += low & _DIGIT
    digits[index + 1] += (low >> DIGIT_BITS) + (high & _DIGIT)
    digits[index + 2] += high >> DIGIT_BITS


@helper
def _flush(bins: Address, accumulator: Address) -> None:
    for index in range(2, _BIN_WORDS):
        if words(bins)[index]:
            _add_to_digits(accumulator, index // 2 - 1 + index % 2 * DIGIT_BITS, words(bins)[index])
            words(bins)[index] = 0


@helper
def _carry(accumulator: Address) -> None:
    """Leave 31 spare bits in each digit, for the sum across ranks, and the sign in the last."""
    digits = words(accumulator)
    for index in range(DIGITS - 1):
        digits[index + 1] += digits[index] >> DIGIT_BITS
        digits[index] &= _DIGIT


@helper
def _loops(
    layout: Address, axes: int, extents: Address, strides: Address, in_any_order: bool
) -> int:
    """List the axes that have a bit in `axes`, innermost first. Returns how many loops they are."""
    ndim, n, step, count = words(layout)[0], words(extents), words(strides), 0
    for axis in range(ndim - 1, -1, -1):
        extent, stride, at = words(layout)[1 + axis], words(layout)[1 + ndim + axis], count
        if axes >> axis & 1 and extent != 1:
            while in_any_order and at and abs(step[at - 1]) > abs(stride):
                n[at], step[at], at = n[at - 1], step[at - 1], at - 1
            n[at], step[at], count = extent, stride, count + 1
    if not count:
        n[0], step[0] = 1, 0
    last = 0
    for at in range(1, count):
        if step[at] == n[last] * step[last]:
            n[last] *= n[at]
        else:
            last += 1
            n[last], step[last] = n[at], step[at]
    return last + 1


@helper
def _product(extents: Address, count: int) -> int:
    total = 1
    for level in range(count):
        total *= words(extents)[level]
    return total


@helper
def _offset(position: int, extents: Address, strides: Address, count: int) -> int:
    offset = 0
    for level in range(count):
        position, index = divmod(position, words(extents)[level])
        offset += index * words(strides)[level]
    return offset


def _adder_of_integers(is_signed: bool) -> Any:
    """For those of 64 bits, which float64 would round. Their two halves are summed apart."""
    high_mask = -1 if is_signed else _DIGIT

    def add_all(
        source: Address, extents: Address, strides: Address, levels: int, bins: Address, to: Address
    ) -> None:
        extent, stride = words(extents)[0], words(strides)[0]
        low, high, held = 0, 0, 0
        for line in range(_product(extents + WORD, levels - 1) if extent else 0):
            start = source + _offset(line, extents + WORD, strides + WORD, levels - 1)
            for done in range(0, extent, _BLOCK):
                length = min(_BLOCK, extent - done)
                for at in range(done, done + length):
                    value = words(start + at * stride)[0]
                    low += value & _DIGIT
                    high += (value >> DIGIT_BITS) & high_mask
                held += length
                if held >= _HALVES_PER_FLUSH:
                    _add_halves(to, low, high)
                    low, high, held = 0, 0, 0
        _add_halves(to, low, high)

    return helper(add_all)


@helper
def _add_halves(accumulator: Address, low: int, high: int) -> None:
    _add_to_digits(accumulator, _UNITS, low)
    _add_to_digits(accumulator, _UNITS + DIGIT_BITS, high)
    _carry(accumulator)


def _adder_of_floats(part_type: str) -> Any:
    """For all types whose values float64 holds exactly."""
    kind = element(part_type)
    read, widen, is_plain = pointer_to(kind.stored), kind.widen, part_type == "float64"

    @helper
    def add_all(
        source: Address, extents: Address, strides: Address, levels: int, bins: Address, to: Address
    ) -> None:
        extent, stride, buffer = words(extents)[0], words(strides)[0], stack_bytes(_BLOCK * WORD)
        lines, held, blocks = _product(extents + WORD, levels - 1), 0, 0
        for line in range(lines if extent else 0):
            start, done = source + _offset(line, extents + WORD, strides + WORD, levels - 1), 0
            while done < extent:
                length, block = min(_BLOCK - held, extent - done), start + done * stride
                done += length
                is_last = done == extent and line == lines - 1
                if held or not (is_plain and stride == WORD and (length == _BLOCK or is_last)):
                    for at in range(length):
                        _doubles(buffer)[held + at] = widen(read(block + at * stride)[0])
                    block = buffer
                held += length
                if held == _BLOCK or is_last:
                    if not (bins and _add_similar(bins, block, held)):
                        _add_each(bins, block, held, to)
                    held, blocks = 0, blocks + 1
                    if bins and (is_last or not blocks % _BLOCKS_PER_FLUSH):
                        _flush(bins, to)
        _carry(to)

    return add_all


def accumulate(part_type: str) -> Callable[..., int]:
    """A Prologue that fills an accumulator for each of `parts` of each position that is kept."""
    part_bytes, is_long = element(part_type).nbytes, part_type in ("int64", "uint64")
    add_all = _adder_of_integers(part_type == "int64") if is_long else _adder_of_floats(part_type)

    def kernel(
        target: Address, source: Address, layout: Address, summed_axes: int, parts: int
    ) -> int:
        room = (words(layout)[0] + 1) * WORD
        extents, strides = stack_bytes(room), stack_bytes(room)
        kept_extents, kept_strides = stack_bytes(room), stack_bytes(room)
        levels = _loops(layout, summed_axes, extents, strides, True)
        kept_levels = _loops(layout, ~summed_axes, kept_extents, kept_strides, False)
        bins = stack_bytes(_BIN_WORDS * WORD) if _product(extents, levels) > _FEW else NO_ADDRESS
        for index in range(_BIN_WORDS if bins else 0):
            words(bins)[index] = 0
        for position in range(_product(kept_extents, kept_levels)):
            first = source + _offset(position, kept_extents, kept_strides, kept_levels)
            for part in range(parts):
                for index in range(ACCUMULATOR_WORDS):
                    words(target)[index] = 0
                add_all(first + part * part_bytes, extents, strides, levels, bins, target)
                target += ACCUMULATOR_WORDS * WORD
        return 0

    return kernel


@helper
def _rounded_magnitude(accumulator: Address) -> int:
    """The bits of the nearest float64, ties to even. The digits are carried, and not negative."""
    digits, top = words(accumulator), DIGITS - 1
    while top and not digits[top]:
        top -= 1
    length = 0
    while digits[top] >> length:
        length += 1
    dropped = max(top * DIGIT_BITS + length - _FRACTION_BITS - 1, 0)
    if dropped >= _NON_FINITE - 1:
        return _INFINITY
    kept, rest = 0, 0  # with the first dropped bit, and all below it
    for index in range(top + 1):
        shift = index * DIGIT_BITS - (dropped - 1)
        if shift >= 0:
            kept += digits[index] << shift
        else:
            kept += digits[index] >> min(-shift, DIGIT_BITS)
            rest |= digits[index] & ((1 << min(-shift, DIGIT_BITS)) - 1)
    is_rounded_up = kept & 1 and (rest or kept & 2)
    return (dropped << _FRACTION_BITS) + (kept >> 1) + (1 if is_rounded_up else 0)


@helper
def _round_to(accumulator: Address, target: Address) -> None:
    """Set a float64 from the accumulator, whose digits are changed."""
    digits, total = words(accumulator), words(target)
    up, down = digits[POSITIVE_INFINITIES], digits[NEGATIVE_INFINITIES]
    _carry(accumulator)
    is_negative = down > 0 if up or down else digits[DIGITS - 1] < 0
    for index in range(DIGITS if digits[DIGITS - 1] < 0 else 0):
        digits[index] = -digits[index]
    _carry(accumulator)
    bits = _INFINITY if up or down else _rounded_magnitude(accumulator)
    total[0] = _NAN if digits[NANS] or (up and down) else bits | (~_MAGNITUDE if is_negative else 0)


def round_all(accumulators: Address, totals: Address, count: int) -> int:
    for index in range(count):
        _round_to(accumulators + index * ACCUMULATOR_WORDS * WORD, totals + index * WORD)
    return 0
