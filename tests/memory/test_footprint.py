"""Memory stays flat over many collectives, and grows in proportion to the message."""

import pytest

from tests.support import jobs

PRELUDE = """
        import ctypes
        import numpy as np
        import mpicoll

        def megabytes(field):
            lines = open("/proc/self/status").read().splitlines()
            return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024

        def in_use():
            # malloc keeps up to 64 MiB of what NumPy and MPI have freed, as chance decides.
            ctypes.CDLL(None).malloc_trim(0)
            return megabytes("VmRSS")
"""


@pytest.mark.parametrize("transport", ["shm", "mpi"], ids="on {}".format)
def test_100_000_collectives(transport):
    script = """
        def work(calls):
            for step in range(calls):
                length = 70_000 if step % 1000 == 0 else step // 10 % 1100
                result = mpicoll.all_reduce(np.ones(length, "f4"), "sum", mpicoll.WORLD, str(step))
                if step % 3:
                    result.wait()

        work(25_000)
        before = in_use()
        work(100_000)
        assert in_use() - before < 8, (before, in_use())
    """
    jobs.run_script(PRELUDE + script, env={"MPICOLL_TRANSPORT": transport}).succeeded()


@pytest.mark.parametrize("transport", ["shm", "mpi"], ids="on {}".format)
def test_ten_times_the_message(transport):
    script = """
        def peak_after(megabytes_sent):
            x = np.ones(megabytes_sent * 2**18, "f4")
            for _ in range(5):
                mpicoll.all_reduce(x, "sum", mpicoll.WORLD).wait()
                mpicoll.barrier(mpicoll.WORLD)
            return megabytes("VmHWM")

        peak_after(1)
        open("/proc/self/clear_refs", "w").write("5")  # forget the peak of compiling
        base = megabytes("VmRSS")
        small = peak_after(10) - base
        large = peak_after(100) - base - small
        assert large < 12 * small, (small, large)
        assert large < 6 * 100, large
    """
    jobs.run_script(PRELUDE + script, env={"MPICOLL_TRANSPORT": transport}).succeeded()


@pytest.mark.parametrize("transport", ["shm", "mpi"], ids="on {}".format)
def test_a_burst_is_given_back_during_small_calls(transport):
    script = """
        import time

        def small_calls(count=600):
            time.sleep(0.1)  # the pools are trimmed ten times a second
            for _ in range(count):
                mpicoll.all_reduce(np.float32(1), "sum", mpicoll.WORLD).wait()

        def burst(megabytes_each):
            arrays = [np.ones(n * 2**18, "f4") for n in megabytes_each]
            mpicoll.wait_tensors([mpicoll.all_reduce(x, "sum", mpicoll.WORLD) for x in arrays])

        burst([1]), small_calls(3000)
        before = in_use()
        burst([4, 5, 6, 7, 8, 32, 32, 32]), small_calls()
        assert in_use() - before < 3 * 8, (before, in_use())
    """
    settings = {"MPICOLL_TRANSPORT": transport, "MPICOLL_POOL_MB": "8"}
    jobs.run_script(PRELUDE + script, env=settings).succeeded()


@pytest.mark.parametrize(
    ("items", "pending", "most_megabytes"), [(1, 8, 1.35), (256, 1, 1.35), (256, 8, 5.8)]
)
def test_a_ring_gets_only_the_pages_that_its_calls_need(items, pending, most_megabytes):
    script = f"""
        import os
        from mpicoll._native.memory.arena import own_arena

        def held_after(calls):
            x = np.ones({items}, "f4")
            for _ in range(calls // {pending}):
                sums = [mpicoll.all_reduce(x, "sum", mpicoll.WORLD) for _ in range({pending})]
                mpicoll.wait_tensors(sums)
            return os.fstat(own_arena().id.descriptors[0]).st_blocks / 2048

        assert held_after(10) < 0.1
        assert 0.9 * {most_megabytes} < held_after(5000) < {most_megabytes}
    """
    jobs.run_script(PRELUDE + script, env={"MPICOLL_TRANSPORT": "shm"}).succeeded()


@pytest.mark.parametrize(("transport", "calls"), [("shm", 1_000_000), ("mpi", 200_000)])
def test_a_million_calls_whose_lengths_never_repeat(transport, calls):
    script = f"""
        world, values = mpicoll.WORLD, np.ones(2000, "u1")

        def work(steps):
            for step in steps:
                sizes = divmod(step, 1000)
                own = values[: sizes[world.rank()]]
                mpicoll.all_gather_single(own, 0, world, sizes=sizes).wait()

        work(range(1_000_000, 1_050_000))
        before = in_use()
        work(range({calls}))
        assert in_use() - before < 2, (before, in_use())
    """
    jobs.run_script(PRELUDE + script, env={"MPICOLL_TRANSPORT": transport}).succeeded()


def test_with_out_and_no_copy_a_call_needs_under_a_quarter_of_its_message():
    script = """
        world, config = mpicoll.WORLD, mpicoll.Config(copy_input=False)
        calls = {
            "all_reduce": lambda x, y, **k: mpicoll.all_reduce(x, "sum", world, out=y, **k),
            "in place": lambda x, y, **k: mpicoll.all_reduce(y, "sum", world, out=y, **k),
            "scan": lambda x, y, **k: mpicoll.scan(x, "sum", world, out=y, **k),
            "reduce_scatter": lambda x, y, **k: mpicoll.reduce_scatter_single(
                x, "sum", 0, world, out=y[: len(y) // 2], **k
            ),
            "broadcast": lambda x, y, **k: mpicoll.broadcast(x, 0, world, out=y, **k),
            "broadcast in place": lambda x, y, **k: mpicoll.broadcast(y, 0, world, out=y, **k),
            "all_gather": lambda x, y, **k: mpicoll.all_gather_single(
                x[: len(x) // 2], 0, world, out=y, **k
            ),
            "all_to_all": lambda x, y, **k: mpicoll.all_to_all_single(
                x, None, None, world, out=y, **k
            ),
            "permute": lambda x, y, **k: mpicoll.permute_tensor(x, [1, 0], world, out=y, **k),
        }
        arrays, extra = np.ones((2, 2**23)), {}
        for name, call in calls.items():
            call(*arrays[:, : 2**16], config=config)
            open("/proc/self/clear_refs", "w").write("5")  # forget the peak so far
            before = megabytes("VmRSS")
            call(*arrays, config=config)
            extra[name] = megabytes("VmHWM") - before
        if world._channel.topology.has_threads:
            assert max(extra.values()) < 32 / 4, extra
    """
    jobs.run_script(PRELUDE + script, env={"MPICOLL_POOL_MB": "0.1"}).succeeded()
