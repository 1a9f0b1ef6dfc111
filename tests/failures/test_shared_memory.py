"""Machines on which shared memory is scarce or out of reach."""

import shutil
import subprocess

import pytest

_PRIVATE_DEV_SHM = (
    *("unshare", "--map-root-user", "--mount", "sh", "-c"),
    *('mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"),
)


def test_full_dev_shm(scene):
    if not shutil.which("unshare") or subprocess.run([*_PRIVATE_DEV_SHM, "true"]).returncode:
        pytest.skip("this user may not make a mount namespace")
    scene.run(
        """
        comm.Dup().allgather(bytes(1000))  # MPI itself needs some pages there
        if rank == 0:
            before = set(os.listdir("/dev/shm"))
            free = os.statvfs("/dev/shm")
            with open("/dev/shm/filler", "wb") as filler:
                os.posix_fallocate(filler.fileno(), 0, free.f_bavail * free.f_frsize - (1 << 20))
        comm.Barrier()
        barrier(WORLD)
        if rank == 0:
            with open("/dev/shm/rest", "wb") as filler:
                free = os.statvfs("/dev/shm")
                os.posix_fallocate(filler.fileno(), 0, free.f_bavail * free.f_frsize)
            assert os.statvfs("/dev/shm").f_bavail == 0
        barrier(WORLD)
        big = np.arange(10 << 20, dtype=float)  # larger than all of /dev/shm
        assert np.array_equal(all_reduce(big, "sum", WORLD, config=Config("shm")), big * 2)
        barrier(WORLD)
        if rank == 0:
            os.remove("/dev/shm/filler"), os.remove("/dev/shm/rest")
            assert set(os.listdir("/dev/shm")) <= before
        barrier(WORLD)
        """,
        wrapper=_PRIVATE_DEV_SHM,
    ).succeeded()


def test_one_rank_that_cannot_share_memory_leads_all_to_mpi_with_one_warning(scene):
    job = scene.run("""
        import resource
        if rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        big = np.arange(1 << 20, dtype=float)
        assert np.array_equal(all_reduce(big, "sum", WORLD), big * 2)
        assert all_reduce(1, "sum", new_group([1, 0])) == 2
        try:
            total(config=Config("shm"))
        except ValueError as error:
            say(error)
    """).succeeded()
    reason = "rank 1 cannot share memory: files are limited to 1048576 bytes (ulimit -f)"
    assert job.stdout.count(reason) == 2
    (warning,) = job.stderr.splitlines()
    assert "group 'world' takes the slower MPI transport" in warning
    assert reason in warning


def test_the_window_can_be_turned_off(scene):
    source = """
        assert all_reduce(np.ones(1 << 16), "sum", WORLD)[-1] == 2
        assert "memfd:mpicoll" not in open("/proc/self/maps").read()
    """
    assert scene.run(source, env={"MPICOLL_WINDOW": " Off"}).succeeded().stderr == ""
