"""The shapes of results. Unlike the describe functions, these rules take symbolic lengths."""

from __future__ import annotations

from mpicoll._model.pattern import Shape
from mpicoll.torch._call import Part


def result_shape(part: Part, rank: int, size: int) -> Shape:
    shape = part.shape

    def piece(shape: Shape, dim: int, sizes: Shape | None) -> Shape:
        return _resized(shape, dim, shape[dim] // size if sizes is None else sizes[rank])

    match part.written:
        case "reduce", _, dst:
            return shape if rank == dst else (0,)
        case ("reduce_scatter_single", _, dim, sizes) | ("scatter", dim, _, sizes):
            return piece(shape, dim, sizes)
        case "all_gather_single", dim, sizes:
            return joined(shape, dim, sizes, size)
        case "gather", dim, dst, sizes:
            return joined(shape, dim, sizes, size) if rank == dst else (0,)
        case "all_to_all_single", received, sent:
            return joined(piece(shape, 0, sent), 0, received, size)
        case "all_to_all", split_dim, concat_dim, sent, received:
            return joined(piece(shape, split_dim, sent), concat_dim, received, size)
        case "halo_exchange", widths, *_:
            padded = [n + 2 * width for n, width in zip(shape, widths, strict=False)]
            return (*padded, *shape[len(widths) :])
    return shape


def joined(shape: Shape, dim: int, sizes: Shape | None, size: int) -> Shape:
    shape = shape or (1,)
    return _resized(shape, dim, shape[dim] * size if sizes is None else sum(sizes))


def _resized(shape: Shape, dim: int, length: int) -> Shape:
    lengths = list(shape)
    lengths[dim] = length
    return tuple(lengths)
