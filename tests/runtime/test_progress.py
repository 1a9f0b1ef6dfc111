import ctypes
import time

import numpy as np
import pytest

import mpicoll
from mpicoll._engine import background
from tests.support import jobs


@pytest.mark.mpi
@pytest.mark.ranks(2, 3)
def test_it_finishes_while_the_caller_holds_the_gil(size, config):
    if not background.is_enabled():
        pytest.skip("this world has no progress thread")
    sleep_with_the_gil = ctypes.PyDLL(None).usleep
    total = mpicoll.all_reduce(np.ones(2**23, np.float32), "avg", mpicoll.WORLD, config=config)
    operation, deadline = total._pending, time.monotonic() + 60
    while not operation.finished_at and time.monotonic() < deadline:
        sleep_with_the_gil(50_000)
    assert operation.finished_at
    assert (total == 1).all()


def test_the_thread_starts_late_sleeps_when_idle_and_wakes_again():
    jobs.run_script("""
        import pathlib, threading, time
        import numpy as np
        import mpicoll

        def thread():
            return next((t for t in threading.enumerate() if t.name == "mpicoll-progress"), None)

        def switches():
            status = pathlib.Path(f"/proc/self/task/{thread().native_id}/status").read_text()
            return [line for line in status.splitlines() if "ctxt_switches" in line]

        def until(condition):
            deadline = time.monotonic() + 30
            while not condition():
                assert time.monotonic() < deadline
                time.sleep(0.01)

        def is_asleep():
            before = switches()
            time.sleep(0.2)
            return switches() == before

        mpicoll.all_reduce(np.ones(10, "f4"), "sum", mpicoll.WORLD).wait()
        assert thread() is None
        for _ in range(2):
            total = mpicoll.all_reduce(np.ones(2**20, "f4"), "sum", mpicoll.WORLD)
            until(lambda: total._pending.finished_at)
            until(is_asleep)
            assert total[0] == 2
    """).succeeded()


@pytest.mark.parametrize(
    "setting", [{"MPICOLL_PROGRESS": "0"}, {"MPI4PY_RC_THREAD_LEVEL": "funneled"}], ids=str
)
def test_without_the_thread_progress_is_made_by_hand(setting):
    script = """
        import threading
        import numpy as np
        import mpicoll

        mesh = mpicoll.init_device_mesh("cpu", (1, 2))
        for transport in ("shm", "mpi"):
            config = mpicoll.Config(transport)
            total = mpicoll.all_reduce(np.ones(2**20, "f4"), "sum", (mesh, 1), config=config)
            while not total._pending.is_over:
                mpicoll.progress()
            assert (total == 2).all()
        assert "mpicoll-progress" not in [thread.name for thread in threading.enumerate()]
    """
    jobs.run_script(script, env=setting).succeeded()
