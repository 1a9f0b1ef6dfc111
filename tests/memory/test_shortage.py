"""The default cap of the pools, and what happens when memory runs out."""

import errno
import mmap
import os
import sys
import textwrap

import pytest

from mpicoll._native.memory import arena, free_list, pool, share
from mpicoll._tuning import MIB
from tests.support import jobs

PHYSICAL = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
UNLIMITED_IN_V1 = 9223372036854771712


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    for name in (*share._LOCAL_SIZES, "SLURM_STEP_TASKS_PER_NODE", "MPICOLL_POOL_MB"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("cgroup", "mount", "files", "expected"),
    [
        (
            "0::/job/step/task",
            "/ {} rw shared:4 - cgroup2 cgroup2 rw",
            {"job/step/task/memory.max": "max", "job/step/memory.max": 900, "job/memory.max": 800},
            800,
        ),
        ("0::/", "/ {} rw - cgroup2 none rw", {"memory.max": 800, "memory.high": 700}, 700),
        (
            "5:cpu:/other\n4:memory:/job/task\n0::/",
            "/ {} rw - cgroup cgroup rw,memory",
            {
                "job/task/memory.limit_in_bytes": UNLIMITED_IN_V1,
                "job/memory.limit_in_bytes": 600,
                "other/memory.limit_in_bytes": 1,
            },
            600,
        ),
        (
            "4:memory:/docker/abc",
            "/docker/abc {} ro - cgroup cgroup rw,memory",
            {"memory.limit_in_bytes": 500},
            500,
        ),
        ("0::/user", "/ {} rw - cgroup2 none rw", {"user/memory.max": "max"}, PHYSICAL),
        ("nonsense", "/ {} rw - tmpfs none rw", {}, PHYSICAL),
    ],
    ids=["v2-slurm", "v2-container", "v1-slurm", "v1-container", "no-limit", "unreadable"],
)
def test_the_lowest_limit_counts(tmp_path, cgroup, mount, files, expected):
    (tmp_path / "cgroup").write_text(f"{cgroup}\n")
    (tmp_path / "mountinfo").write_text(f"40 36 0:36 {mount.format(tmp_path / 'tree')}\n")
    for name, limit in files.items():
        (path := tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{limit}\n")
    assert share.bytes_per_rank(tmp_path) == expected


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        ({}, 1),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "128"}, 128),
        ({"SLURM_STEP_TASKS_PER_NODE": "32(x500),64,8"}, 64),
        ({"MPI_LOCALNRANKS": "16", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}, 16),
        ({"MPI_LOCALNRANKS": "0", "SLURM_STEP_TASKS_PER_NODE": "?"}, 1),
    ],
)
def test_the_ranks_of_a_node_share_it(tmp_path, monkeypatch, settings, ranks):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert share.bytes_per_rank(tmp_path) == PHYSICAL // ranks


@pytest.mark.parametrize(
    ("own", "chosen", "cap"), [(2048, "", 128), (10**6, "", 512), (2048, "900", 900)]
)
def test_the_cap_follows_the_share_unless_it_is_set(monkeypatch, own, chosen, cap):
    monkeypatch.setattr(share, "bytes_per_rank", lambda: own * MIB)
    monkeypatch.setenv("MPICOLL_POOL_MB", chosen)
    assert free_list.cap_bytes.__wrapped__() == cap * MIB


def test_the_window_takes_what_the_results_left_idle(monkeypatch):
    own, fallocate = arena.Arena(), os.posix_fallocate
    pool.take_result_block(MIB)
    idle = pool.idle_blocks().shelf(MIB)

    def refuse_while_any_is_idle(*arguments):
        if idle:
            raise OSError(errno.ENOMEM, "Cannot allocate memory")
        fallocate(*arguments)

    monkeypatch.setattr(os, "posix_fallocate", refuse_while_any_is_idle)
    assert idle
    assert own.allocate(MIB) == own.address + mmap.PAGESIZE
    assert os.fstat(own.id.descriptors[0]).st_blocks * 512 == MIB + mmap.PAGESIZE


def test_a_result_fits_under_a_limit_once_idle_blocks_are_gone():
    source = """
        import mmap, resource
        from mpicoll._native.memory import pool
        pool.take_result_block(64 << 20)
        used = int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (used + (16 << 20), resource.RLIM_INFINITY))
        print((held := pool.take_result_block(48 << 20)).nbytes >> 20, flush=True)
        pool.take_result_block(48 << 20)
    """
    job = jobs.run([sys.executable, "-c", textwrap.dedent(source)], env={"MPICOLL_POOL_MB": "99"})
    assert job.stdout == "48\n"
    assert f"MemoryError: cannot allocate {48 * MIB} bytes for a collective" in job.stderr


def test_a_result_takes_the_payloads_that_have_been_read():
    source = """
        import mmap, os, numpy as np
        from mpicoll import WORLD, all_gather_single, all_reduce, barrier
        from mpicoll._native.memory.arena import own_arena

        assert all_reduce(np.ones(2 << 20), "sum", WORLD)[-1] == 2
        barrier(WORLD)
        barrier(WORLD)  # by now the peer has marked the sum as read
        is_full = lambda: os.fstat(own_arena().id.descriptors[0]).st_blocks * 512 > 16 << 20
        def refuse_while_full(*arguments, inner=mmap.mmap, **options):
            if arguments[0] == -1 and arguments[1] > 1 << 19 and is_full():
                raise OSError("no memory")
            return inner(*arguments, **options)
        mmap.mmap = refuse_while_full
        assert is_full()
        assert all_gather_single(np.ones(1 << 16), 0, WORLD).wait().sum() == 1 << 17
        assert not is_full()
    """
    jobs.run_script(source, env={"MPICOLL_TRANSPORT": "shm", "MPICOLL_POOL_MB": "99"}).succeeded()
