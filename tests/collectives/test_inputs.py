"""What counts as an input, and that its layout never matters."""

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, all_gather_single, all_reduce
from tests.support.arrays import assert_same

pytestmark = pytest.mark.mpi


def every_collective(x, size, config):
    mesh, options = mpicoll.init_device_mesh("cpu", (size,), periodic=True), {"config": config}
    return [
        all_reduce(x, "sum", WORLD, **options),
        all_reduce(x, mpicoll.ReduceOp.PREMUL_SUM(2), WORLD, **options),
        all_gather_single(x, -1, WORLD, **options),
        mpicoll.reduce_scatter_single(x, "max", -1, WORLD, **options),
        mpicoll.all_to_all_single(x, None, None, WORLD, **options),
        mpicoll.all_to_all(x, -1, 0, WORLD, **options),
        mpicoll.broadcast(x, size - 1, WORLD, **options),
        mpicoll.permute_tensor(x, list(range(size))[::-1], WORLD, **options),
        mpicoll.scan(x, "sum", WORLD, **options),
        mpicoll.reduce(x, "sum", 0, WORLD, **options),
        mpicoll.gather(x, 0, 0, WORLD, **options),
        mpicoll.scatter(x, 0, 0, WORLD, **options),
        mpicoll.shift(x, 1, mesh, **options),
        mpicoll.halo_exchange(x, 1, mesh, **options),
        mpicoll.exact_sum(x, WORLD, **options),
        *mpicoll.exchange(x, np.arange(len(x)) % size, WORLD, **options),
        *mpicoll.all_reduce_loc(x, 3, "min", WORLD, **options),
        *mpicoll.all_reduce_coalesced([x, x], "sum", WORLD, **options),
        *mpicoll.all_gather_single_coalesced([x, x], WORLD, **options),
        *mpicoll.reduce_scatter_single_coalesced((x, x), "sum", [0, -1], WORLD, **options),
    ]


VIEWS = {
    "transposed": lambda a: a.T,
    "column": lambda a: a[:, 0],
    "reversed": lambda a: a[::-1],
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_gives_what_its_copy_gives(view, rank, size, config):
    base = np.arange(6.0 * size * size).reshape(2 * size, 3 * size) + rank
    x, before = VIEWS[view](base), base.copy()
    from_copy = every_collective(x.copy(), size, config)
    for result, expected in zip(every_collective(x, size, config), from_copy, strict=True):
        assert_same(result, expected.wait())
    assert_same(base, before)


def test_no_result_shares_memory(size, config):
    x = np.ones((size, size))
    results = [x, *mpicoll.wait_tensors(every_collective(x, size, config))]
    for index, result in enumerate(results):
        assert result.flags.writeable
        assert not any(np.shares_memory(result, other) for other in results[:index])


def test_ranks_may_differ_in_order_and_byte_order(rank, size, config):
    x = np.arange(6).reshape(2, 3)
    own = np.asfortranarray(x).astype(">i8") if rank % 2 else x
    assert_same(all_reduce(own, "sum", WORLD, config=config), (x * size).astype(own.dtype))
    gathered = np.tile(x, (size, 1)).astype(own.dtype)
    assert_same(all_gather_single(own, 0, WORLD, config=config), gathered)


def test_scalars_lists_and_lazy_results(rank, size, config):
    total = all_reduce(1, "sum", WORLD, config=config)
    assert (total.shape, int(total)) == ((), size)
    assert all_reduce(total, "sum", WORLD, config=config) == size * size
    assert all_reduce(np.float32(2), "max", WORLD, config=config).dtype == np.float32
    assert all_reduce([[True], [False]], "sum", WORLD, config=config).tolist() == [[size], [0]]
    assert all_gather_single(rank, 0, WORLD, config=config).tolist() == list(range(size))
    assert mpicoll.gather(rank, 0, 0, WORLD, config=config).tolist() == list(
        range(size * (not rank))
    )
    assert mpicoll.broadcast(f"r{rank}", 0, WORLD, config=config).tolist() == "r0"


def test_defects_of_pytorch_are_absent(rank, size, config):
    blocks = [np.arange(4).reshape(1, 2, 2, 1) + 10 * peer for peer in range(size)]
    gathered = all_gather_single(blocks[rank], -2, WORLD, config=config)
    assert_same(gathered, np.concatenate(blocks, -2))
    rotation = [(peer + 1) % size for peer in range(size)]
    for x in (blocks[rank], np.array(rank)):
        moved = mpicoll.permute_tensor(x, rotation, "world", config=config)
        assert_same(moved, blocks[rank - 1] if x.ndim else np.array((rank - 1) % size))
    product = mpicoll.reduce_scatter_single(np.full(size, 1j), "product", 0, WORLD, config=config)
    assert product.tolist() == [1j**size]
    inputs = [np.ones((1, size))]
    first = inputs[0]
    mpicoll.reduce_scatter_single_coalesced(inputs, "sum", [1], WORLD, config=config)[0].wait()
    assert inputs[0] is first


@pytest.mark.ranks(3)
@pytest.mark.parametrize("sizes", [[3, 0, 2], "auto"])
def test_ranks_holding_three_none_and_two_rows(sizes, rank, config):
    rows = np.full(([3, 0, 2][rank], 2), rank)
    assert all_gather_single(rows, 0, WORLD, sizes=sizes, config=config)[:, 0].tolist() == [
        0,
        0,
        0,
        2,
        2,
    ]
