"""Showing a result with `out` completes it, and looking at anything else never communicates."""

import code
import inspect

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD
from tests.support import jobs

CELLS = {
    "call": "mpicoll.all_reduce(x, 'sum', WORLD, out=y)",
    "list": "mpicoll.all_reduce_coalesced([x], 'sum', WORLD, out=[y])",
    "view": "mpicoll.all_reduce(x, 'sum', WORLD, out=y).T",
    "batch": "with mpicoll.batch():\n    mpicoll.all_reduce(x, 'sum', WORLD, out=y)\n",
}


@pytest.mark.mpi
@pytest.mark.parametrize("dtype", ["<f8", ">f8"])
@pytest.mark.parametrize("cell", CELLS)
def test_a_call_that_ends_a_cell_fills_its_out(cell, dtype, size, capsys):
    x, y = np.ones(3, dtype), np.zeros(3, dtype)
    prompt = code.InteractiveInterpreter({"mpicoll": mpicoll, "WORLD": WORLD, "x": x, "y": y})
    assert not prompt.runsource(CELLS[cell])
    assert y.tolist() == [size] * 3
    assert "AsyncCollectiveTensor" in capsys.readouterr().out


@pytest.mark.mpi
@pytest.mark.ranks(2, 3)
def test_listing_attributes_waits_for_nobody(comm, rank, size):
    own = comm.Dup()
    mesh = mpicoll.init_device_mesh("cpu", (-1,), comm=own)
    group, rows = mesh.get_group(), mpicoll.IndexMap(1, [0], mesh)
    config = mpicoll.Config(timeout=20)
    if rank == 0:
        total = mpicoll.all_reduce(np.ones(2), "sum", mesh, config=config)
        for value in (mesh, group, rows, total):
            for _, member in inspect.getmembers(value):
                repr(member)
        assert not total.is_completed()
    comm.Barrier()
    if rank:
        total = mpicoll.all_reduce(np.ones(2), "sum", mesh, config=config)
    assert total.tolist() == [size] * 2
    assert "real" in dir(total)
    assert mesh.comm.allreduce(1) == group.comm.allreduce(1) == size
    own.Free()


def test_looking_at_the_world_does_not_start_mpi():
    source = """
        import inspect, sys, mpicoll
        print(inspect.getmembers(mpicoll), inspect.getmembers(mpicoll.WORLD), bool(mpicoll.WORLD))
        assert "mpi4py.MPI" not in sys.modules
    """
    jobs.run_script(source, ranks=1).succeeded()
