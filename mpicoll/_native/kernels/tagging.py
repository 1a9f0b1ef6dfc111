"""A call's tag as the ranks compare it, and as they show it to each other.

The tag is no part of a plan, so one that changes at every step costs no more than a constant one.
"""

from __future__ import annotations

from numba import types

from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.intrinsics import (
    helper,
    pointer_to,
    stack_bytes,
    words,
)
from mpicoll._native.layout import DESCRIPTION_WORDS, WORD
from mpicoll._native.word_types import NULL, Address, Object

_bytes = pointer_to(types.uint8)
_MULTIPLIER = 0x2545F4914F6CDD1D
_OPENING, _CLOSING, _ELLIPSIS, _DIGEST_FOLLOWS = (
    int.from_bytes(text, "little") for text in (b", tag '", b"'", b"...", b" #")
)
_DIGIT_ZERO = ord("0")
#: A longer tag is shown by its two ends and its digest, which take the same room.
_SHOWN_WORDS, _WORDS_OF_AN_END = 9, 3


@helper
def _word_of(text: Address, nbytes: int) -> int:
    """The first word of a text of so many bytes, padded with zeros."""
    if nbytes >= WORD:
        return words(text)[0]
    word = 0
    for index in range(nbytes):
        word |= _bytes(text)[index] << 8 * index
    return word


@helper
def read(handle: Object) -> bool:
    """Set the fields of an operation that follow from its tag. It needs the GIL, and may raise."""
    operation = py.operation_at(handle)
    operation.tag_bytes = operation.tag_digest = 0
    if not py.size_of(operation.tag):
        return True
    size = stack_bytes(WORD)
    text = py.utf8_of(operation.tag, size)
    if not text:  # A name from os.listdir may hold surrogates, which UTF-8 cannot.
        py.clear_error()
        escaped = py.call_with(py.upcalls().escape_tag, 1, operation.tag, NULL)
        if not escaped:
            return False
        py.release(operation.tag)
        operation.tag, text = escaped, py.utf8_of(escaped, size)
        if not text:
            return False
    # Python's own hash of a string differs between processes.
    digest = nbytes = words(size)[0]
    for offset in range(0, nbytes + 1, WORD):
        digest = (digest * _MULTIPLIER) ^ _word_of(text + offset, nbytes - offset)
        digest *= _MULTIPLIER
        digest ^= digest >> 32
    operation.tag_text, operation.tag_bytes, operation.tag_digest = text, nbytes, digest
    return True


@helper
def _append(target: Address, text: Address, nbytes: int) -> Address:
    """Gives the address of the next free word."""
    for offset in range(0, nbytes, WORD):
        words(target)[0] = _word_of(text + offset, nbytes - offset)
        target += WORD
    return target


@helper
def _digits_of(number: int) -> int:
    """Its last eight decimal digits, as a word of text."""
    word, rest = 0, number & (1 << 62) - 1
    for _ in range(WORD):
        word, rest = word << 8 | _DIGIT_ZERO + rest % 10, rest // 10
    return word


@helper
def add_to_description(handle: Object, description: Address, used_words: int) -> None:
    """Append the tag to the call's description in a slot, whose end gives way if need be."""
    operation = py.operation_at(handle)
    text, nbytes = operation.tag_text, operation.tag_bytes
    # The opening, the closing and the zero that ends a description take a word each.
    room = DESCRIPTION_WORDS - min((nbytes + WORD - 1) // WORD, _SHOWN_WORDS) - 3
    if used_words > room:
        used_words = room - 1
        # A negative word may announce that the next is a number, and so cannot be the last.
        while used_words and words(description)[used_words - 1] < 0:
            used_words -= 1
        words(description)[used_words] = _ELLIPSIS
        used_words += 1
    words(description)[used_words] = _OPENING
    target, end_bytes = description + (used_words + 1) * WORD, _WORDS_OF_AN_END * WORD
    if nbytes <= _SHOWN_WORDS * WORD:
        target = _append(target, text, nbytes)
        words(target)[0], words(target)[1] = _CLOSING, 0
        return
    target = _append(target, text, end_bytes)
    words(target)[0] = _ELLIPSIS
    last = words(_append(target + WORD, text + nbytes - end_bytes, end_bytes))
    last[0], last[1] = _CLOSING, _DIGEST_FOLLOWS
    last[2], last[3] = _digits_of(operation.tag_digest), 0
