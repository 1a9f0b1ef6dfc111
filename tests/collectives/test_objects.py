import itertools
import threading

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, CollectiveMismatch, _tuning
from tests.support import arrays
from tests.support.arrays import assert_same

pytestmark = pytest.mark.mpi


def some_object(rng):
    """Its size is on either side of a slot, a head, an annex or the out-of-band limit."""
    nbytes = int(arrays.pick(rng, [0, 150, 980, 2000, _tuning.OUT_OF_BAND_BYTES - 20, 200_000]))
    nbytes += int(rng.integers(64))
    kind = rng.integers(5)
    if kind < 2:
        return rng.bytes(nbytes) if kind else None
    field = rng.random((nbytes // 16, 2))
    if kind == 2:
        return [nbytes, arrays.pick(rng, [field, field.T, field[::2], field.astype(">f4")])]
    return [rng.integers(99, size=nbytes, dtype=np.uint8), "text", field, np.empty((0, 3))]


def assert_copy(got, sent):
    if isinstance(sent, list):
        assert type(got) is list
        for pair in zip(got, sent, strict=True):
            assert_copy(*pair)
    elif isinstance(sent, np.ndarray):
        np.testing.assert_array_equal(got, sent, strict=False)
        assert got.shape == sent.shape
        assert got.flags.writeable
        assert got.flags.aligned
        assert not np.shares_memory(got, sent)
    else:
        assert got == sent


@pytest.mark.every_world
def test_random_objects_arrive_as_copies(rng, rank, size, config):
    for _ in range(12):
        table = [[some_object(rng) for _ in range(size)] for _ in range(size)]
        root, firsts = int(rng.integers(size)), [row[0] for row in table]
        options = {"group": WORLD, "config": config}
        assert_copy(mpicoll.broadcast_object(firsts[rank], root, **options), firsts[root])
        assert_copy(mpicoll.all_gather_object(firsts[rank], **options), firsts)
        gathered = mpicoll.gather_object(firsts[rank], root, **options)
        assert_copy(gathered, firsts if rank == root else None)
        assert_copy(mpicoll.scatter_object(table[rank], root, **options), table[root][rank])
        addressed = [row[rank] for row in table]
        assert_copy(mpicoll.all_to_all_object(table[rank], **options), addressed)


def test_results_outlive_later_calls_and_share_nothing(rank, size, config):
    kept = [
        mpicoll.all_gather_object([np.full(40_000, step + rank)] * 2, WORLD, config=config)
        for step in range(6)
    ]
    for step, lists in enumerate(kept):
        for sender, (first, second) in enumerate(lists):
            assert first is second
            assert_same(first, np.full(40_000, step + sender))
            first[:] = -1


def test_any_ordered_collection_and_any_group_will_do(rank, size, comm):
    assert mpicoll.scatter_object(range(size), np.int64(0), comm) == rank
    assert mpicoll.all_to_all_object((rank for _ in range(size)), comm) == list(range(size))
    assert mpicoll.scatter_object(np.eye(size), 0, comm).tolist() == np.eye(size)[rank].tolist()
    unsent = threading.Lock() if rank else mpicoll.all_reduce(1, "sum", [0])
    assert mpicoll.broadcast_object(unsent, 0, list(range(size))) == 1


def test_calls_block_inside_a_batch(rank, size, config):
    with mpicoll.batch():
        total = mpicoll.all_reduce(1, "sum", WORLD, config=config)
        assert mpicoll.all_gather_object(rank, WORLD, config=config) == list(range(size))
    assert total == size


def test_bad_arguments_send_nothing(rank, size, config):
    lock, options = threading.Lock(), {"group": WORLD, "config": config}
    assert mpicoll.broadcast_object(rank, 0, **options) == 0
    started = WORLD._channel.started
    with pytest.raises(TypeError, match=r"all_gather_object: obj, of type dict, cannot be pickled"):
        mpicoll.all_gather_object({"lock": lock}, **options)
    with pytest.raises(TypeError, match=r"broadcast_object: obj, of type function, cannot be"):
        mpicoll.broadcast_object(lambda: 0, rank, **options)
    with pytest.raises(TypeError, match=rf"all_to_all_object: objs\[{size - 1}\], of type lock"):
        mpicoll.all_to_all_object([0] * (size - 1) + [lock], **options)
    for objs, count in ((range(size + 5), size + 5), ([], 0), (itertools.count(), "more than")):
        with pytest.raises(ValueError, match=f"scatter_object: objs has {count}"):
            mpicoll.scatter_object(objs, rank, **options)
    for objs in (None, "a" * size, dict.fromkeys(range(size)), set(range(size)), np.zeros(())):
        with pytest.raises(TypeError, match="must be a list with an object for each rank"):
            mpicoll.all_to_all_object(objs, **options)
    with pytest.raises(ValueError, match="gather_object: dst=-1"):
        mpicoll.gather_object(0, -1, **options)
    with pytest.raises(TypeError, match="broadcast_object: src=None"):
        mpicoll.broadcast_object(0, None, **options)
    with pytest.raises(TypeError, match="broadcast_object: tag=7"):
        mpicoll.broadcast_object(0, 0, tag=7, **options)
    assert WORLD._channel.started == started


class Brittle:
    def __reduce__(self):
        return int, ("no number",)


def test_an_error_in_unpickling_names_the_sender_and_spoils_nothing(rank, size, config):
    with pytest.raises(ValueError, match=f"unpickling the object of group rank {size - 1}"):
        mpicoll.all_gather_object(Brittle() if rank == size - 1 else 0, WORLD, config=config)
    assert mpicoll.broadcast_object(rank, 0, WORLD, config=config) == 0


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("difference", ["root", "call", "tag"])
def test_a_mismatch_names_the_call(difference, rank, size, config):
    group = mpicoll.new_group(range(size), name=f"objects {difference} {config.transport}")
    options = {"group": group, "config": config}
    call, words = {
        "root": (lambda: mpicoll.broadcast_object(0, min(rank, 1), **options), r"_object\(src=1\)"),
        "tag": (lambda: mpicoll.all_gather_object(0, tag="ab"[rank > 0], **options), "tag 'b'"),
        "call": (
            lambda: (mpicoll.gather_object if rank else mpicoll.broadcast_object)(0, 0, **options),
            r"(?s)broadcast_object\(src=0\).*gather_object\(dst=0\)",
        ),
    }[difference]
    with pytest.raises(CollectiveMismatch, match=words):
        call()


@pytest.mark.one_node
@pytest.mark.ranks(2)
def test_objects_that_fill_an_annex_leave_the_next_alone(rank):
    """Pending sums hold the other warm annexes, and the first message needs padding."""
    x = np.arange(100)
    for nbytes in range(_tuning.ANNEX_BYTES - 128, _tuning.ANNEX_BYTES):
        mpicoll.barrier(WORLD)
        sums = [mpicoll.all_reduce(x, "sum", WORLD) for _ in range(_tuning.WARM_ANNEXES - 1)]
        if rank == 0:  # it learns that the earlier calls are settled, and stays on warm annexes
            sums[0].wait()
        objs = [None, b"\xff" * nbytes]
        assert mpicoll.all_to_all_object(objs, WORLD) == [objs[rank]] * 2
        for total in sums:
            assert_same(total, 2 * x)
