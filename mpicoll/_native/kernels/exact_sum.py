"""Adding float64 values to an integer accumulator, without rounding."""

from __future__ import annotations

from mpicoll._native.kernels.intrinsics import data_of, helper, stack_bytes, words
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
            _add_to_bin(bins, max(exponent, 1), (significand ^ sign) - sign)


@helper
def _add_to_digits(accumulator: int, position: int, value: int) -> None:
    digits, index, shift = words(accumulator), position // DIGIT_BITS, position % DIGIT_BITS
    low, high = (value & _DIGIT) << shift, (value >> DIGIT_BITS) << shift
    digits[index] += low & _DIGIT
    digits[index + 1] += (low >> DIGIT_BITS) + (high & _DIGIT)
    digits[index + 2] += high >> DIGIT_BITS


def accumulate(arrays: Arrays, count: int) -> int:
    """Add `count` < 2**30 contiguous values of `arrays[1]` to the accumulator `arrays[0]`."""
    accumulator, values = data_of(arrays, 0), data_of(arrays, 1)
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
    # Carrying leaves 31 spare bits in each digit, for the sum across ranks.
    digits = words(accumulator)
    for index in range(DIGITS - 1):
        digits[index + 1] += digits[index] >> DIGIT_BITS
        digits[index] &= _DIGIT
    return 0
