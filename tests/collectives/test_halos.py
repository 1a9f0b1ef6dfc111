import numpy as np
import pytest

import mpicoll
from tests.support import arrays
from tests.support.arrays import assert_same

pytestmark = pytest.mark.mpi


def random_mesh(rng, size):
    shape = np.ones(rng.integers(1, 4), int)
    for factor in (2, 2, 2, 3):
        if size % (shape.prod() * factor) == 0:
            shape[rng.integers(len(shape))] *= factor
    return mpicoll.init_device_mesh("cpu", shape, periodic=rng.random(len(shape)) < 0.5)


def test_a_halo_is_a_window_on_the_padded_array(rng, rank, size, config):
    for _ in range(30 if size <= 4 else 10):
        mesh, dtype = random_mesh(rng, size), arrays.pick(rng, arrays.NUMBERS)
        widths = rng.integers(0, 3, mesh.ndim).tolist()
        extents = [
            n * width + rng.integers(0, 5) for n, width in zip(mesh.shape, widths, strict=True)
        ]
        padded = everything = arrays.values(rng, (*extents, *[2] * rng.integers(2)), dtype)
        for axis, (width, wraps) in enumerate(zip(widths, mesh.periodic, strict=True)):
            margins = [(width, width) if other == axis else (0, 0) for other in range(padded.ndim)]
            mode = {"mode": "wrap"} if wraps and width else {"constant_values": 1}
            padded = np.pad(padded, margins, **mode)
        block = tuple(mesh.block_slice(n, axis) for axis, n in enumerate(extents))
        window = tuple(slice(s.start, s.stop + 2 * w) for s, w in zip(block, widths, strict=True))
        own = arrays.in_some_layout(rng, everything[block], rank)
        assert_same(mpicoll.halo_exchange(own, widths, mesh, fill=1, config=config), padded[window])


@pytest.mark.ranks(4)
def test_a_halo_waits_for_neighbours_only(rank, config, comm):
    line = mpicoll.init_device_mesh("cpu", (4,))
    if rank == 3:
        comm.recv(source=0)
    halo = mpicoll.halo_exchange([rank + 1], 1, line, config=config)
    assert halo.tolist() == [0, 1, 2, 3, 4, 0][rank : rank + 3]
    if rank == 0:
        comm.send("done", 3)


def test_shift_wraps_on_periodic_dimensions_only(rng, rank, size, config):
    for _ in range(6):
        mesh, offset = random_mesh(rng, size), int(rng.integers(-5, 6))
        for axis in range(mesh.ndim):
            source = list(mesh.get_coordinate())
            source[axis] -= offset
            inside = mesh.periodic[axis] or 0 <= source[axis] < mesh.shape[axis]
            source[axis] %= mesh.shape[axis]
            for group in ((mesh, axis), mesh.get_group(axis), mesh.get_group(axis).group_name):
                shifted = mpicoll.shift(rank, offset, group, fill=-7, config=config)
                assert shifted == (mesh.mesh[tuple(source)] if inside else -7)


def test_fills_that_compare_equal_stay_apart(size):
    def filled(x, fill):
        return mpicoll.shift(x, size, mpicoll.WORLD, fill=fill).wait()

    assert [np.signbit(filled(np.ones(()), fill)) for fill in (0.0, -0.0)] == [False, True]
    assert np.isnan(filled(1.0, np.nan))
    assert filled("abc", "no") == "no"
    assert filled(np.zeros((), "i4,f4"), (1, 2.5)).tolist() == (1, 2.5)
    record = filled(np.zeros((), arrays.RECORD), (1, [2.5, 3], True))
    assert (record["id"], record["at"].tolist()) == (1, [2.5, 3])
    moment = np.datetime64("2020-01-01T00:00:00.000001000")
    assert filled(np.zeros((), "M8[us]"), moment) == moment
    for not_a_time in ("NaT", np.datetime64("NaT", "s")):
        assert np.isnat(filled(np.zeros((), "M8[us]"), not_a_time))
    assert np.isnat(filled(np.zeros((), "m8[s]"), "NaT"))
    assert filled(np.zeros((), "m8[s]"), 5) == np.timedelta64(5, "s")
    for dtype, lossy in (
        ("U2", "hello"),
        ("i4,i4", 1.5),
        ("M8[D]", moment),
        ("i4,i4", (1,)),
        ("m8[s]", np.float64(1.5)),
    ):
        with pytest.raises(TypeError, match="can hold"):
            filled(np.zeros((), dtype), lossy)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("other", [(4, 3, 2), (4, 2, 2)], ids=["equal bytes", "fewer bytes"])
def test_faces_that_differ_are_a_mismatch(other, rank, size, config, comm):
    mesh = mpicoll.init_device_mesh("cpu", (2, 1, 1), comm=comm.Dup())
    if config.transport == "mpi" and other == (4, 2, 2):
        pytest.skip("MPI itself fails on a message that is too long")
    with pytest.raises(mpicoll.CollectiveMismatch, match="halo_exchange"):
        mpicoll.halo_exchange(np.ones(other if rank else (4, 2, 3)), 1, mesh, config=config).wait()
    if mesh.get_group(0)._channel.is_on_one_node:  # or else the group refuses further calls
        assert mpicoll.all_reduce(1, "sum", mesh, config=config) == size
