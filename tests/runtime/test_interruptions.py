"""Exceptions and other threads that cut into a call."""

import sys
import threading

import numpy as np
import pytest

import mpicoll
from tests.support import jobs


@pytest.mark.parametrize("transport", ["shm", "mpi"], ids="on {}".format)
def test_a_call_is_sent_whole_or_not_at_all(transport):
    """A timer's handler raises all over the calls, as one that writes a checkpoint may."""
    script = """
        import signal
        import numpy as np
        import mpicoll

        armed, interruptions, world = False, 0, mpicoll.WORLD

        def interrupt(*_):
            global armed
            if armed:
                armed = False
                raise InterruptedError

        for step in range(300):  # past a checkpoint, so that all kernels are loaded
            mpicoll.all_reduce(np.ones(1 + step % 7), "sum", world).wait()
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
        while (step := world._channel.started) < 20_000:
            x, total = np.full(1 + step % 7, float(step)), None
            try:
                armed = True
                total = mpicoll.all_reduce(x, "sum", world)
                total.wait()
                armed = False
            except InterruptedError:
                interruptions += 1
            assert total is None or (total == 2 * step).all()
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert interruptions
    """
    jobs.run_script(script, env={"MPICOLL_TRANSPORT": transport}).succeeded()


@pytest.mark.mpi
@pytest.mark.ranks(1)
def test_another_thread_may_finish_an_operation_as_it_starts(config):
    stop, interval = threading.Event(), sys.getswitchinterval()

    def keep_advancing():
        while not stop.is_set():
            mpicoll.progress()

    thread, x = threading.Thread(target=keep_advancing), np.ones(80_000, np.float32)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        for _ in range(2000):
            assert mpicoll.all_reduce(x, "sum", mpicoll.WORLD, config=config)[-1] == 1
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert not mpicoll.WORLD._channel.pending
