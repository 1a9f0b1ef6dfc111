"""The ranks of a launch must arrive at one name without talking to each other."""

import os

import pytest

from mpicoll._diagnosis import job

_STEP = {"SLURM_JOB_ID": "71", "SLURM_STEP_ID": "2"}
_OPEN_MPI = {"OMPI_COMM_WORLD_SIZE": "4", "PMIX_NAMESPACE": "prterun-n1-55@1"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (_STEP, "slurm-71.2"),
        ({**_STEP, "PMIX_NAMESPACE": "slurm.pmix.71.2"}, "slurm-71.2"),
        (_OPEN_MPI, "prterun-n1-55-1"),
        ({**_OPEN_MPI, "SLURM_JOB_ID": "71"}, "slurm-71-prterun-n1-55-1"),
        ({**_OPEN_MPI, **_STEP}, "slurm-71-prterun-n1-55-1"),
        ({"FLUX_JOB_ID": "a/b c"}, "a-b-c"),
    ],
)
def test_name(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert job.name.__wrapped__() == expected


@pytest.mark.mpi
def test_ranks_agree(comm):
    assert set(comm.allgather(job.name())) == {job.name()}
