"""Sums and products of Python's bools and ints, which give Python's answer or raise.

`_model.overflow` says how all ranks come to the same outcome.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll._arrays.adapters import as_array
from mpicoll._arrays.meaning import is_nesting
from mpicoll._calls.collective import OnHost, Part
from mpicoll._calls.reduce_op import CANONICAL_NAMES, ReduceOp, factor_for, resolve_op
from mpicoll._model.arithmetic import SMALL_INTEGER_BITS
from mpicoll._model.overflow import CHECKED, bits_of, guard_for

_GROWING_OPS = frozenset(("sum", "premul_sum", "product"))
_INTEGERS, _LISTS = frozenset((int, bool)), frozenset((list, tuple))
_FLOATS = frozenset((float, np.float64))
_INT64, _MOST_DIMENSIONS = np.dtype(np.int64), 64


def may_hold_integers(value: Any) -> bool:
    """A float among them makes floats of them all."""
    if type(value) in _LISTS:
        return _FLOATS.isdisjoint(map(type, value))
    return isinstance(value, (int, range)) or is_nesting(type(value))


def growing_op(subject: Any, given: Any) -> str:
    """The name of a call's op, if that can make a number larger than its inputs. Else ""."""
    if not subject.reduces:
        return ""
    is_canonical = type(given) is str and given in CANONICAL_NAMES
    op = given if is_canonical else resolve_op(subject.name, given)._name
    return op if op in _GROWING_OPS else ""


def as_unguarded_array(subject: Any, value: Any, op: str) -> np.ndarray | None:
    """None if the call may need a guard, which the slow path then works out."""
    array, bits = as_array_and_bits(subject.name, value, op)
    is_small_sum = op == "sum" and bits <= SMALL_INTEGER_BITS and not isinstance(subject, OnHost)
    return array if is_small_sum or not bits else None


def as_array_and_bits(call: str, value: Any, op: str) -> tuple[np.ndarray, int]:
    """The bits are those of the largest of Python's integers in it, and 0 if there is none.

    Zeros stand in for integers beyond int64, since the call's guard will make it fail.
    """
    if type(value) is bool:
        return (np.array(value), 0) if op == "product" else (np.array(value, _INT64), 1)
    entries, is_all = _integers_in(value)
    bits = max(bits_of(min(entries)), bits_of(max(entries)), 1) if entries else 0
    if is_all and bits >= 64:
        return np.zeros(np.shape(value), _INT64), bits
    try:
        array = np.array(value) if is_all else as_array(call, value)[0]
    except ValueError:
        array = as_array(call, value)[0]  # which says better what is wrong with its shape
    if bits and array.dtype.kind == "b" and op != "product":  # a product of bools is right as it is
        array = array.astype(_INT64)
    return array, bits if array.dtype == _INT64 else 0


def _integers_in(value: Any) -> tuple[list[int], bool]:
    """Python's integers in a nested list, and whether it holds nothing else."""
    if type(value) in _LISTS and value:  # the usual lists are worth a quicker way
        is_table = _LISTS.issuperset(map(type, value))
        flat = list(itertools.chain.from_iterable(value)) if is_table else value
        if _INTEGERS.issuperset(map(type, flat)):
            return flat, True
        if not _FLOATS.isdisjoint(map(type, flat)):
            return [], False
    first, depth = value, 0
    while is_nesting(type(first)) and first and depth <= _MOST_DIMENSIONS:
        first, depth = first[0], depth + 1
    if isinstance(first, (float, complex)) or depth > _MOST_DIMENSIONS:
        return [], False
    found: list[int] = []
    level, is_all = [value], True
    for _ in range(depth + 2):  # any deeper, and it is no rectangular array
        kinds = set(map(type, level))
        integers = {kind for kind in kinds if issubclass(kind, int)}
        nesting = {kind for kind in kinds if kind is range or is_nesting(kind)}
        is_all &= kinds == integers | nesting
        if integers:
            found += level if integers == kinds else [x for x in level if type(x) in integers]
        rows = [x for x in level if type(x) in nesting] if nesting else []
        level = list(itertools.chain.from_iterable(map(_entries, rows) if range in kinds else rows))
    return found, is_all and not level


def _entries(row: Sequence[Any]) -> Sequence[Any]:
    """A range may be too long to list, and its ends are its extremes."""
    return (*row[:1], *row[-1:]) if type(row) is range else row


def guarded_parts(
    parts: Sequence[Part],
    arrays: Sequence[Any],
    bits: Sequence[int],
    ranks: int,
    premultiplier: ReduceOp | None = None,
) -> tuple[Part, ...]:
    """`bits` has an entry for each of the arrays, as `as_array_and_bits` gives it."""
    guarded, count = [], parts[0].input_count
    for index, part in enumerate(parts):
        own = slice(index * count, (index + 1) * count)
        if most := max(bits[own]):
            terms = ranks
            if isinstance(part.collective, OnHost):  # all ghost cells might go to one cell
                terms *= sum(array.size for array in arrays[own])
            if premultiplier is not None:
                factor = factor_for(part.collective.name, premultiplier, _INT64)
                terms *= max(-int(factor.min(initial=0)), int(factor.max(initial=0)))
            part = part._replace(guard=guard_for(part.arguments[0], most, terms))
        guarded.append(part)
    return tuple(guarded)


def guarded_for_key(parts: Sequence[Part], values: Sequence[Any], ranks: int) -> tuple[Part, ...]:
    """For inputs that native code has read. The plan serves all ints that have the same key."""
    bits = [max(bits_of(x), SMALL_INTEGER_BITS) if type(x) is int else 0 for x in values]
    is_number = not isinstance(parts[0].collective, OnHost)  # the others refuse a 0-d input
    if not (is_number and any(bits) and parts[0].arguments[0] in _GROWING_OPS):
        return tuple(parts)
    return guarded_parts(parts, (), bits, ranks)


def check_outs(call: str, parts: Sequence[Part], outs: Sequence[np.ndarray]) -> None:
    """Ghost cells are combined in `out` itself, where the check must be able to read them."""
    is_combined_there = isinstance(parts[0].collective, OnHost) and parts[0].guard == CHECKED
    if is_combined_there and not all(out.flags.c_contiguous for out in outs):
        raise TypeError(
            f"{call}: a product of Python's ints needs an out in C order; pass np.asarray(x), "
            "whose product wraps around"
        )
