"""Adding float64 values to an integer accumulator, without rounding."""

from __future__ import annotations

from mpicoll._native.kernels.intrinsics import helper, stack_bytes, words
from mpicoll._native.kernels.objects import data_of
from mpicoll._native.layout import (
    DIGIT_BITS,
    DIGITS,
    NANS,
    NEGATIVE_INFINITIES,
    POSITIVE_INFINITIES,
    WORD,
    Arrays,
)

_FRACTION_BITS = 52
_FRACTION = (1 << _FRACTION_BITS) - 1
_MAGNITUDE = (1 << 63) - 1
_NON_FINITE = 0x7FF
_DIGIT = (1 << DIGIT_BITS) - 1
_BLOCK = 1024  # so many 53-bit numbers add up within an int64
_FEW = 512
_INFINITY, _NAN = _NON_FINITE << _FRACTION_BITS, 0xFFF << (_FRACTION_BITS - 1)
_BIN_WORDS = 2 * _NON_FINITE  # the low and the high half of the sum, for each exponent


@helper
def _add_to_bin(bins: int, exponent: int, value: int) -> None:
    words(bins)[2 * exponent] += value & _DIGIT
    words(bins)[2 * exponent + 1] += value >> DIGIT_BITS


@helper
def _add_similar(bins: int, block: int, count: int) -> bool:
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
def _add_each(bins: int, block: int, count: int, accumulator: int) -> None:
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
def _add_to_digits(accumulator: int, position: int, value: int) -> None:
    digits, index, shift = words(accumulator), position // DIGIT_BITS, position % DIGIT_BITS
    low, high = (value & _DIGIT) << shift, (value >> DIGIT_BITS) << shift
    digits[index] += low & _DIGIT
    digits[index + 1] += (low >> DIGIT_BITS) + (high & _DIGIT)
    digits[index + 2] += high >> DIGIT_BITS


@helper
def _add_many(values: int, count: int, accumulator: int) -> None:
    bins = stack_bytes(_BIN_WORDS * WORD)
    for index in range(_BIN_WORDS):
        words(bins)[index] = 0
    done = 0
    while done < count:
        length = min(_BLOCK, count - done)
        if not _add_similar(bins, values + done * WORD, length):
            _add_each(bins, values + done * WORD, length, accumulator)
        done += length
    for index in range(2, _BIN_WORDS):
        if words(bins)[index]:
            _add_to_digits(accumulator, index // 2 - 1 + index % 2 * DIGIT_BITS, words(bins)[index])


@helper
def _carry(accumulator: int) -> None:
    """Leave 31 spare bits in each digit, for the sum across ranks, and the sign in the last."""
    digits = words(accumulator)
    for index in range(DIGITS - 1):
        digits[index + 1] += digits[index] >> DIGIT_BITS
        digits[index] &= _DIGIT


def accumulate(arrays: Arrays, count: int) -> int:
    """Add `count` < 2**30 contiguous values of `arrays[1]` to the accumulator `arrays[0]`."""
    accumulator, values = data_of(arrays, 0), data_of(arrays, 1)
    if count <= _FEW:  # clearing and reading the bins would take longer
        _add_each(0, values, count, accumulator)
    else:
        _add_many(values, count, accumulator)
    _carry(accumulator)
    return 0


@helper
def _rounded_magnitude(accumulator: int) -> int:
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


def round_to(accumulator: int, target: int) -> int:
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
    return 0
