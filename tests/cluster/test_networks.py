"""What only a real network would punish: congestion, and memory that changes under the NIC."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

import mpicoll
from mpicoll import _tuning
from mpicoll._transports import scattering
from mpicoll._transports.topology import Topology
from tests.support import jobs


def peers_in_order(nodes, rank, direction):
    topology = Topology.__new__(Topology)
    topology._place(nodes, rank)
    far = {peer: None for node in nodes for peer in node if rank not in node}
    return list(scattering.staggered(far, topology, rank, direction))


@pytest.mark.parametrize(("count", "width"), [(2, 4), (5, 1), (3, 3)])
def test_at_each_place_in_their_order_the_ranks_send_to_different_peers(count, width, rng):
    nodes, ranks = rng.permutation(count * width).reshape(count, -1).tolist(), range(count * width)
    sends, receives = (
        [peers_in_order(nodes, rank, direction) for rank in ranks]
        for direction in (scattering.SENDS, scattering.RECEIVES)
    )
    for place in range((count - 1) * width):
        assert [receives[sends[rank][place]][place] for rank in ranks] == list(ranks)


def check_one_send_at_a_time():
    """Each rank in turn waits, while the others have gone on to a barrier of their own."""
    from mpi4py import MPI

    _tuning.SENDS_IN_FLIGHT, comm = 1, MPI.COMM_WORLD
    rank, size = comm.rank, comm.size
    for copy_input in (True, False):
        config = mpicoll.Config(copy_input=copy_input)
        x = np.repeat(10.0 * rank + np.arange(size), 100_000)
        for waiter in range(size):
            results = [mpicoll.all_to_all_single(x, None, None, comm, config=config) for _ in "ab"]
            if rank != waiter:
                comm.Barrier()
            for result in reversed(results):
                assert (10 * np.arange(size) + rank == result.wait(60).reshape(size, -1).T).all()
            if rank == waiter:
                comm.Barrier()
    mpicoll.all_to_all_single(x, None, None, mpicoll.WORLD).wait()
    steps = re.findall(r"MPI_Isend|TEST_MPI", str(mpicoll.WORLD._channel.history[-1].plan))
    assert steps.count("MPI_Isend") > 1
    assert "MPI_Isend MPI_Isend" not in " ".join(steps)
    with pytest.raises(mpicoll.CollectiveMismatch):
        mpicoll.all_to_all_single(x if rank else x.view("i8"), None, None, mpicoll.WORLD).wait(60)


@pytest.mark.parametrize("first_import", ["mpicoll", "mpi4py.MPI"])
def test_sends_that_are_held_back_need_nothing_from_python(first_import, request):
    # Open MPI's all-to-alls are messages too, and without a window they are held back.
    settings = request.getfixturevalue("over_tcp") if jobs.is_mpich() else {"MPICOLL_WINDOW": "0"}
    source = f"""
        import {first_import}
        from tests.cluster.test_networks import check_one_send_at_a_time
        check_one_send_at_a_time()
    """
    jobs.run_script(source, ranks=4, env=settings, timeout=240).succeeded()


def test_memory_that_mpi_has_seen_is_unmapped_before_it_gets_other_pages(over_tcp, tmp_path):
    shim = tmp_path / "cache.so"
    source = Path(__file__).with_name("registration_cache.c")
    jobs.run(["cc", "-shared", "-fPIC", source, "-o", shim]).succeeded()
    script = """if True:
        import ctypes, numpy as np, mpicoll
        from mpi4py import MPI
        def variable(kind, name):
            return kind.in_dll(ctypes.CDLL(None), name)
        real = ctypes.cast(ctypes.CDLL(MPI.__file__).PMPI_Isend, ctypes.c_void_p)
        variable(ctypes.c_void_p, "real_isend").value = real.value
        for step, mebibytes in enumerate([1, 3, 2] * 3):
            x = np.full(mebibytes << 17, float(step))
            assert (mpicoll.all_to_all_single(x, None, None, mpicoll.WORLD) == step).all()
        assert variable(ctypes.c_int, "removals").value > 0
        assert variable(ctypes.c_int, "stale_sends").value == 0
    """
    command = [jobs.mpiexec(), "-n", 4, "env", f"LD_PRELOAD={shim}", sys.executable, "-c", script]
    jobs.run(command, env=over_tcp | {"MPICOLL_POOL_MB": "0"}, timeout=240).succeeded()


@pytest.mark.mpi
@pytest.mark.several_nodes
def test_sends_of_changing_lengths_free_their_datatypes(rank, size):
    """MPICH hands out freed handles again, so new datatypes show whether any have been kept."""
    from mpi4py import MPI

    if not mpicoll.WORLD._channel.topology.pads_sends:
        pytest.skip("only MPICH over TCP gets a datatype for each send")
    handles, steps = set(), 100
    for step in range(steps):
        dest = np.repeat(np.arange(size), 50 + step)
        rows, _ = mpicoll.exchange(dest, dest, mpicoll.WORLD, neighbours=range(size))
        assert rows.tolist() == [rank] * len(dest)
        probes = [MPI.BYTE.Create_contiguous(2) for _ in range(8)]
        handles |= {probe.handle for probe in probes}
        for probe in probes:
            probe.Free()
    assert len(handles) < steps // 2
