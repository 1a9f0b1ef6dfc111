import json

import pytest

from mpicoll._diagnosis import timeline
from tests.support import jobs

PROGRAM = """
    import time
    import numpy as np
    import mpicoll

    rank = mpicoll.WORLD.rank()
    if rank < 2:  # rank 2 never calls a collective
        for transport in ("shm", "mpi"):
            config, x = mpicoll.Config(transport), np.ones(2**20, "f4")
            mpicoll.all_reduce(x, "sum", [0, 1], "warm-up", config=config).wait()
        time.sleep(0.5 * rank)
        mpicoll.all_reduce(x, "sum", [0, 1], "late").wait()
        mpicoll.broadcast(x[:3], 0, [0, 1], "dropped")
"""


def test_one_trace_holds_all_ranks(tmp_path):
    path = tmp_path / "trace.json"
    job = jobs.run_script(PROGRAM, ranks=3, env={"MPICOLL_TRACE": str(path)}).succeeded()
    assert "of the communication was hidden" in job.stderr
    events = json.loads(path.read_text())["traceEvents"]
    calls = [event for event in events if event.get("cat") == "collective"]
    described = [
        (event["pid"], event["name"], *map(event["args"].get, ("tag", "bytes", "transport")))
        for event in calls
    ]
    assert described == [
        (rank, *call)
        for rank in (0, 1)
        for call in (
            ("all_reduce", "warm-up", 2**22, "shm"),
            ("all_reduce", "warm-up", 2**22, "mpi"),
            ("all_reduce", "late", 2**22, "shm"),
            ("broadcast", "dropped", 12, "shm"),
        )
    ]
    early, late = (event for event in calls if event["args"]["tag"] == "late")
    assert early["ts"] < late["ts"] < early["ts"] + early["dur"]
    assert early["args"]["blocked_us"] > late["args"]["blocked_us"]


def test_a_path_that_cannot_be_written_fails_at_the_start(tmp_path):
    job = jobs.run_script(PROGRAM, env={"MPICOLL_TRACE": str(tmp_path / "absent" / "t.json")})
    assert job.status
    assert "MPICOLL_TRACE" in job.stderr


def event(called, completed, waits):
    milliseconds = [(start * 10**6, end * 10**6) for start, end in waits]
    times = (called * 10**6, called * 10**6, completed * 10**6)
    return timeline.Event("all_reduce", "", "", "world", 0, 8, "shm", *times, milliseconds)


@pytest.mark.parametrize(("waits", "hidden"), [([(0, 100)], "9%"), ([(55, 100)], "59%")])
def test_the_summary(waits, hidden):
    summary = timeline.summary([[event(0, 100, waits)], [event(90, 100, [])]])
    assert summary[1].startswith(f"{hidden} of the communication was hidden")
    assert "waited most for rank 1" in summary[2]
