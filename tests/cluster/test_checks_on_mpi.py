"""Mismatches are found where the ranks have neither a common window nor leaders."""

import pytest

from tests.support import jobs

_MAIN = "from tests.cluster.mismatching import main; main()"


@pytest.mark.parametrize("ranks", [2, 3])
def test_without_a_window(ranks):
    jobs.run_script(_MAIN, ranks=ranks, env={"MPICOLL_WINDOW": "0"}).succeeded()


@pytest.mark.parametrize(
    ("first_import", "ranks", "env"),
    [
        ("mpicoll", 2, {"MPI4PY_RC_THREAD_LEVEL": "funneled"}),
        ("mpicoll", 3, {"MPI4PY_RC_THREAD_LEVEL": "single", "MPIR_CVAR_NUM_CLIQUES": "3"}),
        ("mpi4py.MPI", 3, {"MPIR_CVAR_NUM_CLIQUES": "3"}),
        ("mpicoll", 4, {"MPICOLL_PROGRESS": "0"}),
        ("mpi4py.MPI", 4, {"MPICOLL_TRANSPORT": "mpi"}),
    ],
    ids=["funneled", "three-pairs", "three-pairs-with-threads", "no-thread", "mpi-transport"],
)
def test_across_nodes(first_import, ranks, env, over_tcp):
    jobs.run_script(f"import {first_import}; {_MAIN}", ranks=ranks, env=over_tcp | env).succeeded()


@pytest.mark.parametrize(
    ("call", "shown"),
    [
        ("all_reduce(1, 'sum', WORLD, config=Config('mpi' if odd else 'auto'))", "transport 'mpi'"),
        ("shift(1, -1, WORLD) if odd else all_reduce(1, 'sum', WORLD, config=Config('mpi'))", "-1"),
    ],
    ids=["transports", "kinds"],
)
def test_calls_whose_messages_never_meet(call, shown, over_tcp):
    source = f"""
        from mpicoll import *
        odd = WORLD.rank()
        barrier(WORLD)
        ({call}).wait(60)
    """
    job = jobs.run_script(source, env=over_tcp)
    assert job.status
    assert "CollectiveMismatch" in job.stderr
    assert shown in job.stderr


_on_one_node = pytest.mark.parametrize(
    "env", [{"MPICOLL_WINDOW": "0"}, {"MPICOLL_TRANSPORT": "mpi"}], ids=str
)


@_on_one_node
def test_lengths_that_differ_overrun_no_buffer(env):
    source = "from tests.cluster import mismatching as m; m.lengths_that_differ_overrun_no_buffer()"
    jobs.run_script(source, env=env).succeeded()


@_on_one_node
def test_a_later_result_that_is_used_first_is_not_wrong(env):
    source = "from tests.cluster import mismatching as m; m.a_later_result_is_not_wrong_either()"
    job = jobs.run_script(source, env=env)
    assert job.status
    assert "CollectiveMismatch" in job.stderr
    assert "the sum is" not in job.stdout


@pytest.mark.parametrize("trouble", ["timeout", "memory"])
def test_an_exchange_that_is_cut_short_ends_the_group_on_all_ranks(trouble, over_tcp):
    source = f"from tests.cluster import mismatching as m; m.an_exchange_is_cut_short({trouble!r})"
    job = jobs.run_script(source, env=over_tcp)
    assert job.stdout.count("refused") == 2, job.output


def test_a_mismatch_that_was_caught_is_not_raised_again_on_other_groups(over_tcp):
    source = """
        import time
        from mpicoll import *
        from mpicoll._diagnosis import reports
        reports.NOTE_AFTER_SECONDS, rank, other = 0, WORLD.rank(), new_group([0, 1], name="other")
        barrier(other), barrier(WORLD)
        try:
            (shift(1, -1, other) if rank == 0 else all_reduce(1, "sum", other)).wait(60)
        except CollectiveError:
            print("caught", flush=True)
        for step in range(6):
            time.sleep(0.2 * (rank == step % 2))
            print(f"sum {int(all_reduce(1, 'sum', WORLD))}", flush=True)
    """
    job = jobs.run_script(source, env=over_tcp)
    assert (job.stdout.count("caught"), job.stdout.count("sum 2")) == (2, 12), job.output


def test_check_mode_finds_lists_that_are_not_mutual_at_the_call(over_tcp):
    source = """
        import numpy as np, pytest
        from mpicoll import *
        near, config = [1] * (WORLD.rank() == 0), Config(check=True)
        with pytest.raises(CollectiveMismatch, match=r"neighbours=\\[\\]"):
            exchange(np.ones(0), np.zeros(0, int), WORLD, neighbours=near, config=config)
        exchange(np.ones(0), np.zeros(0, int), WORLD, neighbours=[0, 1], config=config)
    """
    jobs.run_script(source, env=over_tcp).succeeded()
