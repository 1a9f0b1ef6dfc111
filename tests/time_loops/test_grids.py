"""Halos and their adjoint, against `np.pad` of the whole array."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest

import mpicoll
from mpicoll import _tuning
from tests.collectives.test_halos import random_mesh
from tests.support import arrays
from tests.support.arrays import assert_same, pick
from tests.time_loops.test_out import some_out

pytestmark = pytest.mark.mpi
_NOWHERE = -1


class Grid(NamedTuple):
    mesh: mpicoll.DeviceMesh
    shape: tuple
    widths: list
    axes: list

    @classmethod
    def random(cls, rng, size):
        mesh = random_mesh(rng, size)
        shape = [2] * (mesh.ndim + rng.integers(2))
        axes = rng.permutation(len(shape))[: mesh.ndim].tolist()
        widths = rng.integers(0, 3, (mesh.ndim, 2)).tolist()
        for axis, ranks, pair in zip(axes, mesh.shape, widths, strict=True):
            shape[axis] = ranks * (max(pair) + 1) + int(rng.integers(3))
            if ranks == 1 and rng.random() < 0.5:  # the block may be thinner than the halo
                shape[axis], pair[rng.integers(2)] = int(rng.integers(1, 4)), 3
        return cls(
            mesh, tuple(shape), widths, [x - len(shape) * int(rng.integers(2)) for x in axes]
        )

    def sources(self, mode, rank):
        """For each cell of a rank's padded block, the flat index of its cell in the whole."""
        cells, window = np.arange(np.prod(self.shape)).reshape(self.shape), self.block(rank)
        for axis, pair, wraps in zip(self.axes, self.widths, self.mesh.periodic, strict=True):
            margins = [(0, 0)] * cells.ndim
            margins[axis] = pair
            if wraps or mode in ("edge", "reflect", "symmetric"):
                cells = np.pad(cells, margins, "wrap" if wraps else mode)
            else:
                cells = np.pad(cells, margins, constant_values=_NOWHERE)
            window[axis] = slice(window[axis].start, window[axis].stop + sum(pair))
        return cells[tuple(window)]

    def block(self, rank):
        window, here = [slice(None)] * len(self.shape), np.unravel_index(rank, self.mesh.shape)
        for dim, axis in enumerate(self.axes):
            ends = np.cumsum([0, *self.mesh.block_sizes(self.shape[axis], dim)])
            window[axis] = slice(ends[here[dim]], ends[here[dim] + 1])
        return window

    def interior(self, padded):
        window = [slice(None)] * padded.ndim
        for axis, (before, after) in zip(self.axes, self.widths, strict=True):
            window[axis] = slice(before, padded.shape[axis] - after)
        return padded[tuple(window)]

    def sides(self, shape):
        """On how many sides of the interior each cell lies."""
        count = np.zeros(shape, int)
        for axis, (before, after) in zip(self.axes, self.widths, strict=True):
            along = np.indices(shape)[axis]
            count += (along < before) | (along >= shape[axis] - after)
        return count


def expected_halo(grid, whole, rank, mode, corners, old, fill):
    sources = grid.sources(mode, rank)
    expected = whole.ravel()[sources]
    expected[sources == _NOWHERE] = fill
    kept = (sources == _NOWHERE) & (mode == "keep") | (grid.sides(sources.shape) > 1) & (
        not corners
    )
    expected[kept] = fill if old is None else old[kept]
    return expected


@pytest.mark.parametrize("fixed_plans", [4, 0])
def test_every_mode_layout_and_place(fixed_plans, monkeypatch, rng, rank, size, config):
    monkeypatch.setattr(_tuning, "FIXED_VARIANTS", fixed_plans)
    modes = ("constant", "edge", "reflect", "symmetric", "keep")
    for mode, place in itertools.product(modes * (2 if size <= 4 else 1), ("new", "out", "in")):
        grid, corners = Grid.random(rng, size), bool(rng.integers(2))
        wholes = [arrays.values(rng, grid.shape, pick(rng, arrays.MOVABLE)) for _ in range(2)]
        inputs, outs, expected = [], [], []
        for whole in wholes:
            own, local = whole[tuple(grid.block(rank))], np.random.default_rng(rank)
            out = old = None
            if place != "new":
                old = arrays.values(local, grid.sources(mode, rank).shape, whole.dtype)
                out = some_out(rng, old, rank)
                out[...] = old
            if place == "in":
                grid.interior(out)[...] = own
            inputs.append(grid.interior(out) if place == "in" else own)
            outs.append(out)
            expected.append(
                expected_halo(grid, whole, rank, mode, corners, old, np.zeros((), whole.dtype))
            )
        options = {"mode": mode, "axes": grid.axes, "corners": corners, "config": config}
        if rng.random() < 0.5:
            outs = outs if place != "new" else None
            results = mpicoll.halo_exchange_coalesced(
                inputs, grid.widths, grid.mesh, out=outs, **options
            )
        else:
            results = [
                mpicoll.halo_exchange(inputs[0], grid.widths, grid.mesh, out=outs[0], **options)
            ]
        for result, wanted in zip(results, expected, strict=False):
            assert_same(result, wanted)


def test_halo_reduce_equals_its_definition(rng, rank, size, config):
    for op, dtype in [
        ("sum", "f8"),
        ("sum", "c8"),
        ("max", "i2"),
        ("sum", "f2"),
        ("bor", "u4"),
    ] * 3:
        grid = Grid.random(rng, size)
        sources = [grid.sources("keep", peer) for peer in range(size)]
        padded = [arrays.values(rng, x.shape, dtype) for x in sources]
        whole = np.zeros(grid.shape, dtype)
        for peer in range(size):
            whole[tuple(grid.block(peer))] = grid.interior(padded[peer])
        for cells, values in zip(sources, padded, strict=True):
            is_ghost = (cells != _NOWHERE) & (grid.sides(cells.shape) > 0)
            arrays.UFUNCS[op].at(whole.reshape(-1), cells[is_ghost], values[is_ghost])
        own = some_out(rng, padded[rank], rank)
        own[...] = padded[rank]
        out = pick(rng, (None, grid.interior(own), some_out(rng, grid.interior(own), rank)))
        options = {"reduceOp": op, "axes": grid.axes, "out": out, "config": config}
        result = mpicoll.halo_reduce(own, grid.widths, grid.mesh, **options)
        assert_same(result, whole[tuple(grid.block(rank))])


def test_halo_reduce_is_the_adjoint(rng, rank, size, config):
    local = np.random.default_rng(rank)
    for _ in range(8):
        grid = Grid.random(rng, size)
        y = local.integers(-99, 99, grid.sources("keep", rank).shape)
        x = local.integers(-99, 99, grid.interior(y).shape)
        forth = mpicoll.halo_exchange(x, grid.widths, grid.mesh, axes=grid.axes, config=config)
        back = mpicoll.halo_reduce(y, grid.widths, grid.mesh, axes=grid.axes, config=config)
        assert mpicoll.all_reduce((forth * y).sum() - (back * x).sum(), "sum", mpicoll.WORLD) == 0


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("mode", ["wrap", "constant", "edge", "reflect", "symmetric"])
def test_an_axis_on_one_rank_may_be_thinner_than_the_halo(mode, monkeypatch, rng, rank, size):
    monkeypatch.setattr(_tuning, "FIXED_VARIANTS", 0)
    mesh = mpicoll.init_device_mesh("cpu", (size, 1), periodic=mode == "wrap")
    mode = mode.replace("wrap", "constant")
    for pair, length in itertools.product([(2, 2), (0, 5), (9, 1)], (6, 4, 3, 2, 1)):
        grid = Grid(mesh, (2 * size, length), [(1, 1), pair], [0, 1])
        whole, sources = rng.random(grid.shape), [grid.sources("keep", x) for x in range(size)]
        padded = mpicoll.halo_exchange(whole[mesh.block(grid.shape)], grid.widths, mesh, mode=mode)
        assert_same(padded, expected_halo(grid, whole, rank, mode, True, None, 0))
        blocks, totals = [rng.integers(99, size=x.shape) for x in sources], np.zeros(whole.size + 1)
        np.add.at(totals, np.array(sources), np.array(blocks))
        expected = totals[:-1].reshape(grid.shape)[mesh.block(grid.shape)].astype(int)
        assert_same(mpicoll.halo_reduce(blocks[rank], grid.widths, mesh), expected)


def test_a_halo_cannot_repeat_a_block_without_end(size):
    mesh = mpicoll.init_device_mesh("cpu", (size, 1, 1), periodic=True)
    for shape, width in (((1, 0, 1), 1), ((1, 1, 1), (1, 1, 10**12)), ((1, 1, 1), (1, 999, 999))):
        with pytest.raises(ValueError, match="is wider than this rank's block"):
            mpicoll.halo_exchange(np.ones(shape), width, mesh)


def test_half_precision_is_rounded_once(size, config):
    ring = mpicoll.init_device_mesh("cpu", (size,), periodic=True)
    assert mpicoll.halo_reduce(np.float16([1, 2048, 1]), 1, ring, config=config) == 2050


@pytest.mark.ranks(2)
def test_in_place_only_the_faces_are_touched(rank, config):
    """The block is 128 GiB of address space, which no copy of the interior would survive."""
    import mmap

    rows, no_reserve = 1 << 31, 0x4000
    memory = mmap.mmap(-1, rows * 64, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    u, ring = (
        np.ndarray((rows, 8), float, memory),
        mpicoll.init_device_mesh("cpu", (2,), periodic=True),
    )
    u[[1, -2]] = rank + 1
    halo = mpicoll.halo_exchange(u[1:-1], 1, ring, out=u, config=config)
    u[1] = 7  # the interior is still the caller's
    assert halo.wait()[[0, 1, -1], 0].tolist() == [2 - rank, 7, 2 - rank]
    mpicoll.halo_reduce(u, 1, ring, out=u[1:-1], config=config)
    assert u[[1, -2], 0].tolist() == [8 + rank, 2 * rank + 2]


@pytest.mark.ranks(4, 8)
def test_a_cartesian_communicator_is_a_mesh(rank, size, comm):
    for periods in ((True, True), (False, True)):  # the second reuses the first's handle
        cart = comm.Create_cart((2, size // 2), periods)
        mesh, block = (
            mpicoll.init_device_mesh("cpu", (2, -1), periodic=periods),
            np.full((2, 2), rank + 1),
        )
        for use in (
            lambda grid, block=block: mpicoll.halo_exchange(block, 1, grid),
            lambda grid, block=block: mpicoll.shift(block, 1, (grid, 0)),
            lambda grid, block=block: mpicoll.halo_reduce(np.pad(block, 1, "edge"), 1, grid),
        ):
            assert_same(use(cart), use(mesh).wait())
        cart.Free()


@pytest.mark.ranks(2, 3)
def test_a_shared_axis_must_be_as_thick_as_the_halo(size):
    mesh, x = mpicoll.init_device_mesh("cpu", (size, 1)), np.zeros((2, 2))
    with pytest.raises(ValueError, match=r"width=\(0, 3\) is wider"):
        mpicoll.halo_exchange(x, ((0, 3), 1), mesh)
    with pytest.raises(ValueError, match="length 0 without its ghost cells along axis 0"):
        mpicoll.halo_reduce(x, 1, mesh)
    if mesh.get_rank() in (0, size - 1):
        with pytest.raises(ValueError, match="needs a block longer than width=2"):
            mpicoll.halo_exchange(x, 2, mesh, mode="reflect")


def test_bad_arguments(size):
    mesh, x = mpicoll.init_device_mesh("cpu", (size, 1)), np.zeros((2, 2))
    for options, kind, text in (
        ({"axes": (0, -2)}, ValueError, "names an axis twice"),
        ({"axes": (0,)}, ValueError, "for each of the mesh's 2 dimensions"),
        ({"axes": (0, 2)}, IndexError, "axes=2 is out of range"),
        ({"mode": "wrap"}, ValueError, "or a periodic mesh"),
        ({"width": ((1, 2, 3), 1)}, ValueError, "may be a pair"),
        ({"corners": "no"}, TypeError, "must be True or False"),
    ):
        with pytest.raises(kind, match=text):
            mpicoll.halo_exchange(x, **{"width": 1, "mesh": mesh, **options})
    with pytest.raises(ValueError, match="without its ghost cells"):
        mpicoll.halo_reduce(x, (0, 2), mesh)
    with pytest.raises(ValueError, match="use 'sum', and scale it"):
        mpicoll.halo_reduce(x, 0, mesh, reduceOp="avg")
    assert mpicoll.halo_exchange(x[:2], 1, mesh, mode=" Edge").wait().shape == (4, 4)
