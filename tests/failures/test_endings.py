"""A failing job keeps what plain mpi4py would have kept, and is aborted only as a last resort."""

import gzip
import importlib.util
import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import jobs

SOLVER = Path(__file__).with_name("solver.py")


def files_in(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def solve(folder, library, *arguments, ranks, env=None, python=()):
    settings = {"MPICOLL_HISTORY_DIR": "", **(env or {})}
    job = jobs.run_python(
        *python, SOLVER, library, *arguments, ranks=ranks, cwd=folder, env=settings
    )
    assert job.status != 0, job.output
    return job, files_in(folder / library)


def draw_failure(seed):
    rng = random.Random(seed)
    step = 0 if seed == 0 else rng.randrange(20)  # at step 0 no group has been made yet
    places = ["before", "between", "after"]
    return step, places[seed % 3], ["raise", "exit", "interrupt"][(seed + seed // 3) % 3]


@pytest.mark.parametrize("seed", range(3))
def test_all_ranks_fail_and_keep_every_byte_that_mpi4py_keeps(tmp_path, seed):
    step, place, how = draw_failure(seed)
    _, plain = solve(tmp_path, "mpi4py", "01", step, place, how, ranks=2)
    job, kept = solve(tmp_path, "mpicoll", "01", step, place, how, ranks=2)
    assert len(plain) == 2 * 6
    assert kept == plain
    assert "diverged" in job.stderr
    assert "aborting" not in job.stderr


@pytest.mark.parametrize(
    ("seed", "launch"),
    [*[(seed, "plain") for seed in range(4)], (4, "mpi4py"), (5, "hosts"), (6, "hosts")],
)
def test_one_rank_fails_and_all_keep_their_output(tmp_path, request, seed, launch):
    """Plain mpi4py would hang here, so what it had written by then is worked out."""
    step, place, how = draw_failure(seed)
    ranks = 4 if launch == "hosts" else 3
    failing = random.Random(seed).randrange(ranks)
    options = {
        "python": ["-m", "mpi4py"] * (launch == "mpi4py"),
        "env": request.getfixturevalue("two_hosts") if launch == "hosts" else {},
    }
    job, kept = solve(tmp_path, "mpicoll", failing, step, place, how, ranks=ranks, **options)
    for rank in range(ranks):
        count = step + (place == "after" or (place == "between" and rank != failing))
        rows = "".join(f"{row},{ranks * (row + 0.5)}\n" for row in range(count)).encode()
        assert kept[f"{rank}/rows"] == gzip.decompress(kept[f"{rank}/packed"]) == rows
        assert kept[f"{rank}/log"] == rows + b"handler\n"
        assert all(kept[f"{rank}/{name}"] for name in ("checkpoint", "early-handler", "summary"))
    assert job.stderr.count(f"rank {failing} ends the job: ") == 1
    assert job.stderr.count("Traceback") == (how != "exit")
    assert "diverged" in job.stderr


def test_peers_learn_of_it_while_the_failed_rank_is_still_cleaning_up(scene):
    job = scene.fail("""
        import atexit
        warm_up()
        if rank == 1:
            atexit.register(wait_until, lambda: os.path.exists("heard"))
            fault()
            raise KeyError("k")
        try:
            total().wait()
        except CollectiveError as error:
            say(error)
            open("heard", "w").close()
    """)
    assert "rank 1 failed with KeyError: 'k'" in job.stdout
    assert "never came true" not in job.stderr


def test_exit_handlers_still_communicate_when_only_some_ranks_fail(scene):
    job = scene.fail("""
        import atexit
        warm_up()
        atexit.register(lambda: (time.sleep(rank), say("saved", total().tolist())))
        fault()
        sys.exit(3 * rank)
    """)
    assert job.stdout.count("saved [2.0, 2.0, 2.0, 2.0]") == 2
    assert job.status == 3


_LONG_WORK = {
    "naps": "for _ in range(70): time.sleep(0.1)",
    # One call each, so that Python stands still. The first holds the GIL.
    "native": "sum(range(rounds_in(7, lambda n: sum(range(n)))))",
    "thread": "in_thread(hashlib.pbkdf2_hmac, 'sha256', b'', b'', rounds_in(7, stretch))",
    "subprocess": "subprocess.run('for n in $(seq 7); do sleep 1; echo $n; done', shell=True)",
}


def test_peers_that_are_at_work_are_left_to_finish(scene):
    """Each finishes alone in a job of its own, and the jobs run side by side."""

    def run(work):
        (folder := scene.folder / work).mkdir()
        source = f"""
            import hashlib, subprocess
            stretch = lambda n: hashlib.pbkdf2_hmac("sha256", b"", b"", n)
            comm.Barrier()  # which leaves MPI's addresses on the stack
            if rank == 0:
                raise KeyError("k")
            {_LONG_WORK[work]}
            say("finished")
        """
        return type(scene)(folder).run(source)

    with ThreadPoolExecutor(len(_LONG_WORK)) as pool:
        for job in pool.map(run, _LONG_WORK):
            assert job.status == 1
            assert "finished" in job.stdout, job.output
            assert "waiting for rank 1 to finish" in job.stderr


def test_a_peer_at_work_on_another_host_is_left_to_finish(scene, two_hosts):
    job = scene.run(
        f"""
        if rank == 0:
            raise KeyError("k")
        if rank == 3:
            {_LONG_WORK["naps"]}
        log = open(f"log-{{rank}}", "w")
        log.write("buffered")
        comm.Barrier()
        """,
        ranks=4,
        env=two_hosts,
    )
    assert job.status == 1
    assert [path.read_text() for path in scene.folder.glob("log-*")] == ["buffered"] * 3
    assert "did not move or write for 5 s" in job.stderr


def test_stuck_ranks_are_aborted_with_their_files_flushed(scene):
    job = scene.fail(
        """
        warm_up()
        pair = new_group([2, 3])
        log = open(f"log-{rank}", "w")
        log.write("buffered")
        if rank == 0:
            fault()
            sys.exit("bad input file")
        if rank == 1:
            comm.Barrier()
        if rank == 2:
            time.sleep(100)
        try:
            barrier(pair)
        finally:
            say("finally")
        """,
        ranks=4,
    )
    assert [path.read_text() for path in scene.folder.glob("log-*")] == ["buffered"] * 4
    assert "finally" in job.stdout
    assert "all ranks are stuck (rank 0 failed with SystemExit: bad input file)" in job.stderr
    assert "aborting the job, because ranks 1,2 did not move or write for 5 s" in job.stderr


def test_a_rank_that_never_imports_mpicoll_is_watched_too(scene):
    job = scene.fail(
        """
        import pathlib
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == 0:
            import mpicoll
            pathlib.Path("fault").touch()
            raise KeyError("k")
        MPI.COMM_WORLD.Barrier()
        """,
        prelude=False,
    )
    assert "rank 1 did not move" in job.stderr


def test_the_grace_runs_out(scene):
    job = scene.fail(
        """
        log = open(f"log-{rank}", "w")
        log.write("buffered")
        fault()
        assert rank
        while True:
            time.sleep(0.01)
        """,
        env={"MPICOLL_GRACE": "1"},
    )
    assert re.search(
        "aborting the job, because MPICOLL_GRACE=1 has run out for ranks? .*1", job.stderr
    )
    assert (scene.folder / "log-1").read_text() == "buffered"


@pytest.mark.parametrize("place", ["finally", "handler"])
def test_a_second_ctrl_c_aborts(scene, place):
    job = scene.fail(f"""
        import atexit
        signal.signal(signal.SIGINT, signal.default_int_handler)
        while rank:
            time.sleep(0.01)
        fault()
        if {place == "handler"}:
            atexit.register(signal.raise_signal, signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
        try:
            signal.raise_signal(signal.SIGINT)
        finally:
            signal.raise_signal(signal.SIGINT)
    """)
    assert "rank 0 ends the job: KeyboardInterrupt" in job.stderr


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("leave(3)", 3),
        ("raise SystemExit(4)", 4),
        ("exit('no mesh')", 1),
        ("sys.exit(__import__('mpicoll') and 5)", 5),
    ],
)
def test_every_way_to_exit_with_a_status_is_noticed(scene, ending, status):
    job = scene.run(
        f"""
        import contextlib, pickle, sys
        from sys import exit as leave
        from mpi4py import MPI
        if {"__import__" not in ending}:
            import mpicoll
        with contextlib.suppress(SystemExit):
            sys.exit(9)
        assert pickle.loads(pickle.dumps(leave)) is sys.exit
        if MPI.COMM_WORLD.rank == 1:
            {ending}
        """,
        prelude=False,
    )
    assert job.status == status
    assert "rank 1 ends the job: SystemExit" in job.stderr


def test_an_exit_that_is_caught_is_no_failure(scene):
    job = scene.run("""
        try:
            sys.exit(2)
        except SystemExit as error:
            assert (error.code, error.args) == (2, (2,))
            error.code = None
            raise
    """)
    assert job.succeeded().stderr == ""


@pytest.mark.skipif(not importlib.util.find_spec("coverage"), reason="needs coverage.py")
def test_under_coverage(scene):
    job = scene.fail(
        """
        warm_up()
        if rank == 0:
            fault()
            raise RuntimeError("diverged")
        total().wait()
        """,
        python=["-m", "coverage", "run", "-p"],
    )
    assert "rank 0 ends the job: SystemExit: 1, after RuntimeError: diverged" in job.stderr
    assert len(list(scene.folder.glob(".coverage.*"))) == 2


@pytest.mark.parametrize("status", [2, 0])
def test_an_exit_before_mpi_has_started(scene, status):
    job = scene.fail(
        f"""
        import os, pathlib, sys, time, mpicoll
        if os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "1":
            pathlib.Path("fault").touch()
            sys.exit({status})
        time.sleep(1)
        log = open("log", "w")
        log.write("buffered")
        mpicoll.barrier(mpicoll.WORLD)
        """,
        prelude=False,
    )
    assert (scene.folder / "log").read_text() == "buffered"
    # Open MPI's launcher finds the second by itself.
    assert "rank 1 failed with" in job.stderr or not (status or jobs.is_mpich())


def test_a_job_with_nothing_to_clean_up_ends_without_an_abort(scene):
    job = scene.fail("warm_up()\nfault()\nassert rank\ntotal().wait()", ranks=3)
    assert "aborting" not in job.stderr
    assert time.time() - (scene.folder / "fault").stat().st_mtime < 5


def test_an_error_of_a_dropped_result_runs_the_finally_blocks(scene):
    job = scene.fail("""
        warm_up()
        fault()
        try:
            all_reduce(np.ones(rank + 1), "sum", WORLD, out=np.zeros(rank + 1))
            say("went on with stale data")
        finally:
            say("finally")
    """)
    assert job.stdout == "finally\n" * 2
    assert "do not match" in job.stderr


def test_a_failed_job_leaves_its_trace(scene):
    scene.fail("warm_up()\nfault()\nsys.exit(1)", env={"MPICOLL_TRACE": "run.json"})
    for rank in range(2):
        events = json.loads((scene.folder / f"run-rank-{rank}.json").read_text())["traceEvents"]
        assert {event["pid"] for event in events if event["name"] == "all_reduce"} == {rank}


def test_a_rank_that_waits_at_its_exit_has_flushed_its_files(scene):
    scene.run("""
        warm_up()
        if rank == 1:
            log = open("log", "w")
            log.write("buffered")
        else:
            wait_until(lambda: os.path.exists("log") and os.path.getsize("log"))
    """).succeeded()


@pytest.mark.parametrize(
    ("ending", "status"), [("sys.exit(0)", 0), ("sys.exit(7)", 7), ("1 / 0", 1), ("pass", 0)]
)
def test_a_forked_child_ends_as_it_would_without_mpi(scene, ending, status):
    job = scene.run(
        f"""
        import atexit
        warm_up()
        if rank == 0 and not (child := os.fork()):
            log = open("log", "w")
            atexit.register(log.write, "handler")
            {ending}
        else:
            if rank == 0:
                say(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), open("log").read())
            assert total().tolist() == [2] * 4 and comm.allreduce(1) == 2
        """,
        python=["-W", "ignore", "-m", "mpi4py"],
    )
    assert job.succeeded().stdout == f"{status} handler\n"
    assert "mpicoll:" not in job.stderr


def test_an_error_that_was_caught_keeps_no_file_from_being_closed(scene):
    scene.run("""
        log = open(f"log-{rank}", "w")
        log.write("buffered")
        try:
            all_reduce(np.ones(1000 + rank), "sum", WORLD).wait()
        except CollectiveMismatch:
            pass
    """).succeeded()
    assert [path.read_text() for path in scene.folder.glob("log-*")] == ["buffered"] * 2


@pytest.mark.parametrize(("ending", "late"), [("raise KeyError('k')", 0), ("sys.exit(2)", 1)])
def test_a_failed_ranks_exit_handler_meets_no_call_of_the_time_loop(scene, ending, late):
    """The handlers may meet each other, if rank 0 has heard of the failure before its call."""
    job = scene.fail(f"""
        import atexit
        warm_up()
        atexit.register(lambda: say("timer", all_reduce(1000 * x, "sum", WORLD).tolist()))
        for step in range(3):
            time.sleep(0.3 * (rank == {late}))
            if (rank, step) == (1, 1):
                fault()
                {ending}
            say("energy", total().tolist())
    """)
    energy, timer = "energy [2.0, 2.0, 2.0, 2.0]\n", "timer [2000.0, 2000.0, 2000.0, 2000.0]\n"
    assert job.stdout in (energy * 2, energy * 2 + timer * 2)
    assert "can never finish" in job.stderr


def test_exit_handlers_communicate_when_all_ranks_fail(scene):
    job = scene.fail("""
        import atexit
        warm_up()
        atexit.register(lambda: say("saved", total().tolist()))
        fault()
        time.sleep(0.3 * rank)
        raise KeyError("k")
    """)
    assert job.stdout == "saved [2.0, 2.0, 2.0, 2.0]\n" * 2


def test_a_call_in_a_finally_block_does_not_hide_the_cause(scene):
    job = scene.fail("""
        warm_up()
        fault()
        try:
            assert rank, "bad mesh"
            total().wait()
        finally:
            barrier(WORLD)
    """)
    assert "rank 0 ends the job: AssertionError: bad mesh, and then CollectiveMis" in job.stderr


@pytest.mark.parametrize("is_late", [True, False], ids=["before-its-call", "in-finally"])
def test_a_slow_peer_sends_nothing_to_ranks_that_have_finalized(scene, two_hosts, is_late):
    """Over TCP, such a message would block its sender for good."""
    job = scene.fail(
        f"""
        barrier(WORLD)
        fault()
        assert rank != 3
        summary = type("Summary", (), {{"__del__": lambda _, w=os.write: w(1, b"finalised\\n")}})()
        try:
            if {is_late} and rank == 0:
                time.sleep(3)
            barrier(WORLD)
        finally:
            if {not is_late} and rank == 0:
                time.sleep(3)
        """,
        ranks=4,
        env=two_hosts,
    )
    assert job.stdout == "finalised\n" * 3
