import ctypes
import functools
import mmap
import os
import sys

import numpy as np
import pytest

from mpicoll._native.memory import arena, free_list, pool
from mpicoll._tuning import KIB, MIB

new_array = functools.partial(pool.empty, (300, 1000), np.dtype(np.float32))


@pytest.mark.parametrize(
    "view", [lambda a: a[5:].T, lambda a: a.view("u1").ravel(), memoryview, np.from_dlpack]
)
def test_a_block_is_reused_only_after_its_last_view(view):
    array = new_array()
    address, survivor = array.ctypes.data, view(array)
    del array
    other = new_array()
    assert other.ctypes.data != address
    del survivor
    assert new_array().ctypes.data == address


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_its_own_copy():
    array = new_array()
    array[...] = 1
    if (child := os.fork()) == 0:
        array[...] = 2
        os._exit(0)
    os.waitpid(child, 0)
    assert (array == 1).all()


def test_the_longest_unused_blocks_go_when_the_cap_is_reached():
    discarded, third = [], free_list.cap_bytes() // 3
    idle = free_list.FreeList(lambda block, size: discarded.append(block))
    for block, size in (("a", third), ("b", third - 1), ("c", third), ("d", third), ("e", 2**40)):
        idle.put(block, size)
    idle.trim()
    assert discarded == ["e", "b"]
    assert [idle.take(third) for _ in range(4)] == ["d", "c", "a", None]


def test_size_classes_waste_little():
    for nbytes in np.random.default_rng(0).integers(16 * KIB, 2**34, 1000).tolist():
        assert nbytes <= free_list.size_class(nbytes) <= nbytes * 1.25


def test_the_arena_hands_out_disjoint_zeroed_ranges_and_merges_them_again():
    own, rng, held = arena.Arena(), np.random.default_rng(0), {}
    for _ in range(200):
        if held and rng.random() < 0.45:
            address = list(held)[rng.integers(len(held))]
            own.release(address, held.pop(address))
            continue
        nbytes = int(rng.integers(1, 3 * MIB))
        address = own.allocate(nbytes)
        assert all(address + nbytes <= at or at + n <= address for at, n in held.items())
        ends = [ctypes.c_char.from_address(at) for at in (address, address + nbytes - 1)]
        assert [end.value for end in ends] == [b"\0"] * 2
        ends[0].value = ends[1].value = b"x"
        held[address] = nbytes
    for address, nbytes in held.items():
        own.release(address, nbytes)
    assert os.fstat(own.id.descriptors[0]).st_blocks * 512 == mmap.PAGESIZE
    assert own.reserve(own.id.file_bytes - 2 * MIB) == own.address + 2 * MIB
    with pytest.raises(MemoryError, match="wait for some"):
        own.allocate(2 * MIB)


def test_no_python_runs_when_a_result_dies():
    """An interrupt that arrived in a finaliser would be lost."""
    array, frames = new_array(), []
    sys.setprofile(lambda frame, event, _: frames.append(frame) if event == "call" else None)
    del array
    sys.setprofile(None)
    assert not frames
