"""A rank that is late, stuck or has skipped a call, in a whole job."""

import json
import sys

import pytest

from tests.support import jobs


@pytest.mark.parametrize("transport", ["shm", "mpi"], ids="on-{}".format)
def test_stalled_rank(scene, transport):
    job = scene.fail(
        f"""
        warm_up()
        fault()
        if rank == 1:
            time.sleep(60)
        total(tag="energy", config=Config({transport!r}, timeout=1)).wait()
        """,
        ranks=3,
    )
    headline = "all_reduce (tag 'energy') on group 'world' timed out after 1 s"
    assert f"mpicoll.CollectiveTimeout: {headline}\n" in job.stderr
    for detail in ("shape=(4,), dtype=float64", "not arrived: rank 1\n", "mpicoll diagnose /"):
        assert detail in job.stderr
    report = scene.diagnose()
    assert "Missing from call 2 of group 'world': rank 1." in report
    assert scene.site("time.sleep") in report.partition("rank 1: running, or blocked")[2]


def test_rank_stalled_before_the_first_collective(scene):
    job = scene.fail(
        """
        comm.Barrier()
        fault()
        if rank == 1:
            time.sleep(60)
        all_reduce(x, "sum", WORLD, tag="first")
        """,
        env={"MPICOLL_TIMEOUT": "1"},
    )
    assert "(tag 'first') on group 'world', while making group 'world', timed out" in job.stderr
    assert "not arrived: rank 1\n" in job.stderr
    assert scene.site("first") in job.stderr
    assert "while making group 'world': rank 1." in scene.diagnose()


def test_stalled_rank_on_another_node(scene, two_hosts):
    scene.fail(
        """
        warm_up()
        fault()
        if rank == 3:
            time.sleep(60)
        total().wait(timeout=1 if rank == 0 else None)
        """,
        ranks=4,
        env=two_hosts,
    )
    report = scene.diagnose()
    assert "4 of 4 ranks wrote" in report
    assert "Missing from call 2 of group 'world': rank 3." in report


def test_a_wait_that_is_blocked_inside_mpi_does_not_keep_a_failed_job_alive(scene):
    job = scene.run("""
        from mpicoll._engine import waiting
        warm_up()
        assert rank
        beacons = mpicoll._diagnosis.beacons
        waiting.lookouts[:] = [lambda: 1 in beacons.lit(beacons.WAITING) and comm.recv()]
        mpicoll._diagnosis.reports.PendingOperation.check_peers = lambda _: None
        total().wait()
    """)
    assert job.status
    assert "rank 1 did not move or write" in job.stderr


def test_skipped_collective(scene):
    job = scene.fail("""
        warm_up()
        barrier(WORLD)
        fault()
        for step in range(3):
            if (rank, step) != (1, 1):
                mass = all_reduce(x, "sum", WORLD).wait()
            energy = all_reduce(x, "sum", WORLD).wait()
        barrier(WORLD)
    """)
    assert "CollectiveMismatch" in job.stderr
    report = scene.diagnose()
    assert "The ranks diverged at call 8 of group 'world'" in report
    drift = report.partition("out of step since call 5 of group 'world'")[2].splitlines()
    assert scene.site("mass =") in drift[1]
    assert scene.site("energy =") in drift[2]


def test_diagnose_asks_a_running_job(scene):
    job = scene.run(
        """
        import subprocess
        warm_up()
        if rank == 1:
            try:
                raise KeyError("k")
            except KeyError:
                comm.recv(source=2)  # Python runs no handler in here
        if rank == 2:
            wait_until(lambda: os.path.exists("waiting"))
            subprocess.run([sys.executable, "-m", "mpicoll", "diagnose", "--ask"], check=True)
            comm.send(None, 1)
        result = total(tag="flux")
        open("waiting", "w").close()
        assert result.tolist() == [3] * 4
        """,
        ranks=3,
    ).succeeded()
    assert "3 of 3 ranks wrote" in job.stdout
    assert "Missing from call 2 of group 'world': ranks 1,2." in job.stdout
    assert scene.site("comm.recv") in job.stdout.partition("rank 1: is handling KeyError('k')")[2]
    assert [path.is_dir() for path in (scene.folder / "mpicoll-history").iterdir()] == [True]


def test_diagnose_says_that_no_job_answers(tmp_path):
    command = [sys.executable, "-m", "mpicoll", "diagnose", "--ask", "--timeout", "0.1", tmp_path]
    job = jobs.run(command)
    assert job.status == 2
    assert "answered within 0.1 s" in job.stderr


def test_long_wait_warns_once(scene):
    job = scene.run(
        """
        warm_up()
        time.sleep(2 * rank)
        total(tag="slow").wait()
        """,
        env={"MPICOLL_WARN_AFTER": "0.2"},
    ).succeeded()
    warning = "warning on rank 0: all_reduce (tag 'slow') on group 'world' is still waiting"
    assert job.stderr.count(warning) == 1
    assert "not arrived: rank 1" in job.stderr.partition(warning)[2]
    assert not (scene.folder / "mpicoll-history").exists()


_CAUGHT_TIMEOUT = """
    warm_up()
    os.chdir("/")
    if rank == 0:
        try:
            total().wait(0.01)
        except CollectiveTimeout as error:
            say(error)
    comm.Barrier()
    if rank == 1:
        total()
"""


def test_jobs_get_folders_of_their_own(scene):
    for _ in range(2):
        job = scene.run(_CAUGHT_TIMEOUT, env={"MPICOLL_HISTORY_DIR": "logs/calls"}).succeeded()
    files = sorted(scene.folder.glob("logs/calls/*/*"), key=lambda path: path.stat().st_mtime)
    assert [path.name for path in files] == ["rank-0.json"] * 2
    assert f"diagnose {files[1].parent}\n" in job.stdout
    history = json.loads(files[1].read_text())
    assert (history["version"], history["reason"]) == (1, "timeout")
    assert [call["finished"] for call in history["groups"][0]["calls"]] == [True, True, False]
    assert f"Job {files[1].parent.name}: 1 of 2" in scene.diagnose("logs/calls")


def test_folder_that_cannot_be_written(scene):
    job = scene.run(_CAUGHT_TIMEOUT, env={"MPICOLL_HISTORY_DIR": "job.py"}).succeeded()
    assert "timed out" in job.stdout
    assert "the call history could not be written" in job.stdout


@pytest.mark.parametrize("off", ["/dev/null", " Off "])
def test_history_turned_off(scene, off):
    job = scene.run(_CAUGHT_TIMEOUT, env={"MPICOLL_HISTORY_DIR": off}).succeeded()
    assert "timed out" in job.stdout
    assert "history" not in job.stdout
    assert not list(scene.folder.rglob("*.json"))
