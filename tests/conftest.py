"""Tests marked `mpi` run on every rank under mpiexec. The others run once, and may launch jobs.

No test module may start MPI when it is imported: a process that has cannot launch a job.
"""

import hashlib
import os
import shutil
import tempfile
import time
import zlib

import numpy as np
import pytest

import mpicoll

os.environ.setdefault("MPICOLL_HISTORY_DIR", os.devnull)
_TOO_LATE = "the time is up"


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    # In pytest's common folder, processes that end together race to remove each other's files.
    config.option.basetemp = tempfile.mkdtemp(prefix="mpicoll-tests-", dir=config.option.basetemp)
    config.addinivalue_line("markers", "ranks(*counts): run only in worlds of these sizes")
    config.addinivalue_line("markers", "one_node: needs a world that can share memory")
    config.addinivalue_line("markers", "several_nodes: needs a world that cannot")
    config.addinivalue_line("markers", "every_world: is in every world's sample")
    config.addinivalue_line("markers", "slow: a plain test that runs last, if there is time")


def pytest_sessionfinish(session):
    if not session.testsfailed:
        folder = session.config.option.basetemp
        session.config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_collection_modifyitems(config, items):
    if not (config.getoption("--with-mpi") or config.getoption("--only-mpi")):
        items[:] = sorted(filter(_is_sampled, items), key=_is_slow)
        return
    mpicoll.barrier(mpicoll.WORLD)  # the first use of a group waits for peers
    size, one_node = mpicoll.WORLD.size(), _on_one_node()

    def fits(item):
        counts = item.get_closest_marker("ranks")
        if counts and size not in counts.args:
            return False
        if item.get_closest_marker("several_nodes" if one_node else "one_node"):
            return False
        is_first_chance = one_node and counts and 2 not in counts.args and size == counts.args[0]
        return is_first_chance or item.get_closest_marker("every_world") or _is_sampled(item)

    config.hook.pytest_deselected(items=[item for item in items if not fits(item)])
    items[:] = filter(fits, items)


def pytest_runtest_setup(item):
    if _is_slow(item) and time.monotonic() > float(os.environ.get("TEST_DEADLINE", "inf")):
        pytest.skip(_TOO_LATE)


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.stats.get("skipped", ()):
        if _TOO_LATE in report.longreprtext:
            terminalreporter.line(f"NOT RUN, since {_TOO_LATE}: {report.nodeid}")


def _is_slow(item):
    return item.get_closest_marker("slow") is not None


def _is_sampled(item):
    """`tests.run` gives each world a seed, and says that one test in so many is to run."""
    seed, _, period = os.environ.get("TEST_SAMPLE", ":1").rpartition(":")
    return hashlib.sha256(f"{seed} {item.nodeid}".encode()).digest()[0] % int(period) == 0


def _on_one_node():
    from mpi4py import MPI

    node = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    size = node.size
    node.Free()
    return size == MPI.COMM_WORLD.size


@pytest.fixture(
    params=[
        pytest.param("shm", marks=pytest.mark.one_node),
        pytest.param("auto", marks=pytest.mark.several_nodes),
        "mpi",
    ]
)
def transport(request):
    return request.param


@pytest.fixture
def config(transport):
    return mpicoll.Config(transport=transport)


@pytest.fixture
def rank():
    return mpicoll.WORLD.rank()


@pytest.fixture
def size():
    return mpicoll.WORLD.size()


@pytest.fixture
def comm():
    from mpi4py import MPI

    return MPI.COMM_WORLD


@pytest.fixture
def rng(request):
    """Seeded by the test's name, so that all ranks draw the same values."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
