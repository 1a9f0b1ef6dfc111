"""A rank may run far ahead of its peers, although libfabric may store only a few messages."""

import pytest

from tests.support import jobs

_MAIN = "from tests.cluster.running_ahead import main; main()"


@pytest.mark.parametrize(
    ("first_import", "ranks", "env"),
    [
        ("mpi4py.MPI", 2, {}),
        ("mpi4py.MPI", 4, {"MPIR_CVAR_CLIQUES_BY_BLOCK": "0"}),
        ("mpi4py.MPI", 3, {"MPIR_CVAR_NUM_CLIQUES": "3"}),
        ("mpicoll", 2, {"MPI4PY_RC_THREAD_LEVEL": "funneled"}),
    ],
    ids=["mpi-first", "mpi-first-on-4", "mpi-first-on-3-nodes", "no-thread"],
)
def test_calls_in_flight_do_not_block_the_programs_barrier(first_import, ranks, env, over_tcp):
    job = jobs.run_script(f"import {first_import}; {_MAIN}", ranks=ranks, env=over_tcp | env)
    assert "mpicoll" not in job.succeeded().stderr


def test_a_rank_that_can_do_nothing_about_the_limit_warns(over_tcp):
    source = """
        from mpi4py import MPI
        import mpicoll
        mpicoll.barrier(mpicoll.WORLD)
        if MPI.COMM_WORLD.rank:
            MPI.COMM_WORLD.Barrier()
        totals = [mpicoll.all_reduce(1, "sum", mpicoll.WORLD) for _ in range(40)]
        if not MPI.COMM_WORLD.rank:
            MPI.COMM_WORLD.Barrier()
        assert all(total == 2 for total in totals)
    """
    job = jobs.run_script(source, env=over_tcp | {"MPICOLL_PROGRESS": "0"}).succeeded()
    assert job.stderr.count("warning on rank 0: more than 30 calls are pending") == 1


def test_notes_to_a_peer_that_is_always_late_do_not_pile_up(over_tcp):
    source = """
        from mpi4py import MPI
        import mpicoll
        from mpicoll._diagnosis import reports
        reports.NOTE_AFTER_SECONDS, comm = 0, MPI.COMM_WORLD
        mpicoll.barrier(mpicoll.WORLD)
        for _ in range(70):
            if comm.rank:
                comm.Barrier()
            total = mpicoll.all_reduce(1, "sum", mpicoll.WORLD)
            if not comm.rank:
                subject = reports.PendingOperation(mpicoll.WORLD._channel.history[-1])
                subject.check_peers()  # as a long wait does
                comm.Barrier()
            while not total.is_completed():
                pass
    """
    jobs.run_script(source, env=over_tcp).succeeded()
