"""The window under a limit on virtual memory (`ulimit -v`)."""

import pytest

from tests.support import jobs

_LIMITED = """
        import mmap, resource
        import numpy as np
        from mpi4py import MPI
        from mpicoll import *
        from mpicoll._native.loader import load

        MIB, rank, size = 2**20, MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size

        def virtual_bytes():
            return int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE

        def leave_room(nbytes):
            resource.setrlimit(resource.RLIMIT_AS, (virtual_bytes() + nbytes, -1))

        def last_transport():
            return WORLD._channel.history[-1].transport
"""


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_window_grows_with_the_calls(nodes):
    if nodes > 1 and not jobs.is_mpich():
        pytest.skip("only MPICH takes one machine for two nodes")
    source = f"""{_LIMITED}
        from mpicoll._native.memory import share
        share.bytes_per_rank = lambda: 256 * MIB
        resource.setrlimit(resource.RLIMIT_FSIZE, (6 * MIB, -1))  # so that they span files
        if rank != 1:  # which maps the others whole
            leave_room(1800 * MIB)
        ring = init_device_mesh("cpu", (size,), periodic=True)
        for length in (1, 1000, 100_000, 2**19 + 1, 2**20):
            x, ranks = np.arange(length), np.arange(size)[:, None]
            assert np.array_equal(all_reduce(x + rank, "sum", WORLD), (x + ranks).sum(0))
            assert last_transport() != "mpi"
            assert np.array_equal(all_gather_single(x[None] + rank, 0, WORLD), x + ranks)
            assert np.array_equal(shift(x + rank, 1, ring), x + (rank - 1) % size)
            rows, _ = exchange(x + rank, np.full(length, (rank + 2) % size), WORLD)
            assert np.array_equal(rows, x + (rank - 2) % size)
        assert rank == 1 or np.empty(900 * MIB, np.uint8).size  # the program keeps its room

        large = np.ones(WORLD._channel.topology.limit // 16 // 8 // 2 + 1)
        assert all_reduce(large, "sum", WORLD).sum() == size * len(large)
        assert last_transport() == "mpi"
    """
    cliques = {"MPIR_CVAR_NUM_CLIQUES": str(nodes), "MPIR_CVAR_CLIQUES_BY_BLOCK": "1"}
    job = jobs.run_script(source, ranks=2 + nodes, env=cliques | {"MALLOC_ARENA_MAX": "1"})
    assert "mpicoll:" not in job.succeeded().stderr


def test_a_call_that_does_not_fit_names_the_limit():
    source = f"""{_LIMITED}
        leave_room(2000 * MIB)
        shm, x = Config("shm"), np.zeros(64 * MIB, np.uint8)
        broadcast(x[:MIB], 0, WORLD, config=shm).wait()
        load("window.has_been_read")
        if rank == 1:
            leave_room(30 * MIB)
            try:
                broadcast(x, 1, WORLD, config=shm, out=x)
            except MemoryError as error:
                print("writing:", error, flush=True)
        try:
            broadcast(x, 0, WORLD, config=shm, out=x).wait()
        except CollectiveError as error:
            print("reading:", error, flush=True)
        assert broadcast(rank + 5, 0, WORLD, config=Config("mpi")) == 5
    """
    lines = jobs.run_script(source).succeeded().stdout.splitlines()
    assert [line.split(":")[0] for line in lines] == ["writing", "reading"]
    assert all("ulimit -v" in line and "MPICOLL_WINDOW=0" in line for line in lines)
