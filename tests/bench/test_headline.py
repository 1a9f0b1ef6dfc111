"""Every form in the headline parts computes the right answer, and a wrong one is found."""

import contextlib
import json
import sys

import numpy as np
import pytest

from mpicoll._bench import collectives, large_calls
from mpicoll._bench.part import Effort
from mpicoll._bench.small import bound_calls, plain_calls, sized
from tests.bench.test_cases import assert_all_right
from tests.support import jobs


@pytest.mark.mpi
class TestOnRanks:
    @pytest.mark.parametrize("nbytes", [8, 4096])
    @pytest.mark.parametrize("name", plain_calls.PLAIN_CALLS.members)
    def test_plain_calls(self, name, nbytes):
        assert sized.wrong_here(*plain_calls.build(name, nbytes, None), 0) == set()

    @pytest.mark.parametrize("name", bound_calls.MEMBERS)
    def test_bound_calls_and_the_calls_from_c(self, name):
        with contextlib.ExitStack() as cleanup:
            work, loops = bound_calls.MEMBERS[name][0](64, None, cleanup)
            assert sized.wrong_here(work, loops, 0) == set()
        assert {"mpicoll", "mpi4py", "C"} <= loops.keys()

    @pytest.mark.parametrize("name", collectives.FIVE)
    def test_large_calls(self, name):
        assert_all_right(large_calls.trial(collectives.FIVE[name](5000, np.float32), None))

    def test_the_loop_in_c_makes_as_many_calls_as_it_is_asked_for(self, size):
        with contextlib.ExitStack() as cleanup:
            work, loops = bound_calls.MEMBERS["sum"][0](8, None, cleanup)
            work.ramp.array[:] = 1
            assert loops["C in place"](5).item() == size**5

    def test_a_form_that_leaves_the_last_result_in_place_is_wrong(self):
        work, loops = plain_calls.build("sum", 64, None)
        loops["idle"] = lambda length: work.out
        row = sized.measure("sum", 64, work, loops, Effort(0, crowded=True))
        assert row["wrong"] == ["idle"]


def test_the_comparison_runs_both_thread_levels_and_draws_them(tmp_path):
    pytest.importorskip("matplotlib")
    if not jobs.mpiexec().startswith(sys.prefix):
        pytest.skip("the script needs an environment with its own MPI library")
    script = jobs.ROOT / "benchmarks/compare.py"
    flags = ("--figure", tmp_path / "out.svg", "--cases=plain_calls.sum", "--seconds=0")
    job = jobs.run([sys.executable, script, tmp_path, sys.prefix, *flags], timeout=300).succeeded()
    reports = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    by_set_up = {(r["settings"]["thread_level"], r["hardware"]["nodes"]): r for r in reports}
    nodes = (1, 2) if jobs.is_mpich() else (1,)
    assert set(by_set_up) == {(level, n) for level in ("single", "multiple") for n in nodes}
    strongest = by_set_up["single", 1]["parts"][0]["geometric_mean"]
    as_it_comes = by_set_up["multiple", 1]["parts"][0]["usual_geometric_mean"]
    assert f"| {strongest:.2f} (" in job.stdout
    picture = (tmp_path / "out.svg").read_text()
    assert all(f"{ratio:.2f}×" in picture for ratio in (strongest, as_it_comes))
