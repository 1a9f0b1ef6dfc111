"""Builders of the elementwise kernels, one for each op and dtype that a program uses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mpicoll._native.kernels.copying import write_lines
from mpicoll._native.kernels.elements import Element, combiner, divider, element, nan_unifier
from mpicoll._native.kernels.intrinsics import (
    addresses,
    c_ints,
    copy_bytes,
    helper,
    inlined,
    pointer_to,
    prefetch_to_read,
    stack_bytes,
)
from mpicoll._native.layout import CACHE_LINE, CACHED, PREFETCHED
from mpicoll._native.word_types import Address
from mpicoll._tuning import BLOCK_BYTES, PREFETCH_DISTANCE

# Results are formed in a block on the stack. That lets the target be one of the sources without
# losing vectorisation, and lets it be streamed out. A full block has a constant length, so its
# loops are unrolled.


@inlined
def _write_block(target: Address, block: Address, nbytes: int, stores: int) -> None:
    if stores != CACHED and not (target | nbytes) % CACHE_LINE:
        write_lines(target, block, nbytes // CACHE_LINE, stores)
    else:
        copy_bytes(target, block, nbytes)


@inlined
def _fetch_ahead(start: Address, nbytes: int) -> None:
    for line in range(nbytes // CACHE_LINE):
        prefetch_to_read(start + PREFETCH_DISTANCE + line * CACHE_LINE)


def _repeatable_combiner(op: str, kind: Element) -> Any:
    """Ranks may fold an element in different loops, and LLVM orders each one's operands freely.

    That decides which of two NaNs survives a sum, so all NaNs are made alike.
    """
    combine, unify = combiner(op, kind), nan_unifier(kind.working)
    return combine if op in ("min", "max") else helper(lambda a, b: unify(combine(a, b)))


def fold(op: str, source_type: str, target_type: str) -> Callable[..., int]:
    """Reduce one range of several buffers in order, divide, and round once."""
    source, result = element(source_type), element(target_type)
    combine, divide = _repeatable_combiner(op, source), divider(source.working)
    widen, narrow = source.widen, result.narrow
    read, work = pointer_to(source.stored), pointer_to(source.working)
    write = pointer_to(result.stored)
    source_bytes, target_bytes = source.nbytes, result.nbytes
    block_items = BLOCK_BYTES // source.working_bytes
    rounds = result.stored != source.working
    is_plain = source_type == target_type and source.widen is source.narrow  # nothing converts

    @inlined
    def fold_block(
        block: Address, sources: Address, source_count: int, offset: int, count: int, divisor: int
    ) -> Address:
        total, first = work(block), read(addresses(sources)[0] + offset)
        for index in range(count):
            total[index] = widen(first[index])
        for position in range(1, source_count):
            other = read(addresses(sources)[position] + offset)
            for index in range(count):
                total[index] = combine(total[index], widen(other[index]))
        if divisor > 1:
            for index in range(count):
                total[index] = divide(total[index], divisor)
        if not rounds:
            return block
        for index in range(count):
            write(block + BLOCK_BYTES)[index] = narrow(total[index])
        return block + BLOCK_BYTES

    @helper
    def fold_pair(target: Address, left: Address, right: Address, count: int) -> None:
        """A loop is vectorised only if it names one array once, so each overlap has its own."""
        total, first, second = write(target), read(left), read(right)
        if target == left:
            for index in range(count):
                total[index] = combine(total[index], second[index])
        elif target == right:
            for index in range(count):
                total[index] = combine(first[index], total[index])
        else:
            for index in range(count):
                total[index] = combine(first[index], second[index])

    def kernel(
        target: Address, sources: Address, source_count: int, nbytes: int, divisor: int, stores: int
    ) -> int:
        block, done, items = stack_bytes(2 * BLOCK_BYTES), 0, nbytes // source_bytes
        if is_plain and source_count == 2 and divisor == 1 and stores == CACHED:
            fold_pair(target, addresses(sources)[0], addresses(sources)[1], items)
            return 0
        # Full blocks begin at a cache line of the target, as non-temporal stores require.
        head = 0 if stores == CACHED else (-target % CACHE_LINE) // target_bytes
        short = min(head, block_items, items)
        while done < items:
            if short or done + block_items > items:
                count, short = short if short else items - done, 0
                part = fold_block(block, sources, source_count, done * source_bytes, count, divisor)
                copy_bytes(target + done * target_bytes, part, count * target_bytes)
                done += count
                continue
            if stores != CACHED:
                for position in range(source_count):
                    start = addresses(sources)[position] + done * source_bytes
                    _fetch_ahead(start, block_items * source_bytes)
            full = fold_block(
                block, sources, source_count, done * source_bytes, block_items, divisor
            )
            _write_block(target + done * target_bytes, full, block_items * target_bytes, stores)
            done += block_items
        return 0

    return kernel


def unify_nans(float_type: str) -> Callable[..., int]:
    """Give every NaN in a range the same bits. Without any, the range is only read."""
    kind = element(float_type)
    unify, values_at, item_bytes = nan_unifier(kind.working), pointer_to(kind.stored), kind.nbytes

    def kernel(target: Address, nbytes: int) -> int:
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
    multiply, widen = combiner("product", source), source.widen
    read, work = pointer_to(source.stored), pointer_to(source.working)
    source_bytes, target_bytes = source.nbytes, source.working_bytes
    block_items = BLOCK_BYTES // target_bytes
    one = source.working.cast_python_value(1)

    def kernel(
        target: Address, row: Address, stride: int, items: int, factor: Address, stores: int
    ) -> int:
        block, done = stack_bytes(BLOCK_BYTES), 0
        scale = work(factor)[0] if factor else one
        while stride == source_bytes and done + block_items <= items:
            if stores == PREFETCHED:
                _fetch_ahead(row + done * source_bytes, block_items * source_bytes)
            for index in range(block_items):
                work(block)[index] = multiply(widen(read(row)[done + index]), scale)
            _write_block(target + done * target_bytes, block, BLOCK_BYTES, stores)
            done += block_items
        for index in range(done, items):
            work(target)[index] = multiply(widen(read(row + index * stride)[0]), scale)
        return 0

    return kernel


def mpi_op(op: str, wire_type: str) -> Callable[..., int]:
    """An MPI_User_function. Its `datatype` argument must describe one `wire_type`."""
    wire = element(wire_type)
    combine, unify, widen = combiner(op, wire), nan_unifier(wire.working), wire.widen
    values_at = pointer_to(wire.stored)

    def kernel(incoming: Address, accumulated: Address, length: Address, datatype: Address) -> int:
        new, total = values_at(incoming), values_at(accumulated)
        for index in range(c_ints(length)[0]):
            total[index] = unify(combine(widen(new[index]), widen(total[index])))
        return 0

    return kernel
