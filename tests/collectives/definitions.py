"""Random calls with their expected results. All ranks draw all ranks' inputs from one seed."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import mpicoll
from tests.support import arrays
from tests.support.arrays import for_each_rank, joined, pick, reduced, split, with_length

# Few enough that their kernels are compiled for other tests anyway.
_REDUCTIONS = [
    *(("sum", dtype) for dtype in ("f4", "f8", "i1", "f2", "c16", ">f8", "?")),
    *(("max", "u8"), ("min", "f4"), ("avg", "f8"), ("avg", arrays.BFLOAT16)),
    *(("product", "c8"), ("bxor", "i4")),
]


class Ranks(NamedTuple):
    rank: int
    size: int
    scale: int = 1  # the length of one more dimension, if above 1
    may_block: bool = True


class Trial(NamedTuple):
    own: np.ndarray
    call: Callable  # (own, group, **options)
    expected: np.ndarray


def made(function, *arguments, bound=False, **options):
    return (
        mpicoll.bind(function, *arguments, **options) if bound else function(*arguments, **options)
    )


def _trial(rng, ranks, inputs, call, expected):
    return Trial(arrays.in_some_layout(rng, inputs[ranks.rank], ranks.rank), call, expected)


def _shape(rng, ranks, least_ndim=0):
    if ranks.scale == 1:
        return arrays.random_shape(rng, least_ndim)
    return (2, 3, ranks.scale)


def _shape_and_axis(rng, ranks):
    shape = _shape(rng, ranks, 1)
    return shape, int(rng.integers(-len(shape), len(shape)))


def _lengths(rng, ranks):
    """Each rank's length, and how a call would state them."""
    if rng.random() < 0.5:
        return [int(rng.integers(1, 4))] * ranks.size, None
    lengths = arrays.random_lengths(rng, ranks.size)
    return lengths, lengths


def _reduction(rng, ranks, shape):
    op, dtype = pick(rng, _REDUCTIONS)
    return op, for_each_rank(rng, ranks.size, shape, dtype)


def _nothing(like):
    return np.empty(0, like.dtype)


def all_reduce(rng, ranks):
    op, inputs = _reduction(rng, ranks, _shape(rng, ranks))

    def call(x, group, **options):
        return made(mpicoll.all_reduce, x, op, group, **options)

    return _trial(rng, ranks, inputs, call, reduced(op, inputs))


def reduce_scatter_single(rng, ranks):
    (shape, axis), (lengths, sizes) = _shape_and_axis(rng, ranks), _lengths(rng, ranks)
    op, inputs = _reduction(rng, ranks, with_length(shape, axis, sum(lengths)))

    def call(x, group, **options):
        return made(mpicoll.reduce_scatter_single, x, op, axis, group, sizes=sizes, **options)

    return _trial(rng, ranks, inputs, call, split(reduced(op, inputs), lengths, axis)[ranks.rank])


def reduce(rng, ranks):
    (op, inputs), dst = _reduction(rng, ranks, _shape(rng, ranks)), rng.integers(ranks.size)

    def call(x, group, **options):
        return made(mpicoll.reduce, x, op, dst, group, **options)

    expected = reduced(op, inputs) if ranks.rank == dst else _nothing(inputs[0])
    return _trial(rng, ranks, inputs, call, expected)


def scan(rng, ranks):
    op, inputs = _reduction(rng, ranks, _shape(rng, ranks))
    exclusive = op in ("sum", "bxor") and rng.random() < 0.5

    def call(x, group, **options):
        return made(mpicoll.scan, x, op, group, exclusive=exclusive, **options)

    earlier = inputs[: ranks.rank + (not exclusive)] or [np.zeros_like(inputs[0])]
    return _trial(rng, ranks, inputs, call, reduced(op, earlier))


def _pieces_to_gather(rng, ranks):
    (shape, axis), (lengths, sizes) = _shape_and_axis(rng, ranks), _lengths(rng, ranks)
    dtype = pick(rng, arrays.MOVABLE)
    inputs = [arrays.values(rng, with_length(shape, axis, n), dtype) for n in lengths]
    return inputs, axis, "auto" if rng.random() < 0.25 and ranks.may_block else sizes


def all_gather_single(rng, ranks):
    inputs, axis, sizes = _pieces_to_gather(rng, ranks)

    def call(x, group, **options):
        return made(mpicoll.all_gather_single, x, axis, group, sizes=sizes, **options)

    return _trial(rng, ranks, inputs, call, joined(inputs, axis))


def gather(rng, ranks):
    (inputs, axis, sizes), dst = _pieces_to_gather(rng, ranks), rng.integers(ranks.size)

    def call(x, group, **options):
        return made(mpicoll.gather, x, axis, dst, group, sizes=sizes, **options)

    expected = joined(inputs, axis) if ranks.rank == dst else _nothing(inputs[0])
    return _trial(rng, ranks, inputs, call, expected)


def _movable(rng, ranks, shape):
    return for_each_rank(rng, ranks.size, shape, pick(rng, arrays.MOVABLE))


def broadcast(rng, ranks):
    inputs, src = _movable(rng, ranks, _shape(rng, ranks)), rng.integers(ranks.size)

    def call(x, group, **options):
        return made(mpicoll.broadcast, x, src, group, **options)

    return _trial(rng, ranks, inputs, call, inputs[src])


def scatter(rng, ranks):
    (shape, axis), (lengths, sizes) = _shape_and_axis(rng, ranks), _lengths(rng, ranks)
    inputs = _movable(rng, ranks, with_length(shape, axis, sum(lengths)))
    src = rng.integers(ranks.size)

    def call(x, group, **options):
        return made(mpicoll.scatter, x, axis, src, group, sizes=sizes, **options)

    return _trial(rng, ranks, inputs, call, split(inputs[src], lengths, axis)[ranks.rank])


def all_to_all_single(rng, ranks):
    rank, size = ranks[:2]
    row, dtype, even = _shape(rng, ranks)[1:], pick(rng, arrays.MOVABLE), rng.random() < 0.3
    counts = np.array(
        [[2] * size if even else arrays.random_lengths(rng, size) for _ in range(size)]
    )
    inputs = [arrays.values(rng, (sent.sum(), *row), dtype) for sent in counts]
    lists = (None, None) if even else (counts[:, rank], counts[rank].tolist())

    def call(x, group, **options):
        return made(mpicoll.all_to_all_single, x, *lists, group, **options)

    received = [split(x, sent, 0)[rank] for x, sent in zip(inputs, counts, strict=True)]
    return _trial(rng, ranks, inputs, call, joined(received))


def all_to_all(rng, ranks):
    shape, split_axis = _shape_and_axis(rng, ranks)
    concat_axis, dtype = int(rng.integers(len(shape))), pick(rng, arrays.MOVABLE)
    (sent, split_sizes), (held, concat_sizes) = _lengths(rng, ranks), _lengths(rng, ranks)
    if split_axis % len(shape) == concat_axis:
        concat_sizes = None
    shapes = [with_length(with_length(shape, concat_axis, n), split_axis, sum(sent)) for n in held]
    inputs = [arrays.values(rng, own, dtype) for own in shapes]

    def call(x, group, **options):
        sizes = {"split_sizes": split_sizes, "concat_sizes": concat_sizes}
        return made(mpicoll.all_to_all, x, split_axis, concat_axis, group, **sizes, **options)

    received = [split(x, sent, split_axis)[ranks.rank] for x in inputs]
    return _trial(rng, ranks, inputs, call, joined(received, concat_axis))


def permute_tensor(rng, ranks):
    inputs, src_dst = _movable(rng, ranks, _shape(rng, ranks)), rng.permutation(ranks.size).tolist()

    def call(x, group, **options):
        return made(mpicoll.permute_tensor, x, src_dst, group, **options)

    return _trial(rng, ranks, inputs, call, inputs[src_dst.index(ranks.rank)])


def shift(rng, ranks):
    inputs, offset = _movable(rng, ranks, _shape(rng, ranks)), rng.integers(-3, 4)

    def call(x, group, **options):
        return made(mpicoll.shift, x, offset, group, **options)

    inside = 0 <= ranks.rank - offset < ranks.size
    expected = inputs[ranks.rank - offset] if inside else np.zeros_like(inputs[0])
    return _trial(rng, ranks, inputs, call, expected)


def exchange(rng, ranks):
    row, dtype = _shape(rng, ranks)[1:], pick(rng, arrays.MOVABLE)
    dests = [rng.integers(ranks.size, size=3 * n) for n in arrays.random_lengths(rng, ranks.size)]
    inputs = [arrays.values(rng, (len(dest), *row), dtype) for dest in dests]

    def call(x, group, **options):
        return made(mpicoll.exchange, x, dests[ranks.rank], group, **options)[0]

    received = [x[dest == ranks.rank] for x, dest in zip(inputs, dests, strict=True)]
    return _trial(rng, ranks, inputs, call, joined(received))


DEFINITIONS = [
    *(all_reduce, reduce_scatter_single, reduce, scan, all_gather_single, gather, broadcast),
    *(scatter, all_to_all_single, all_to_all, permute_tensor, shift, exchange),
]
