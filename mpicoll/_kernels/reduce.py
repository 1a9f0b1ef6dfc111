"""Builders of the elementwise kernels, one for each op and dtype that a program uses."""

from __future__ import annotations

from collections.abc import Callable

from numba import types

from mpicoll._kernels.copying import move_bytes
from mpicoll._kernels.elements import combiner, divider, element, nan_unifier
from mpicoll._kernels.intrinsics import pointer_to, stack_bytes, words

# Results are formed in a block on the stack. It stays in L1, lets the target be one of the
# sources without losing vectorisation, and can be streamed out.
_BLOCK_BYTES = 3072

_c_ints = pointer_to(types.int32)


def fold(op: str, source_type: str, target_type: str) -> Callable[..., int]:
    """Reduce one range of several buffers in order, divide, and round once."""
    source, result = element(source_type), element(target_type)
    combine, divide = combiner(op, source.working), divider(source.working)
    widen, narrow = source.widen, result.narrow
    read, work = pointer_to(source.stored), pointer_to(source.working)
    write = pointer_to(result.stored)
    source_bytes, target_bytes = source.nbytes, result.nbytes
    block_items = _BLOCK_BYTES // source.working_bytes
    rounds = result.stored != source.working

    def kernel(
        target: int, sources: int, source_count: int, nbytes: int, divisor: int, streaming: int
    ) -> int:
        block, rounded = stack_bytes(_BLOCK_BYTES), stack_bytes(_BLOCK_BYTES)
        total = work(block)
        done, items = 0, nbytes // source_bytes
        while done < items:
            count = min(block_items, items - done)
            first = read(words(sources)[0] + done * source_bytes)
            if source_count == 1:
                for index in range(count):
                    total[index] = widen(first[index])
            else:
                second = read(words(sources)[1] + done * source_bytes)
                for index in range(count):
                    total[index] = combine(widen(first[index]), widen(second[index]))
            for position in range(2, source_count):
                other = read(words(sources)[position] + done * source_bytes)
                for index in range(count):
                    total[index] = combine(total[index], widen(other[index]))
            if divisor > 1:
                for index in range(count):
                    total[index] = divide(total[index], divisor)
            if rounds:
                for index in range(count):
                    write(rounded)[index] = narrow(total[index])
            finished = rounded if rounds else block
            move_bytes(target + done * target_bytes, finished, count * target_bytes, streaming)
            done += count
        return 0

    return kernel


def unify_nans(float_type: str) -> Callable[..., int]:
    """Give every NaN in a range the same bits. Without any, the range is only read."""
    kind = element(float_type)
    unify, values_at, item_bytes = nan_unifier(kind.working), pointer_to(kind.stored), kind.nbytes

    def kernel(target: int, nbytes: int) -> int:
        values, found = values_at(target), False
        for index in range(nbytes // item_bytes):
            found |= values[index] != values[index]
        if found:
            for index in range(nbytes // item_bytes):
                values[index] = unify(values[index])
        return 0

    return kernel


def convert(source_type: str) -> Callable[..., int]:
    """Copy a strided row in its working type, times `*factor` unless that address is 0."""
    source = element(source_type)
    multiply, widen = combiner("product", source.working), source.widen
    read, work = pointer_to(source.stored), pointer_to(source.working)
    source_bytes, target_bytes = source.nbytes, source.working_bytes
    block_items = _BLOCK_BYTES // target_bytes
    one = source.working.cast_python_value(1)

    def kernel(
        target: int, start: int, stride: int, items: int, factor: int, streaming: int
    ) -> int:
        block = stack_bytes(_BLOCK_BYTES)
        scale = work(factor)[0] if factor else one
        done = 0
        while done < items:
            count = min(block_items, items - done)
            row, to = start + done * stride, target + done * target_bytes
            scaled = work(block if streaming else to)
            if stride == source_bytes:
                for index in range(count):
                    scaled[index] = multiply(widen(read(row)[index]), scale)
            else:
                for index in range(count):
                    scaled[index] = multiply(widen(read(row + index * stride)[0]), scale)
            if streaming:
                move_bytes(to, block, count * target_bytes, streaming)
            done += count
        return 0

    return kernel


def mpi_op(op: str, wire_type: str) -> Callable[..., int]:
    """An MPI_User_function. Its `datatype` argument must describe one `wire_type`."""
    wire = element(wire_type)
    combine, unify, widen = combiner(op, wire.working), nan_unifier(wire.working), wire.widen
    values_at = pointer_to(wire.stored)

    def kernel(incoming: int, accumulated: int, length: int, datatype: int) -> int:
        new, total = values_at(incoming), values_at(accumulated)
        for index in range(_c_ints(length)[0]):
            total[index] = unify(combine(widen(new[index]), widen(total[index])))
        return 0

    return kernel
