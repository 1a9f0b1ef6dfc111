"""Tests marked `mpi` run on every rank under mpiexec. The others run once, and may launch jobs.

No test module may start MPI when it is imported: a process that has cannot launch a job.
"""

import os
import shutil
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pytest

import mpicoll
from mpicoll._diagnosis import job
from tests import worlds

os.environ.setdefault("MPICOLL_HISTORY_DIR", os.devnull)
# These come from `tests.run`. They are taken out, so that a job which a test launches has none.
_sample, _progress = os.environ.pop("TEST_SAMPLE", ""), os.environ.pop("TEST_PROGRESS", "")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    # In pytest's common folder, processes that end together race to remove each other's files.
    config.option.basetemp = tempfile.mkdtemp(prefix="mpicoll-tests-", dir=config.option.basetemp)
    config.addinivalue_line("markers", "ranks(*counts): run only in worlds of these sizes")
    config.addinivalue_line("markers", "one_node: needs a world that can share memory")
    config.addinivalue_line("markers", "several_nodes: needs a world that cannot")
    config.addinivalue_line("markers", "every_world: is in every world's sample")


def pytest_sessionfinish(session):
    if not session.testsfailed:
        folder = session.config.option.basetemp
        session.config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_collection_modifyitems(config, items):
    chosen = items
    if config.getoption("--with-mpi") or config.getoption("--only-mpi"):
        _refuse_homeless(items)
        mpicoll.barrier(mpicoll.WORLD)  # the first use of a group waits for peers
        layout = mpicoll.WORLD.size(), _on_one_node()
        chosen = [item for item in items if worlds.fits(item, *layout)]
    chosen = list(filter(_is_chosen, chosen))
    config.hook.pytest_deselected(items=list(set(items) - set(chosen)))
    items[:] = chosen


def _refuse_homeless(items):
    """A variant may have none, as that for several nodes of a test for one rank has."""
    items = [item for item in items if item.get_closest_marker("mpi")]
    tests = {item.nodeid.partition("[")[0] for item in items}
    housed = {item.nodeid.partition("[")[0] for item in items if worlds.home_of(item)}
    if tests - housed:
        raise pytest.UsageError(f"no world of tests/worlds.py would run {sorted(tests - housed)}")


def _is_chosen(item):
    if not _sample:
        return True
    world, thin, period, seed = _sample.split(" ", 3)
    is_due = worlds.home_of(item) == world or item.get_closest_marker("every_world")
    return worlds.is_in_sample(item, f"{seed} {world}", int(thin) * (1 if is_due else int(period)))


def pytest_runtest_setup(item):
    if _progress and job.rank_and_size()[0] == 0:
        items = item.session.items
        Path(_progress).write_text(f"test {items.index(item) + 1} of {len(items)}")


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
