"""Blocks, BoxMap and redistribute, against NumPy's indexing."""

import gc
import itertools
import re
import weakref

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, BoxMap, _tuning, redistribute
from mpicoll._collectives import boxes
from mpicoll._collectives.box_map import BoxRoutes
from tests.collectives.test_halos import random_mesh
from tests.support import arrays
from tests.support.arrays import assert_same, pick
from tests.time_loops.test_out import some_out

mpi = pytest.mark.mpi


def random_partition(rng, shape, count):
    """Disjoint boxes that cover the shape. Some are empty, and some are None."""
    parts = [[slice(0, n) for n in shape]]
    while len(parts) < count:
        if rng.random() < 0.2:
            parts.append(None)
            continue
        box, axis = pick(rng, [x for x in parts if x]), rng.integers(len(shape))
        start, stop = box[axis].start, box[axis].stop
        middle = int(rng.integers(start, stop + 1))
        parts.append([*box[:axis], slice(middle, stop), *box[axis + 1 :]])
        box[axis] = slice(start, middle)
    return [parts[at] and tuple(parts[at]) for at in rng.permutation(count)]


def random_box(rng, shape):
    if rng.random() < 0.15:
        return None
    bounds = np.sort([rng.integers(n + 1, size=4) for n in shape])
    return tuple(slice(first, last) for first, *_, last in bounds)  # NumPy's integers


def random_boxes(rng, size, ndim):
    shape = tuple(rng.integers(1, 7, ndim).tolist())
    held, overlapping = random_partition(rng, shape, size), rng.random() < 0.6
    wanted = [random_box(rng, shape) for _ in range(size)]
    return shape, held, wanted if overlapping else random_partition(rng, shape, size)


def cells(whole, box, ndim):
    return whole[box or (slice(0),) * ndim]


@mpi
@pytest.mark.every_world
@pytest.mark.parametrize("fixed_plans", [4, 0])
def test_it_equals_indexing(fixed_plans, monkeypatch, rng, rank, size, transport):
    monkeypatch.setattr(_tuning, "FIXED_VARIANTS", fixed_plans)
    for ndim in (1, 2, 3, 4) * (6 if size <= 2 else 2):
        shape, held, wanted = random_boxes(rng, size, ndim)
        box_map = BoxMap(held[rank], wanted[rank], WORLD)
        assert (box_map.held, box_map.wanted, box_map.group) == (held[rank], wanted[rank], WORLD)
        for copy_input in (True, True, False):
            carried = arrays.random_shape(rng)[: rng.integers(3)]
            whole = arrays.values(rng, shape + carried, pick(rng, arrays.MOVABLE))
            expected, local = cells(whole, wanted[rank], ndim), rng.spawn(size)[rank]
            own = arrays.in_some_layout(local, cells(whole, held[rank], ndim), rank)
            out = pick(local, (None, some_out(local, expected, rank)))
            config = mpicoll.Config(transport, copy_input)
            result = redistribute(own, box_map, out=out, config=config)
            if copy_input and own.flags.writeable:
                own[...] = np.zeros((), own.dtype)
            assert_same(result, expected)


@mpi
def test_input_and_out_may_be_views_of_one_array(rng, rank, size, config):
    for ndim in (1, 2, 3) * 4:
        shape, held, wanted = random_boxes(rng, size, ndim)
        box_map, field = BoxMap(held[rank], wanted[rank], WORLD), np.zeros(shape)
        own, out = cells(field, held[rank], ndim), cells(field, wanted[rank], ndim)
        call = mpicoll.bind(redistribute, own, box_map, out=out, config=config)
        for whole in rng.random((2, *shape)):
            own[...] = cells(whole, held[rank], ndim)
            expected = field.copy()
            cells(expected, wanted[rank], ndim)[...] = cells(whole, wanted[rank], ndim)
            assert call() is out
            assert_same(field, expected)


@mpi
def test_a_block_is_cut_as_array_split_cuts(rng, size):
    for _ in range(8):
        mesh = random_mesh(rng, size)
        shape = tuple(rng.integers(8, size=mesh.ndim + rng.integers(3)))
        axes = rng.permutation(len(shape))[: mesh.ndim] - len(shape) * rng.integers(2)
        whole = rng.random(shape)
        for given, split in ((None, range(mesh.ndim)), (axes, axes)):
            expected = whole
            for axis, ranks, here in zip(split, mesh.shape, mesh.get_coordinate(), strict=True):
                expected = np.array_split(expected, ranks, axis)[here]
            block = mesh.block(shape, given)
            assert tuple(x.stop - x.start for x in block) == expected.shape
            assert_same(whole[block], expected)


@mpi
def test_a_block_needs_an_axis_for_each_dimension(size):
    mesh = mpicoll.init_device_mesh("cpu", (size, 1))
    for arguments, kind, text in (
        (((4,),), ValueError, "at least one for each of the mesh's 2"),
        (((4, -1),), ValueError, "lengths of 0 or more"),
        (((4, 2.0),), TypeError, "must be a list of integers"),
        (((4, 4), 1), ValueError, "must give an array axis for each"),
        (((4, 4), (0, 2)), IndexError, "use -2 to 1"),
        (((4, 4), (0, -2)), ValueError, "names an axis twice"),
    ):
        with pytest.raises(kind, match=text):
            mesh.block(*arguments)


@mpi
def test_boxes_as_users_write_them(rank, size):
    line, whole = mpicoll.init_device_mesh("cpu", (size,)), np.arange(9)
    mine = line.block(9)
    for wanted in (np.s_[:5], [slice(2, 7, 1)], (slice(np.uint8(1), np.int32(3)),), np.s_[6:2]):
        result = redistribute(whole[mine].tolist(), BoxMap(line.block_slice(9), wanted, line))
        assert result.tolist() == whole[tuple(np.ravel(wanted))].tolist()
    assert redistribute(np.empty((0, 3)), BoxMap(None, None, WORLD)).wait().shape == (0, 3)
    far = [np.s_[2**62 + x : 2**62 + x + 1] for x in (rank, size - 1 - rank)]
    with mpicoll.batch():
        result = redistribute([rank], BoxMap(*far, WORLD))
    assert result.tolist() == [size - 1 - rank]


@mpi
def test_bad_arguments_are_refused_before_anything_is_sent(rank):
    own = np.s_[rank : rank + 1, 0:3]
    box_map, sent = BoxMap(own, own, WORLD), WORLD._channel.started
    for box, kind, text in (
        (np.s_[0:4:2, 0:3], ValueError, r"\[0\]=slice\(0, 4, 2\) has a step"),
        (np.s_[0:4, :], ValueError, r"\[1\]=slice\(None, None, None\) has no stop"),
        (np.s_[-1:4], ValueError, "has a negative bound"),
        (np.s_[0:-1], ValueError, "has a negative bound"),
        (np.s_[0:2.0], TypeError, r"\[0\].stop=2.0 must be an integer"),
        (np.s_[2**63 : 2**63 + 1], ValueError, "must have bounds below"),
        (np.s_[0 : 2**32, 0 : 2**32], ValueError, r"at most 2\*\*47 cells"),
        (np.s_[0:4, 2], TypeError, "must be a slice"),
        (np.s_[..., 0:2], TypeError, "must be a slice"),
        (np.ones((2, 2)), TypeError, "must be a tuple with a slice for each axis"),
        ((), TypeError, "must be a tuple with a slice for each axis"),
    ):
        for name, pair in (("held", (box, None)), ("wanted", (None, box))):
            with pytest.raises(kind, match=f"(?s)BoxMap: {name}.*{text}"):
                BoxMap(*pair, WORLD)
    for shape in ((), (1,), (3, 1), (2, 1, 3)):
        with pytest.raises(ValueError, match=r"must begin with \(1, 3\), the shape of this rank's"):
            redistribute(np.ones(shape), box_map)
    with pytest.raises(ValueError, match="out has shape"):
        redistribute(np.ones((1, 3)), box_map, out=np.ones(3))
    with pytest.raises(TypeError, match=r"pass one of shape .*, even if that is empty"):
        redistribute(None, box_map)
    with pytest.raises(TypeError, match="must be a BoxMap"):
        redistribute(np.ones((1, 3)), WORLD)
    assert WORLD._channel.started == sent


@mpi
@pytest.mark.ranks(2, 3, 4)
def test_boxes_that_do_not_fit_together_are_refused_on_every_rank(rank, size):
    last, own = size - 1, np.s_[rank : rank + 1, 0:4]
    for held, wanted, text in (
        (np.s_[0:1, 3:9], None, f"rank 0 and rank {last} both hold the cells [0:1, 3:4]"),
        (own, np.s_[0:1, 2:6], f"{last} wants [0:1, 2:6], but no rank holds the cells [0:1, 4:6]"),
        (None, own, f"no rank holds the cells [{last}:{size}, 0:4]"),
        (own, np.s_[0:1], f"wanted is 1-dimensional on rank {last}, but held is 2-dimensional"),
    ):
        with pytest.raises(ValueError, match=re.escape(text)):
            BoxMap(*((held, wanted) if rank == last else (own, None)), WORLD)
    assert mpicoll.all_reduce(1, "sum", WORLD) == size


def test_the_gap_that_an_error_names_is_wanted_and_not_held(rng):
    for ndim in (1, 2, 3, 4) * 50:
        shape = tuple(rng.integers(1, 7, ndim))
        held, wanted = random_partition(rng, shape, 12)[2:], random_box(rng, shape)
        lacking = np.zeros(shape, bool)
        cells(lacking, wanted, ndim)[...] = True
        for box in held:
            cells(lacking, box, ndim)[...] = False
        table, box = np.array([boxes.as_box(x, ndim) for x in held]), boxes.as_box(wanted, ndim)
        assert boxes.is_covered(box, table) != lacking.any()
        if lacking.any():
            gap = lacking[tuple(map(slice, *boxes.gap_in(box, table)))]
            assert gap.size
            assert gap.all()


def test_a_rank_among_ten_thousand_keeps_only_its_partners():
    corners = np.array(list(itertools.product(range(0, 1000, 10), repeat=2)))
    held = np.stack([corners, corners + 10], axis=1)
    routes = BoxRoutes(5050, held, (held + np.array([[-1], [1]])).clip(0, 1000), 1)
    around = [5050 + 100 * down + right for down in (-1, 0, 1) for right in (-1, 0, 1)]
    assert routes.leaving.ranks.tolist() == routes.arriving.ranks.tolist() == around
    kept = routes.held, routes.wanted, *routes.leaving, *routes.arriving
    assert sum((x if x.base is None else x.base).nbytes for x in kept) < 1000


@mpi
@pytest.mark.ranks(2)
def test_ranks_that_pass_different_maps_or_dtypes_are_told(rank, comm, config):
    own, other = np.s_[rank : rank + 1], np.s_[1 - rank : 2 - rank]
    for dtype, chosen, text in ((float, rank, "BoxMap 2"), ((float, int)[rank], 0, "int64")):
        group = comm.Dup()
        swaps = [BoxMap(own, other, group) for _ in range(2)]
        with pytest.raises(mpicoll.CollectiveMismatch, match=text):
            redistribute(np.ones(1, dtype), swaps[chosen], config=config).wait()


@mpi
@pytest.mark.ranks(4)
def test_only_ranks_that_share_cells_wait_for_each_other(rank, config, comm):
    swap = BoxMap(np.s_[rank : rank + 1], np.s_[rank ^ 1 : (rank ^ 1) + 1], WORLD)
    if rank >= 2:
        comm.Barrier()
    assert redistribute([rank], swap, config=config).tolist() == [rank ^ 1]
    if rank < 2:
        comm.Barrier()


@mpi
def test_a_dropped_map_leaves_no_plan(rank):
    box_map = BoxMap(np.s_[rank : rank + 1], np.s_[0:1], WORLD)
    redistribute(np.ones(1), box_map).wait()
    routes = weakref.ref(box_map._routes)
    del box_map
    for _ in range(200):  # the history holds the latest calls
        mpicoll.barrier(WORLD)
    gc.collect()
    assert routes() is None
