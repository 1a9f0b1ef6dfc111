"""Peers' pages count in a rank's resident size, by which Slurm may kill the job."""

import pytest

from mpicoll._native.memory import share
from mpicoll._tuning import MIB
from tests.support import jobs


def test_peers_pages_do_not_stay_resident():
    source = """
        import time
        import numpy as np
        from mpicoll import WORLD, all_gather_single, barrier

        def shared_mebibytes():
            return int(open("/proc/self/status").read().split("RssShmem:")[1].split()[0]) >> 10

        rank, x = WORLD.rank(), np.ones(32 << 20, np.uint8)
        all_gather_single(x[:1], 0, WORLD).wait()
        before = shared_mebibytes()
        for _ in range(2):
            total = all_gather_single(x * rank, 0, WORLD).reshape(4, -1).sum(1)
            assert total.tolist() == [0, len(x), 2 * len(x), 3 * len(x)]
            barrier(WORLD), barrier(WORLD)  # the payloads are free again
        deadline = time.monotonic() + 5
        while shared_mebibytes() - before > 32 + 80:  # its own, and some of the peers' 96
            assert time.monotonic() < deadline, shared_mebibytes() - before
            time.sleep(0.01)
    """
    settings = {"SLURM_MEM_PER_NODE": "1024", "MPICOLL_POOL_MB": "64"}
    jobs.run_script(source, ranks=4, env=settings).succeeded()


@pytest.mark.parametrize(
    "settings",
    [
        {"SLURM_MEM_PER_NODE": "600"},
        {"SLURM_MEM_PER_CPU": "100", "SLURM_CPUS_ON_NODE": "6"},
        {"SLURM_MEM_PER_NODE": "0", "SLURM_MEM_PER_CPU": "300", "SLURM_CPUS_ON_NODE": "2"},
    ],
)
def test_slurms_limit_counts_without_a_cgroup(settings, monkeypatch, tmp_path):
    for name, value in (settings | {"MPI_LOCALNRANKS": "3"}).items():
        monkeypatch.setenv(name, value)
    assert share.bytes_per_rank(tmp_path) == 200 * MIB
