"""Running the Folds of a reduction."""

from __future__ import annotations

from typing import Any

from mpicoll._native import layout
from mpicoll._native.kernels.intrinsics import (
    data_of,
    helper,
    indirect_call,
    record_at,
    stack_bytes,
    stream_fence,
    words,
)
from mpicoll._native.layout import STREAMED, WORD

_folding_at, _FOLDING_BYTES = record_at(layout.Folding), layout.size_of(layout.Folding)
_fold_at, _FOLD_BYTES = record_at(layout.Fold), layout.size_of(layout.Fold)
_call_fold, _call_prepare = indirect_call(6), indirect_call(2)


@helper
def fold_count(folding: int) -> int:
    return words(folding + _FOLDING_BYTES)[0]


@helper
def nth_fold(folding: int, index: int) -> Any:
    return _fold_at(folding + _FOLDING_BYTES + WORD + index * _FOLD_BYTES)


@helper
def run_fold(folding: int, index: int, buffers: int, count: int, outputs: int, scratch: int) -> int:
    """Reduce one Fold of `count` buffers, with as many words of scratch. Returns its target."""
    how, fold = _folding_at(folding), nth_fold(folding, index)
    target = data_of(outputs, fold.output) + fold.output_offset
    for position in range(count):
        words(scratch)[position] = words(buffers)[position] + fold.offset
    if how.in_place >= 0:
        words(scratch)[how.in_place] = target
    if how.prepare:
        _call_prepare(how.prepare, words(scratch)[0], fold.nbytes)
    if how.kernel:
        _call_fold(how.kernel, target, scratch, count, fold.nbytes, how.divisor, how.stores)
    if how.stores == STREAMED:
        stream_fence()
    return target


@helper
def run_folds(folding: int, buffers: int, count: int, outputs: int) -> None:
    scratch = stack_bytes(count * WORD)
    for index in range(fold_count(folding)):
        run_fold(folding, index, buffers, count, outputs, scratch)
