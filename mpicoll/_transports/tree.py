"""Reductions up a tree on the window. A rank's work grows with the logarithm of the ranks."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from mpicoll import _tuning
from mpicoll._model.arithmetic import Custom, accumulation_dtype
from mpicoll._model.pattern import Reduction, Spread
from mpicoll._native import layout
from mpicoll._transports.placement import Place
from mpicoll._transports.steps import Steps, fold_kernel
from mpicoll._transports.window import Window

_SCANS = (Spread.SCAN, Spread.EXCLUSIVE_SCAN)


class Branch(NamedTuple):
    children: Sequence[Branch]
    ranks: Sequence[int]  # the last holds its total


def serves(pattern: Reduction) -> bool:
    """Dividing the work is quicker for a large all-reduce, and a reduce-scatter is divided."""
    parts = [part for part in pattern.parts if part]
    if pattern.size <= _tuning.TREE_FAN or len(parts) != 1:
        return False
    nbytes = sum(box.size for box in parts[0]) * pattern.dtype.itemsize
    is_large = nbytes * _tuning.TREE_FAN >= pattern.size * _tuning.MIN_CHUNK_BYTES
    return pattern.spread is not Spread.ALL or not is_large


def grow(domains: Sequence[int], keeps_order: bool) -> Branch:
    """The ranks of a NUMA domain meet first, if the order of the reduction allows that."""
    ranks = sorted(range(len(domains)), key=domains.__getitem__)
    runs = [list(run) for _, run in itertools.groupby(ranks, domains.__getitem__)]
    runs.sort()
    if keeps_order and any(run[-1] - run[0] >= len(run) for run in runs):
        runs = [list(range(len(domains)))]
    return _joined([_joined([Branch((), [rank]) for rank in run]) for run in runs])


def _joined(branches: Sequence[Branch]) -> Branch:
    while len(branches) > 1:
        count = -(-len(branches) // _tuning.TREE_FAN)
        ends = [index * len(branches) // count for index in range(count + 1)]
        groups = [branches[start:end] for start, end in itertools.pairwise(ends)]
        branches = [
            Branch(group, [rank for child in group for rank in child.ranks])
            if group[1:]
            else group[0]
            for group in groups
        ]
    return branches[0]


def _path(root: Branch, rank: int) -> list[tuple[Branch, int]]:
    """The branches above a rank from the root down, each with the index of its child."""
    path = []
    while root.children:
        index = next(at for at, child in enumerate(root.children) if rank in child.ranks)
        path.append((root, index))
        root = root.children[index]
    return path


def lower(steps: Steps, pattern: Reduction, window: Window) -> None:
    wire, is_scan = accumulation_dtype(pattern.dtype), pattern.spread in _SCANS
    root = grow(window.numa_domains, is_scan or isinstance(pattern.op, Custom))
    (part,) = (part for part in pattern.parts if part)
    steps.pack(part, Place(layout.SEND), wire)
    nbytes = steps.payload_bytes = sum(box.size for box in part) * wire.itemsize
    steps.add(layout.PUBLISH, layout.Publish(pattern.signature, 0))
    path = _path(root, pattern.rank)[::-1]
    words = [
        word
        for branch, _ in path
        for word in (len(branch.children), *(x.ranks[-1] for x in branch.children))
    ]
    steps.run(
        "tree.climb",
        *layout.Climb(fold_kernel(pattern.op, wire, wire), nbytes, is_scan, len(path)),
        *words,
    )
    steps.settle()
    steps.add(layout.PAUSE)
    steps.run("tree.await_root", *layout.AwaitRoot(root.children[0].ranks[-1], root.ranks[-1]))

    holders = [root.ranks[-1]]
    if is_scan and pattern.source_count < pattern.size:
        # Each child holds the total up to itself within its branch.
        before = _path(root, pattern.source_count)
        holders = [branch.children[index - 1].ranks[-1] for branch, index in before if index]
    if holders:
        sources = [layout.Source(holder, 0, 0) for holder in holders]
        steps.finish_reduction(fold_kernel(pattern.op, wire, pattern.dtype), sources, wire.itemsize)
