"""What crosses between 2 emulated nodes of 4 ranks. Counts, unlike times, suit any machine."""

import json
import re
import sys

import pytest

from tests.support import jobs

LINK = jobs.ROOT / "tests/cluster/link"
LARGE = ("sum", "max", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
SMALL = ("sum_512", "all_to_all_512")
MIB = 1 << 20
# libfabric answers a message above this size, by default 128 bytes, with a segment of its own.
_SETTINGS = {"FI_TCP_MAX_INJECT": "8192", "MPICOLL_TRANSPORT": "auto"}


@pytest.fixture(scope="module")
def on_link():
    """Runs Python on the 8 ranks."""
    if not jobs.is_mpich():
        pytest.skip("only MPICH takes one machine for two nodes")
    if not re.search(
        r"Device:.*\bofi", jobs.run_python("-m", "mpi4py", "--mpi-lib-version").stdout
    ):
        pytest.skip("without libfabric, MPICH sends nothing over `lo`")
    if (trial := jobs.run([LINK, "true"])).status:
        pytest.skip(f"cannot make a network namespace: {trial.stderr.strip()}")

    def run(*arguments):
        command = [LINK, jobs.mpiexec(), "-n", 8, sys.executable, *arguments]
        return jobs.run(command, timeout=400, env=_SETTINGS).succeeded()

    return run


@pytest.fixture(scope="module")
def rows(on_link, tmp_path_factory):
    path = tmp_path_factory.mktemp("traffic") / "nodes.json"
    cases = ",".join(f"nodes.{name}" for name in (*LARGE, *SMALL))
    on_link("-m", "mpicoll", "bench", f"--cases={cases}", "--seconds=0", f"--json={path}")
    (part,) = json.loads(path.read_text())["parts"]
    return {row["name"]: row for row in part["rows"]}


def test_the_count_holds_just_what_the_calls_send_between_nodes(on_link):
    source = """if True:
        import json, numpy as np
        from mpi4py import MPI
        from mpicoll._bench.loopback import traffic_of
        comm = MPI.COMM_WORLD
        def swap(pair, nbytes, calls):
            peer = sum(pair) - comm.rank if comm.rank in pair else MPI.PROC_NULL
            x, out = np.zeros((2, nbytes), np.uint8)
            return traffic_of(lambda: comm.Sendrecv(x, peer, 0, out, peer), calls)
        counts = [swap((1, 6), 1 << 20, 4), swap((1, 6), 2048, 100), swap((1, 2), 512, 100)]
        if comm.rank == 0:
            print(json.dumps(counts))
    """
    large, small, within_node = json.loads(on_link("-c", source).stdout)
    assert large[0] == pytest.approx(2 * MIB, rel=0.03)
    assert small[1] == pytest.approx(2, abs=0.1)
    assert within_node[1] == pytest.approx(0, abs=0.1)


def test_the_least_possible_bytes(rows):
    assert rows["sum"]["ranks_on_nodes"] == [4, 4]
    assert [rows[name]["least_bytes"] / MIB for name in LARGE] == [2, 2, 8, 1, 4, 1]
    assert min(rows[name]["traffic"]["mpi4py"]["multiple"] for name in LARGE) > 0.99


@pytest.mark.parametrize("name", LARGE)
def test_a_large_call_sends_little_more_than_it_must(rows, name):
    assert 0.99 < rows[name]["traffic"]["mpicoll"]["multiple"] <= 1.1


@pytest.mark.parametrize("name", SMALL)
def test_a_small_call_sends_one_message_each_way(rows, name):
    """Each node needs the other's data, so two messages are one each way."""
    assert rows[name]["traffic"]["mpicoll"]["segments"] == pytest.approx(2, abs=0.2)


def test_lengths_that_keep_changing_are_not_acknowledged_either(on_link):
    source = """if True:
        import itertools, numpy as np
        from mpicoll import WORLD, all_reduce
        from mpicoll._bench.loopback import traffic_of
        lengths = itertools.count(1100)  # longer than libfabric injects here
        def add_up():
            assert (all_reduce(np.ones(next(lengths)), "sum", WORLD) == 8).all()
        for _ in range(10):
            add_up()
        segments = traffic_of(add_up, 100)[1]
        if WORLD.rank() == 0:
            print(segments)
    """
    assert float(on_link("-c", source).stdout) == pytest.approx(2, abs=0.3)
