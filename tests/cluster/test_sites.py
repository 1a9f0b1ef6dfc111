"""Set-ups that sites have: other Pythons, containers, profilers, nested and spawned jobs."""

import os
import shutil
import socket
import sys
import textwrap

import pytest

from mpicoll._native.memory import handover
from tests.support import jobs

ON_THE_WINDOW = """
        import numpy as np
        import mpicoll

        window = mpicoll.Config(transport="shm")
        for length in (2, 3 * 2**20):
            x = np.arange(length)
            assert (mpicoll.all_reduce(x, "sum", mpicoll.WORLD, config=window) == 2 * x).all()
        assert (mpicoll.broadcast(x, 0, mpicoll.WORLD, shared=True) == x).all()
"""


def test_a_python_without_memfd_create():
    jobs.run_script(
        "\n        import os; vars(os).pop('memfd_create', None)" + ON_THE_WINDOW
    ).succeeded()


def test_messages_span_the_files_of_an_arena_under_a_size_limit():
    limit = """
        import resource
        from mpi4py import MPI
        from mpicoll._native.memory import arena, share

        share.bytes_per_rank = lambda: 2**30
        resource.setrlimit(resource.RLIMIT_FSIZE, (25 * 2**20, 25 * 2**20))
        assert len(arena.own_arena().id.descriptors) > 1
    """
    jobs.run_script(limit.rstrip() + ON_THE_WINDOW).succeeded()


def test_what_exceeds_a_small_limit_on_file_size_goes_another_way():
    source = """
        import resource
        import numpy as np
        from mpi4py import MPI
        import mpicoll
        from mpicoll import WORLD
        from mpicoll._native.memory import arena

        arena._SMALLEST_BYTES = 2**27
        if MPI.COMM_WORLD.rank == 0:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, 2**21))
        for length, transport in ((2, "shm"), (2**24 + 1, "mpi")):
            x = np.arange(length)
            assert (mpicoll.all_reduce(x, "sum", WORLD) == 2 * x).all()
            assert WORLD._channel.history[-1].transport == transport
        assert (mpicoll.exchange(x, np.full(len(x), 1 - WORLD.rank()), WORLD)[0] == x).all()
        assert (mpicoll.broadcast(x, 1, WORLD, shared=True) == x).all()
    """
    job = jobs.run_script(source).succeeded()
    assert "gives each rank a copy, since the table exceeds the limit on file size" in job.stderr


def test_a_table_that_one_rank_cannot_map_is_refused_by_all():
    source = """
        import resource
        import numpy as np, pytest
        from mpi4py import MPI
        import mpicoll

        if MPI.COMM_WORLD.rank == 1:
            pages = int(open("/proc/self/statm").read().split()[0])
            resource.setrlimit(resource.RLIMIT_AS, (pages * 4096 + 2**30, -1))
        def table(nbytes):
            ones = np.broadcast_to(np.uint8(1), nbytes)
            return mpicoll.broadcast(ones, 0, mpicoll.WORLD, shared=True)
        with pytest.raises(MemoryError, match=r"rank 1 cannot map the table.*ulimit -v"):
            table(2**30)
        assert table(2**20)[-1] == 1
    """
    jobs.run_script(source).succeeded()


# MPI's own transports must not need each other's /proc either.
_IN_CONTAINERS = {
    "MPIR_CVAR_CH4_CMA_ENABLE": "0",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "OMPI_MCA_smsc": "^cma",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
}


@pytest.mark.parametrize("more", [(), ("--pid", "--fork", "--mount-proc")])
def test_ranks_in_namespaces_of_their_own(more):
    container = ["unshare", "--map-root-user", *more]
    if not shutil.which("unshare") or jobs.run([*container, "true"]).status:
        pytest.skip("this user may not make namespaces")
    if more and not jobs.is_mpich():
        pytest.skip("Open MPI names its shared memory by pid")
    source = f"""{ON_THE_WINDOW}
        assert mpicoll.WORLD._channel.window.needs_sockets
        uncaptured = mpicoll.Config(copy_input=False)
        x += mpicoll.WORLD.rank()
        assert mpicoll.all_reduce(x, "sum", mpicoll.WORLD, config=uncaptured)[-1] == 2 * len(x) - 1
    """
    command = [jobs.mpiexec(), "-n", 2, *container, sys.executable, "-c", textwrap.dedent(source)]
    assert "mpicoll:" not in jobs.run(command, env=_IN_CONTAINERS).succeeded().stderr


def test_descriptors_go_only_to_this_user_for_the_secret(tmp_path, monkeypatch):
    def count_fetched(ticket):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(ticket.address)
            try:
                connection.sendall(ticket.secret)
                descriptors = socket.recv_fds(connection, 1, 1)[1]
            except ConnectionError:
                return 0
        return len(list(map(os.close, descriptors)))

    with (tmp_path / "file").open("w+") as file, handover.offered([file.fileno()]) as ticket:
        assert count_fetched(ticket._replace(secret=bytes(16))) == 0
        assert count_fetched(ticket) == 1
        other_user = os.geteuid() + 1
        monkeypatch.setattr(os, "geteuid", lambda: other_user)
        assert count_fetched(ticket) == 0
    with pytest.raises(ConnectionRefusedError):
        count_fetched(ticket)


_PROFILER = """
extern "C" {
int started, tested;
void *real_start, *real_test;
int MPI_Iallreduce(long a, long b, long c, long d, long e, long f, long g) {
    started++;
    return ((int (*)(long, long, long, long, long, long, long))real_start)(a, b, c, d, e, f, g);
}
int MPI_Test(long request, int *flag, long status) {
    int error = ((int (*)(long, int *, long))real_test)(request, flag, status);
    tested += *flag != 0;
    return error;
}
}
"""


def test_a_preloaded_profiler_sees_requests_start_and_finish(tmp_path):
    if not shutil.which("g++"):
        pytest.skip("there is no g++")
    source, shim = tmp_path / "profiler.cc", tmp_path / "profiler.so"
    source.write_text(_PROFILER)
    jobs.run(["g++", "-shared", "-fPIC", "-o", shim, source]).succeeded()
    script = f"""if True:
        import ctypes
        import mpicoll

        shim, library = ctypes.CDLL({str(shim)!r}), mpicoll._mpi.library()
        for name, real in ("real_start", library.PMPI_Iallreduce), ("real_test", library.PMPI_Test):
            ctypes.c_void_p.in_dll(shim, name).value = ctypes.cast(real, ctypes.c_void_p).value
        for _ in range(5):
            mpicoll.all_reduce(1, "sum", mpicoll.WORLD, config=mpicoll.Config("mpi")).wait()
        assert [ctypes.c_int.in_dll(shim, x).value for x in ("started", "tested")] == [5, 5]
    """
    preloaded = ["env", f"LD_PRELOAD={shim}", sys.executable, "-c", script]
    jobs.run([jobs.mpiexec(), "-n", 2, *preloaded]).succeeded()


def test_a_job_submitted_from_a_step_is_no_task_of_it():
    program = [sys.executable, "-c", "import mpicoll; mpicoll.barrier(mpicoll.WORLD)"]
    step = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "ENVIRONMENT": "BATCH"}
    assert "LaunchError" in jobs.run(program, env=step | {"SLURM_NTASKS": "4"}).stderr
    jobs.run(program, env=step | {"SLURM_NTASKS": "1"}).succeeded()


def test_meshes_on_spawned_ranks(tmp_path):
    if not jobs.is_mpich():
        pytest.skip("Open MPI spawns only with a network between its ranks")
    source = """
        import sys
        import numpy as np
        from mpi4py import MPI
        import mpicoll

        parent = MPI.Comm.Get_parent()
        comm = (parent or MPI.COMM_WORLD.Spawn(sys.executable, [__file__], 2)).Merge(bool(parent))
        rank, names = comm.rank, ("a", "b", "c")
        cube = mpicoll.init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=names, comm=comm)
        assert (cube.mesh < 0).sum() == 2
        assert cube.get_coordinate() == (rank // 2, 0, rank % 2)

        def members(group):
            return mpicoll.all_gather_single([rank], 0, group).tolist()

        assert members(cube["a", "c"]) == [0, 1, 2, 3]
        assert members(cube["b", "c"]) == [rank & 2, rank | 1]
        assert members(mpicoll.DeviceMesh.from_group(comm, "cpu")) == [0, 1, 2, 3]
        grid = comm.Create_cart((2, 2), (True, True))
        assert members((cube, "a")) == members((grid, 0)) == [rank & 1, rank | 2]
        assert mpicoll.halo_exchange(np.full((1, 1), rank), 1, grid)[0, 0] == 3 - rank
        ring = mpicoll.init_device_mesh("cpu", (3,), periodic=True, comm=comm)
        assert rank == 3 or mpicoll.shift(rank, 1, ring) == (rank - 1) % 3
        print("right", flush=True)
    """
    (script := tmp_path / "spawning.py").write_text(textwrap.dedent(source))
    assert jobs.run_python(script).succeeded().stdout.count("right") == 4
