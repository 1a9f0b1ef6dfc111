"""Every contender of every case computes the right answer, on any number of ranks."""

import numpy as np
import pytest

import mpicoll
from mpicoll._bench import fusion, registry
from mpicoll._bench.case import Settings
from mpicoll._bench.ramp import Ramp

pytestmark = pytest.mark.mpi

WITHOUT_TORCH = [name for name in registry.CPU_NAMES if name not in ("gloo", "torch_backend")]
CASES = {case.name: case for case in registry.select("cpu", WITHOUT_TORCH)}


@pytest.fixture(autouse=True)
def _few_arrays(monkeypatch):
    """Hundreds of blocking calls take seconds when ranks outnumber cores."""
    monkeypatch.setattr(fusion, "_ARRAYS", 7)


def run_once(contender, trial, version):
    (contender.rewrite or trial.rewrite)(version)
    if contender.start:
        contender.start()
    return contender.call()


def assert_all_right(trial):
    assert trial.contenders[0].name == "mpicoll"
    for version, contender in enumerate(trial.contenders):
        result = run_once(contender, trial, version)
        is_right = contender.is_right or trial.is_right
        assert is_right(result, version), contender.name
        if not contender.is_right:
            assert not np.size(result) or not is_right(result, version + 1), contender.name


@pytest.mark.ranks(1, 3, 4)
@pytest.mark.parametrize("nbytes", [1, 5000])
@pytest.mark.parametrize("name", CASES)
def test_results(name, nbytes):
    assert_all_right(CASES[name].build(Settings(np.dtype(np.float32), None), nbytes))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", ["int32", "complex128"])
@pytest.mark.parametrize("name", CASES)
def test_other_settings(name, dtype):
    config = mpicoll.Config(transport="mpi", copy_input=False)
    assert_all_right(CASES[name].build(Settings(np.dtype(dtype), config), 3000))


@pytest.mark.ranks(3)
def test_a_ramp_knows_what_the_other_ranks_hold(comm):
    ramp = Ramp((50, 7), np.float32)
    ramp.rewrite(99)
    held, chosen = comm.allgather(ramp.array), np.array([49, 3, 20])
    np.testing.assert_array_equal(ramp.total(99), sum(held))
    for rank, array in enumerate(held):
        np.testing.assert_array_equal(ramp.on_rank(rank, 99, slice(30, 45)), array[30:45])
        np.testing.assert_array_equal(ramp.rows(rank, 99, chosen), array[chosen])
    assert not (held[0] == held[1]).any()
