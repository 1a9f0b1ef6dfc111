"""What all ranks would print appears a few times, and what only one would is never lost."""

import os
import threading

import pytest

from mpicoll._diagnosis import job, quota

RANKS = 6
#: Each rank has a node's tickets to itself, so that only the folder connects them.
_AS_NODES = """
        beacons = mpicoll._diagnosis.beacons
        claim = lambda name: beacons.claim(f"{name}-{rank}")
        mpicoll._diagnosis.quota.beacons = type("Own", (), {"claim": claim})
        mpicoll._diagnosis.job.is_on_one_node = lambda size: False"""
_each_layout = pytest.mark.parametrize("layout", ["", _AS_NODES], ids=["one-node", "nodes"])


@_each_layout
def test_one_bug_everywhere_and_another_on_one_rank(scene, layout):
    failed = scene.fail(
        f"""{layout}
        warm_up()
        fault()
        if rank == 4:
            raise ValueError("no mesh")
        raise ValueError(f"cell {{rank * 37}} is empty")
        """,
        ranks=RANKS,
    )
    assert failed.stderr.count("ends the job: ValueError: cell") == 3
    assert failed.stderr.count("Traceback") == 4
    assert failed.stderr.count("rank 4 ends the job: ValueError: no mesh") == 1
    assert failed.stderr.count("do not print it") == 2  # of the error, and of the history's place
    assert scene.diagnose().count("failed with ValueError") == RANKS


def test_the_same_error_before_mpi_has_started(scene):
    failed = scene.fail(
        "import pathlib, mpicoll; pathlib.Path('fault').touch(); open('deck')",
        ranks=RANKS,
        prelude=False,
    )
    assert failed.stderr.count("ends the job: FileNotFoundError") == 3


def test_silenced_ranks_do_not_speak_for_the_others(scene):
    failed = scene.fail(
        """
        if rank in (1, 2, 3, 4):
            sys.stderr = open(os.devnull, "w")
        if rank == 5:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        comm.Barrier()
        time.sleep(0.5 * (rank == 0))
        fault()
        raise KeyError("k")
        """,
        ranks=RANKS,
    )
    assert "rank 0 failed:\nTraceback" in failed.stderr
    assert failed.stderr.count("ends the job") == 1 + 3


@_each_layout
def test_each_long_wait_warns_a_few_times(scene, layout):
    finished = scene.run(
        f"""{layout}
        warm_up()
        mpicoll._engine.waiting.warn_after_seconds = lambda: 0.5
        for _ in range(2):
            time.sleep(2.5 * (rank == 0))
            total(tag="slow").wait()
            comm.Barrier()
        """,
        ranks=RANKS,
    ).succeeded()
    assert finished.stderr.count("(tag 'slow') on group 'world' is still waiting") == 2 * 3
    assert not [path for path in scene.folder.glob("mpicoll-history/**/*") if path.is_file()]


def test_sigterm_for_all(scene):
    failed = scene.fail(
        """
        mpicoll._diagnosis.signals._LINGER_SECONDS = 2
        warm_up()
        pids = comm.allgather(os.getpid())
        def report():
            wait_until(lambda: signal.getsignal(signal.SIGTERM) != signal.SIG_DFL)
            open(f"waiting-{rank}", "w").close()
        if rank:
            threading.Thread(target=report).start()
            total().wait()
        wait_until(lambda: all(os.path.exists(f"waiting-{peer}") for peer in range(1, size)))
        fault()
        for pid in pids[1:]:
            os.kill(pid, signal.SIGTERM)
        time.sleep(60)
        """,
        ranks=RANKS,
    )
    assert failed.stderr.count("received SIGTERM") == 3


@pytest.fixture
def say(tmp_path, monkeypatch):
    """Each call is a rank on a node of its own."""
    monkeypatch.setattr(job, "folder", lambda: tmp_path / "job")
    monkeypatch.setattr(job, "is_on_one_node", lambda size: False)
    monkeypatch.setattr(quota, "_shared_stream", lambda stream: "launcher")
    monkeypatch.setattr(quota.Tickets, "_take_beacon", lambda self, name: True)
    return lambda text, kind="ValueError": quota.Tickets().say(text, kind)


def test_texts_that_all_differ_are_limited_and_hide_no_other_kind(say):
    assert sum(say(f"no route to {host}") for host in "abcdefghijklmnopqrstuvwxyz") == 12
    assert say("no route to a", "OSError")


def test_tickets_of_an_earlier_run_do_not_count(say, tmp_path):
    assert [say(f"rank {rank}: bad") for rank in range(4)] == [True, True, True, False]
    for path in tmp_path.glob("job/printed/*"):
        os.utime(path, (0, 0))
    assert say("rank 4: bad")


def test_a_folder_that_cannot_be_written_silences_nobody(say, tmp_path):
    (tmp_path / "job").touch()
    assert all(say("bad") for _ in range(5))


def test_a_file_system_that_hangs_silences_nobody(say, monkeypatch):
    recovered = threading.Event()
    monkeypatch.setattr(quota, "_FILE_SYSTEM_SECONDS", 0.05)
    monkeypatch.setattr(quota.Tickets, "_take_file", lambda self, path: not recovered.wait(30))
    assert say("bad")
    recovered.set()
