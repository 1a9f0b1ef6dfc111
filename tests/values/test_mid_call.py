"""After a failure that the program catches, later calls are right or raise."""

import pytest

from tests.support import jobs

TRANSPORTS = pytest.mark.parametrize("transport", ["shm", "mpi"], ids="on {}".format)

PRELUDE = """
        import numpy as np, pytest
        from mpi4py import MPI
        import mpicoll
        from mpicoll import WORLD, CollectiveError, CollectiveMismatch, all_reduce

        rank = WORLD.rank()
        for value in (1, 1.0):
            all_reduce(value, "sum", WORLD).wait()
"""
LATER_CALLS_RAISE = """
        later = []
        for step in range(3):  # all are under way before any is awaited
            try:
                later.append(all_reduce(10**step, "sum", WORLD))
            except CollectiveError as error:
                assert "out of step" in str(error)
        for result in later:
            with pytest.raises(CollectiveError) as caught:
                result.wait(20)
            assert caught.type is not mpicoll.CollectiveTimeout
        MPI.COMM_WORLD.Barrier()
        mpicoll._process.session.channels.clear()  # their pending calls would fail the exit
        mpicoll._engine.operation.unreported_failures.clear()
"""


def run(source, transport="auto", ranks=2):
    jobs.run_script(PRELUDE + source, env={"MPICOLL_TRANSPORT": transport}, ranks=ranks).succeeded()


@TRANSPORTS
def test_an_exception_at_each_line_of_each_collective(transport):
    settings = {"MPICOLL_TRANSPORT": transport, "MPICOLL_TIMEOUT": "60"}
    job = jobs.run_python("-m", "tests.values.injection", env=settings, timeout=400).succeeded()
    trials, refusals = map(int, job.stdout.split()[:2])
    assert 0 < refusals < trials / 2


@TRANSPORTS
@pytest.mark.parametrize("in_batch", [False, True])
def test_a_list_that_is_two_operations_on_one_rank(transport, in_batch):
    source = f"""
        with pytest.raises(CollectiveMismatch):
            with mpicoll.batch() if {in_batch} else memoryview(b""):
                results = mpicoll.all_reduce_coalesced([1.0, sum([0.5] * rank)], "sum", WORLD)
            mpicoll.wait_tensors(results)
    """
    run(source + LATER_CALLS_RAISE, transport)


NO_ROOM_ON_RANK_1 = """
        def fail(*_):
            raise MemoryError

        rows = np.ones((0 if rank else 8, 2**16))
        if rank == 1:
            mpicoll._native.upcalls.upcalls.take_result_block = fail
"""


def test_no_room_for_the_rows_that_a_round_announces():
    source = """
        with pytest.raises(MemoryError if rank == 1 else CollectiveError, match=(
            None if rank == 1 else "rank 1 refuses all calls since a MemoryError cut a call short"
        )):
            mpicoll.exchange(rows, np.ones(len(rows), int), WORLD)[0].wait(20)
    """
    run(NO_ROOM_ON_RANK_1 + source + LATER_CALLS_RAISE, "mpi", ranks=3)


def test_no_room_for_the_rows_on_the_window_loses_no_other_call():
    source = """
        with pytest.raises(MemoryError) if rank else memoryview(b""):
            mpicoll.exchange(rows, np.ones(len(rows), int), WORLD)
        assert [all_reduce(10**step, "sum", WORLD) for step in range(3)] == [2, 20, 200]
    """
    run(NO_ROOM_ON_RANK_1 + source)


@pytest.mark.parametrize(
    "call",
    [
        'all_gather_single([1], 0, WORLD, sizes="auto", config=config).tolist()',
        "all_gather_object(1, WORLD, config=config)",
    ],
    ids=["sizes", "object"],
)
def test_a_blocking_call_that_times_out(call):
    """Its result is lost, and a second try would be paired with the peer's next call."""
    source = f"""
        config = None if rank else mpicoll.Config(timeout=0.01)
        if rank == 0:
            with pytest.raises(mpicoll.CollectiveTimeout, match="(?s)all_gather_.*arrived: rank 1"):
                mpicoll.{call}
        MPI.COMM_WORLD.Barrier()
        if rank == 1:
            assert mpicoll.{call} == [1, 1]
    """
    run(source + LATER_CALLS_RAISE)


def test_an_argument_that_all_ranks_refuse_after_a_round_loses_nothing():
    run("""
        with pytest.raises(ValueError, match="scatter"):
            mpicoll.scatter(None if rank else np.ones(3), 0, 0, WORLD, shape="auto")
        assert all_reduce(1, "sum", WORLD) == 2
    """)


def test_an_argument_that_one_rank_refuses_after_a_round():
    source = """
        mpicoll._collectives.scatter._pieces = lambda *_, **__: []  # the data follows the round
        if rank:
            mpicoll._collectives.scatter.axis_of = lambda *_: [][0]
        with pytest.raises(IndexError if rank else CollectiveMismatch):
            result = mpicoll.scatter(np.ones(2), 0, 0, WORLD, shape="auto")
            result.wait(20)
    """
    run(source + LATER_CALLS_RAISE.replace("range(3)", "range(3 + rank)"))
