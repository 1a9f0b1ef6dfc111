"""An uncaught exception on one rank ends the job, and nothing else does."""

import sys

import pytest

from tests.support import jobs


@pytest.mark.parametrize("transport", ["shm", "mpi"], ids="on-{}".format)
def test_exception_before_an_all_reduce(scene, transport):
    job = scene.fail(
        """
        warm_up()
        if rank == 1:
            all_reduce(np.ones(1 << 20), "sum", WORLD)  # pending for ever
            print("buffered output")
            fault()
            raise ValueError("bad mesh")
        comm.Barrier() if rank == 2 else all_reduce(np.ones(1 << 20), "sum", WORLD).wait()
        """,
        ranks=3,
        env={"MPICOLL_TRANSPORT": transport},
    )
    assert "mpicoll: rank 1 failed:\nTraceback (most recent call last):" in job.stderr
    assert 'raise ValueError("bad mesh")' in job.stderr
    assert "mpicoll: rank 1 ends the job: ValueError: bad mesh" in job.stderr
    assert "buffered output" in job.stdout
    report = scene.diagnose()
    assert "3 of 3 ranks wrote" in report
    assert "rank 1: failed with ValueError: bad mesh" in report


def test_long_traceback_arrives_whole_before_any_collective(scene):
    job = scene.fail("""
        if rank == 1:
            fault()
            raise ValueError("first\\n" + "line\\n" * 50_000 + "last")
        comm.Barrier()
    """)
    assert job.stderr.count("line\n") == 50_000
    assert job.stderr.count("rank 1 ends the job: ValueError: first") == 1
    assert not (scene.folder / "mpicoll-history").exists()


def test_exception_before_mpi_has_started(scene):
    job = scene.fail(
        """
        import os, pathlib, time, mpicoll
        if os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "1":
            time.sleep(0.5)
            pathlib.Path("fault").touch()
            raise FileNotFoundError("no input deck")
        mpicoll.barrier(mpicoll.WORLD)
        """,
        prelude=False,
    )
    assert "FileNotFoundError: no input deck" in job.stderr


@pytest.mark.parametrize("ending", ["pass", "sys.exit(0)", "1 / 0"])
def test_hook_from_before_the_import_still_runs(scene, ending):
    job = scene.fail(
        f"""
        import sys
        def hook(kind, error, trace):
            print("own hook saw", error)
            {ending}
        sys.excepthook = hook
        from tests.failures.in_job import *
        if rank == 1:
            fault()
            raise KeyError("k")
        comm.Barrier()
        """,
        prelude=False,
    )
    assert "own hook saw 'k'" in job.stdout
    assert "rank 1 ends the job: KeyError" in job.stderr


def test_hook_that_replaces_ours(scene):
    job = scene.fail("""
        sys.excepthook = lambda *_: print("own hook")
        if rank == 1:
            fault()
            raise KeyError("k")
        comm.Barrier()
    """)
    assert "own hook" in job.stdout
    assert "rank 1 ends the job: KeyError" in job.stderr


@pytest.mark.parametrize(
    ("stream", "expected"),
    [("io.StringIO()", "Traceback"), ("open(os.devnull, 'w')", "rank 1 ends the job: KeyError")],
    ids=["as-pytorch-does", "silenced"],
)
def test_cause_is_seen_when_stderr_is_redirected(scene, stream, expected):
    job = scene.fail(f"""
        import io
        def wrapper(*arguments, inner=sys.excepthook):
            sys.stderr = {stream}
            inner(*arguments)
        sys.excepthook = wrapper
        if rank == 1:
            fault()
            raise KeyError("k")
        comm.Barrier()
    """)
    assert expected in job.stderr


def test_opting_out_lets_the_others_finish(scene):
    job = scene.run(
        """
        assert sys.excepthook is sys.__excepthook__
        warm_up()
        if rank == 1:
            raise KeyError("k")
        time.sleep(0.5)
        say("finished")
        """,
        env={"MPICOLL_EXCEPTHOOK": "0"},
    )
    assert job.status == 1
    assert "finished" in job.stdout
    assert "ends the job" not in job.stderr


def test_errors_that_the_program_survives(scene):
    job = scene.run(
        """
        import code, os, subprocess, sys, threading, warnings
        from tests.failures.in_job import *
        warm_up()
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
        for how in (lambda: 1 / 0, sys.exit):
            if not (child := os.fork()):
                how()
            os.waitpid(child, 0)
        helper = [sys.executable, "-c", "import mpicoll; 1 / 0"]
        assert subprocess.run(helper, close_fds=False).returncode == 1
        thread = threading.Thread(target=lambda: 1 / 0)
        thread.start(), thread.join()
        try:
            1 / 0
        except ZeroDivisionError:
            sys.excepthook(*sys.exc_info())
        code.InteractiveInterpreter().runsource("1 / 0")  # sets sys.last_value, as pytest does
        assert total().tolist() == [2] * 4
    """,
        prelude=False,
    ).succeeded()
    assert "mpicoll:" not in job.stderr


def test_world_of_one_fails_as_plain_python_does(scene):
    job = scene.run(
        """
        import atexit
        atexit.register(say, "exit handler")
        total().wait()
        raise KeyError("k")
        """,
        ranks=1,
    )
    assert job.status == 1
    assert "exit handler" in job.stdout
    assert "mpicoll:" not in job.stderr


def test_interactive_session_gets_its_prompt(scene):
    job = scene.run(
        "os.dup2(os.open(os.devnull, os.O_RDONLY), 0)\nraise KeyError('k')", python=["-i"]
    )
    assert "KeyError" in job.stderr
    assert "ends the job" not in job.stderr


def test_hook_does_not_start_mpi():
    source = "import atexit, sys, mpicoll; atexit.register(lambda: print([*sys.modules])); 1 / 0"
    job = jobs.run([sys.executable, "-c", source])
    assert job.status == 1
    assert job.stderr.startswith("Traceback")
    assert "'mpicoll'" in job.stdout
    assert "mpi4py.MPI" not in job.stdout
