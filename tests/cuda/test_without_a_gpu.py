"""What needs neither CuPy nor a GPU."""

import sys

import pytest

from mpicoll.cuda import _binding
from tests.support import jobs


def test_importing_starts_nothing():
    source = "import sys, mpicoll.cuda; print({'cupy', 'numba', 'mpi4py.MPI'} & set(sys.modules))"
    assert jobs.run([sys.executable, "-c", source]).succeeded().stdout == "set()\n"


def test_without_cupy_the_error_names_the_extras():
    job = jobs.run_script(
        """
        import sys, mpicoll, pytest
        sys.modules["cupy"] = None
        class Foreign:
            __cuda_array_interface__ = {}
        with pytest.raises(ImportError, match=r"install mpicoll\\[cuda12\\]"):
            mpicoll.all_reduce(Foreign(), "sum", mpicoll.WORLD)
        with pytest.raises(ImportError, match=r"install mpicoll\\[cuda12\\]"):
            mpicoll.cuda.bind_device()
        print(mpicoll.all_reduce(1, "sum", mpicoll.WORLD).tolist())
        """,
        env={"MPICOLL_CUDA_ROUTE": "nonsense"},
    )
    assert job.succeeded().stdout.count("2") == 2


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_LOCALID": "5"}, 5),
        ({"SLURM_LOCALID": "0", "OMPI_COMM_WORLD_LOCAL_RANK": "2"}, 2),
        ({"SLURM_LOCALID": "0", "MPI_LOCALRANKID": "3"}, 3),
    ],
)
def test_the_launcher_tells_the_local_rank(monkeypatch, variables, expected):
    for name in _binding._LOCAL_RANKS:
        monkeypatch.setenv(name, variables.get(name, ""))
    assert _binding._local_rank() == expected


@pytest.mark.mpi
@pytest.mark.ranks(3, 4)
def test_mpi_knows_the_local_rank_where_the_launcher_is_silent(monkeypatch, comm):
    from mpi4py import MPI

    for name in _binding._LOCAL_RANKS:
        monkeypatch.delenv(name, raising=False)
    node = comm.Split_type(MPI.COMM_TYPE_SHARED)
    assert node.allgather(_binding._local_rank()) == list(range(node.size))
    node.Free()
