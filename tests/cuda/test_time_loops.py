"""Results in place, bound calls, halos, ghost rows and migration, against NumPy's definitions."""

import contextlib
import dataclasses
import itertools

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, ReduceOp
from mpicoll._calls import entry
from mpicoll._calls.collective import by_name
from mpicoll._collectives.halo import check_geometry
from mpicoll.cuda import _packing
from mpicoll.cuda._device import gpus
from tests.cuda.support import (
    MOVABLE,
    assert_equal,
    assign,
    counting,
    delay,
    needs_stand_in,
    on_device,
    widened,
)
from tests.support.arrays import UFUNCS, pick, random_shape, values
from tests.time_loops.test_boxes import cells, random_boxes
from tests.time_loops.test_ghosts import random_map
from tests.time_loops.test_global_ids import random_map_of_ids
from tests.time_loops.test_grids import Grid, expected_halo

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(1, 2, 3)]

_OPS = [("sum", "f8"), ("sum", "c8"), ("max", "i2"), ("sum", "f2"), ("bor", "u4")]


def combined(op, whole, indices, arriving):
    """`ufunc.at`, rounded once."""
    total = widened(whole).copy()
    for at, given in zip(indices, arriving, strict=True):
        UFUNCS[op].at(total, at, widened(given))
    return total.astype(whole.dtype)


def inexact(rng, shape, dtype):
    """Floats whose sum depends on its order."""
    drawn = values(rng, shape, dtype)
    return (drawn + rng.random(shape)).astype(dtype) if drawn.dtype.kind == "f" else drawn


def test_halos_in_every_mode_and_place(cupy, route, rng, rank, size):
    local = rng.spawn(size)[rank]
    for mode, place in itertools.product(
        ("constant", "edge", "reflect", "symmetric", "keep"), ("new", "out", "in")
    ):
        grid, corners, count = Grid.random(rng, size), bool(rng.integers(2)), rng.integers(1, 3)
        inputs, outs, expected = [], [], []
        for whole in [values(rng, grid.shape, pick(rng, MOVABLE)) for _ in range(count)]:
            own = whole[tuple(grid.block(rank))]
            old = values(local, grid.sources(mode, rank).shape, whole.dtype)
            if place == "in":
                grid.interior(old)[...] = own
            outs.append(on_device(local, old))
            inputs.append(grid.interior(outs[-1]) if place == "in" else on_device(local, own))
            kept, zero = None if place == "new" else old, np.zeros((), whole.dtype)
            expected.append(expected_halo(grid, whole, rank, mode, corners, kept, zero))
        options = {"mode": mode, "axes": grid.axes, "corners": corners, "config": route}
        results = mpicoll.halo_exchange_coalesced(
            inputs, grid.widths, grid.mesh, out=None if place == "new" else outs, **options
        )
        for result, wanted in zip(results, expected, strict=True):
            assert_equal(result, wanted)


@pytest.mark.parametrize("in_place", [False, True])
def test_halo_reduce_equals_its_definition(cupy, route, rng, rank, size, in_place):
    local = rng.spawn(size)[rank]
    for op, dtype in _OPS:
        grid = Grid.random(rng, size)
        sources = [grid.sources("keep", peer) for peer in range(size)]
        blocks = [values(rng, own.shape, dtype) for own in sources]
        whole = np.empty(grid.shape, dtype)
        for peer, block in enumerate(blocks):
            whole[tuple(grid.block(peer))] = grid.interior(block)
        ghosts = [(grid.sides(own.shape) > 0) & (own >= 0) for own in sources]
        indices, arriving = (
            [x[at] for x, at in zip(xs, ghosts, strict=True)] for xs in (sources, blocks)
        )
        total = combined(op, whole.ravel(), indices, arriving).reshape(grid.shape)
        own = on_device(local, blocks[rank])
        options = {"reduceOp": op, "axes": grid.axes, "config": route}
        out = grid.interior(own) if in_place else None
        result = mpicoll.halo_reduce(own, grid.widths, grid.mesh, out=out, **options)
        assert_equal(result, total[tuple(grid.block(rank))])


def test_ghost_rows_go_both_ways_with_the_hosts_rounding(cupy, route, rng, rank, size):
    local = rng.spawn(size)[rank]
    for (op, dtype), draw_map in itertools.product(_OPS, (random_map, random_map_of_ids)):
        (index_map, total, ghosts, own), row = draw_map(rng, rank, size), random_shape(rng)
        whole = inexact(rng, (total, *row), dtype)
        rows, expected = on_device(local, whole[own]), whole[ghosts[rank]]
        out = pick(local, (None, on_device(local, np.zeros_like(expected))))
        assert_equal(mpicoll.ghost_gather(rows, index_map, out=out, config=route), expected)
        given = [inexact(rng, (len(at), *row), dtype) for at in ghosts]
        ghost_rows = pick(local, (given[rank], on_device(local, given[rank])))
        out = pick(local, (None, rows))
        result = mpicoll.ghost_reduce(rows, ghost_rows, op, index_map, out=out, config=route)
        assert_equal(result, combined(op, whole, ghosts, given)[own])


def test_ids_may_lie_on_the_device(cupy, rank, size):
    ids = cupy.asarray([rank + 50, -rank])
    index_map = mpicoll.IndexMap(ids, cupy.asarray([1 - size, 50]), WORLD)
    assert_equal(mpicoll.ghost_gather(ids, index_map), [1 - size, 50])


def test_redistribute_equals_indexing(cupy, route, rng, rank, size):
    local = rng.spawn(size)[rank]
    for ndim in (1, 2, 3, 4) * 2:
        shape, held, wanted = random_boxes(rng, size, ndim)
        box_map = mpicoll.BoxMap(held[rank], wanted[rank], WORLD)
        whole = values(rng, shape + random_shape(rng)[:1], pick(rng, MOVABLE))
        own, expected = (cells(whole, boxes[rank], ndim) for boxes in (held, wanted))
        result = mpicoll.redistribute(on_device(local, own), box_map, config=route)
        assert_equal(result, expected)
        field = cupy.asarray(np.zeros_like(whole))
        cells(field, held[rank], ndim)[...] = cupy.asarray(own)
        own, out = (cells(field, boxes[rank], ndim) for boxes in (held, wanted))
        mpicoll.bind(mpicoll.redistribute, own, box_map, out=out, config=route)()
        assert_equal(out, expected)


def test_the_gradient_of_redistribute(cupy, route, rng, rank, size):
    """Only tensors make this call, and they need a CUDA build of PyTorch."""
    for ndim, dtype in zip((1, 2, 3, 4), ("f8", "f2", "c8", "f4"), strict=True):
        shape, held, wanted = random_boxes(rng, size, ndim)
        box_map, total = mpicoll.BoxMap(held[rank], wanted[rank], WORLD), np.zeros(shape, dtype)
        upstream = [values(rng, cells(total, box, ndim).shape, dtype) for box in wanted]
        for box, gradient in zip(wanted, upstream, strict=True):
            cells(total, box, ndim)[...] += gradient
        adjoint, own = by_name["adjoint of redistribute"], cupy.asarray(upstream[rank])
        result = entry.launch(adjoint, own, None, WORLD, "", route, box_map._routes)
        assert_equal(result, cells(total, held[rank], ndim))


@pytest.mark.parametrize("route", ["moved"], indirect=True)
@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric"])
def test_the_gradient_of_a_mirrored_halo(cupy, route, mode, monkeypatch, rng, rank, size):
    """The stand-in runs threads in turn, so this also looks for cells that two would share."""
    turns_of = _packing._turns

    def checked_turns(stages, boxes):
        turns = turns_of(stages, boxes)
        for turn in turns:
            writers = np.zeros(stages.pattern.outputs[0].shape, int)
            for box, _ in turn:
                writers[box.slices] += box.size // writers[box.slices].size
            assert writers.max() == 1
        return turns

    monkeypatch.setattr(_packing, "_turns", checked_turns)
    # Only autograd passes a mode. The copy that takes one registers itself, which is undone.
    monkeypatch.setitem(by_name, "halo_reduce", by_name["halo_reduce"])
    adjoint = dataclasses.replace(by_name["halo_reduce"], check=lambda *arguments: arguments)
    mesh = mpicoll.init_device_mesh("cuda", (size, 1))
    for columns, widths in ((2, [(3, 2), (2, 3)]), (4, [(0, 0), (3, 1)])):
        grid = Grid(mesh, (4 * size, columns), widths, [0, 1])
        sources = np.array([grid.sources(mode, peer) for peer in range(size)])
        upstream, total = rng.integers(99, size=sources.shape), np.zeros(grid.shape, int)
        np.add.at(total.reshape(-1), sources, upstream)
        arguments = "sum", *check_geometry("", widths, mesh, None), mode, True
        own = cupy.asarray(upstream[rank])
        result = entry.launch(adjoint, own, None, mesh, "", route, *arguments)
        assert_equal(result, total[mesh.block(grid.shape)])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("route", ["moved"], indirect=True)
@pytest.mark.parametrize("op", ["sum", ReduceOp.custom(lambda a, b: a + b)], ids=["sum", "custom"])
def test_the_interior_stays_the_callers(cupy, route, op):
    ring, u = mpicoll.init_device_mesh("cuda", (-1,), periodic=True), cupy.asarray(np.ones(7))
    for call, expected in [
        (lambda: mpicoll.halo_reduce(u, 1, ring, reduceOp=op, out=u[1:-1]), [1, 2, 1, 9, 1, 2, 1]),
        (lambda: mpicoll.halo_exchange(u[1:-1], 1, ring, out=u), [2, 2, 1, 8, 1, 2, 2]),
    ]:
        pending = call()
        assign(u[3:4], np.array(expected[3:4], float))
        pending.wait()
        assert u.tolist() == expected


def test_exchange_of_several_arrays_among_neighbours(cupy, route, rng, rank, size):
    dests = [np.where(rng.random(300) < 0.8, r, rng.integers(size, size=300)) for r in range(size)]
    fields = [[values(rng, (300, *row), t) for _ in dests] for row, t in (((), "i8"), ((3,), "f4"))]
    own, dest = [on_device(rng, x[rank]) for x in fields], on_device(rng, dests[rank].astype("i2"))
    for near in (None, range(size)):
        results, counts = mpicoll.exchange(own, dest, WORLD, neighbours=near, config=route)
        assert_equal(counts, [(x == rank).sum() for x in dests])
        for result, field in zip(results, fields, strict=True):
            rows = [x[to == rank] for x, to in zip(field, dests, strict=True)]
            assert_equal(result, np.concatenate(rows))
    unlisted = [((rank + 1) % size, [], "is neither this rank")] * (size > 1)
    for bad, near, message in [(size, None, "must be a rank"), *unlisted]:
        dest = cupy.asarray(np.where(np.arange(300) == 200, bad, rank))
        with pytest.raises(ValueError, match=rf"dest\[200\]={bad} {message}"):
            mpicoll.exchange(own, dest, WORLD, neighbours=near, config=route)


@needs_stand_in
@pytest.mark.ranks(2)
def test_only_faces_and_rows_that_travel_are_moved(cupy, use_route, rank):
    use_route("staged")
    ring, u = mpicoll.init_device_mesh("cuda", (2,), periodic=True), cupy.empty((102, 10))
    index_map, ghosts = (
        mpicoll.IndexMap(102, [102 * (1 - rank) + x for x in (7, 3)], WORLD),
        u[:2].copy(),
    )
    for call in (
        lambda: mpicoll.halo_exchange(u[1:-1], 1, ring, out=u),
        lambda: mpicoll.halo_reduce(u, 1, ring, out=u[1:-1]),
        lambda: mpicoll.ghost_gather(u, index_map, out=ghosts),
        lambda: mpicoll.ghost_reduce(u, ghosts, "sum", index_map, out=u),
    ):
        call()
        with counting() as done:
            call()
        assert (done.to_host, done.to_device, done.synchronisations) == (160, 160, 1)
        assert done.on_device <= 160
    rows, dest = (
        cupy.empty((1000, 10)),
        cupy.asarray(np.where(np.arange(1000) % 500, rank, 1 - rank)),
    )
    with counting() as done:
        mpicoll.exchange(rows, dest, WORLD)[0].wait()
    assert max(done.to_host, done.to_device) < 2 * 160


@pytest.mark.parametrize("is_batched", [False, True])
def test_a_dropped_result_waits(cupy, route, size, is_batched):
    small, large = cupy.asarray(np.ones(3)), cupy.asarray(np.ones(9000))
    with mpicoll.batch() if is_batched else contextlib.nullcontext():
        for own in (small, large):
            mpicoll.all_reduce(own, "sum", WORLD, out=own, config=route)
    view = mpicoll.all_reduce(small, "sum", WORLD, out=small, config=route)[1:]
    assert view._pending is not None
    del view
    with cupy.cuda.Stream(non_blocking=True):
        assert_equal(small, np.full(3, 1.0 * size**2))
        assert_equal(large, np.full(9000, 1.0 * size))


def test_outs_of_a_list_may_overlap_other_inputs(cupy, route, size):
    first, second = cupy.asarray(np.full(size, 1.0)), cupy.asarray(np.full(size, 2, np.int64))
    outs = [second.view(float), first.view(np.int64)]
    mpicoll.all_gather_single_coalesced([first[:1], second[:1]], WORLD, out=outs, config=route)
    assert (outs[0].tolist(), outs[1].tolist()) == ([1] * size, [2] * size)


def test_bound_calls_capture_at_each_start(cupy, route, rank, size):
    own, factor, u = cupy.empty(2), cupy.empty(2), cupy.empty(4)
    line, stream = mpicoll.init_device_mesh("cuda", (size,)), cupy.cuda.Stream(non_blocking=True)
    total = mpicoll.bind(mpicoll.all_reduce, own, "sum", WORLD, config=route)
    scaled = mpicoll.bind(mpicoll.all_reduce, own, ReduceOp.PREMUL_SUM(factor), WORLD, config=route)
    halo = mpicoll.bind(mpicoll.halo_exchange, own, 1, line, fill=-1, out=u, config=route)
    best = mpicoll.bind(mpicoll.all_reduce_loc, own, rank, "max", WORLD, config=route)
    for step in (1.0, 2.0, 3.0):
        assign(own, np.full(2, step)), assign(factor, np.full(2, step + 1))
        assert total() is total.wait()
        assert (total().tolist(), scaled().tolist()[0]) == (
            [step * size] * 2,
            step * (step + 1) * size,
        )
        assert [x.tolist() for x in best()] == [[step] * 2, [0, 0]]
        halo.start()
        with pytest.raises(mpicoll.CollectiveError, match="still pending"):
            halo.start()
        delay(cupy, 0.02, gpus[own.device.id]._stream)
        assert halo.wait(stream=stream) is u
        edges = [-1 if is_edge else step for is_edge in (rank == 0, rank == size - 1)]
        got = u.get(stream) if step < 3 else halo.wait().get()
        assert got.tolist() == [edges[0], step, step, edges[1]]


def test_a_bound_result_that_is_held_never_changes(cupy, route, rank, size):
    own, fill, kept = cupy.empty(2), np.zeros(()), []
    stream = cupy.cuda.Stream(non_blocking=True)
    total = mpicoll.bind(mpicoll.all_reduce, own, "sum", WORLD, config=route)
    shifted = mpicoll.bind(mpicoll.shift, own, size, WORLD, fill=fill, config=route)
    for step in (1.0, 2.0, 3.0):
        assign(own, np.full(2, step)), fill.fill(-step)
        total.start(), shifted.start()
        kept.append([call.wait(stream=stream if step == 2 else None) for call in (total, shifted)])
    stream.synchronize()
    values = [[x.tolist() for x in pair] for pair in kept]
    assert values == [[[step * size] * 2, [-step] * 2] for step in (1, 2, 3)]
    assert len({total().data.ptr for _ in range(8)}) <= 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["plain", "bound", "batched"])
def test_ranks_whose_tags_differ_are_told(way, cupy, route, rank, request):
    group = mpicoll.new_group([0, 1], name=request.node.name)
    own, options = cupy.asarray(np.ones(2)), {"tag": f"field {rank}", "config": route}
    if way == "bound":
        total = mpicoll.bind(mpicoll.all_reduce, own, "sum", group, **options)
        total.start()
    else:
        with mpicoll.batch() if way == "batched" else contextlib.nullcontext():
            total = mpicoll.all_reduce(own, "sum", group, **options)
    with pytest.raises(mpicoll.CollectiveMismatch, match=f"tag 'field {1 - rank}'"):
        total.wait()
