"""Lowering a Reduction to the Folds that `_kernels.folding` runs."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from mpicoll._model.pattern import Reduction
from mpicoll._native.layout import Fold, Folding, Words


def own_folds(
    pattern: Reduction, wire: np.dtype[Any], offset: int, chunk_items: int = sys.maxsize
) -> list[Fold]:
    """The Folds of this rank's part, which begins at `offset` in every source buffer."""
    if not pattern.source_count:
        return []
    folds, itemsize = [], pattern.dtype.itemsize
    for output, box in enumerate(pattern.parts[pattern.own_part]):
        for start in range(0, box.size, chunk_items):
            items = min(chunk_items, box.size - start)
            nbytes = items * wire.itemsize
            folds.append(Fold(offset, nbytes, output, start * itemsize, items * itemsize))
            offset += nbytes
    return folds


def folding_table(folding: Folding, folds: list[Fold]) -> Words:
    return Words([*folding, len(folds), *(word for fold in folds for word in fold)])
