"""SIGKILL, SIGTERM, Ctrl-C and SIGUSR1."""

import pytest


def test_sigkill(scene):
    job = scene.fail("""
        warm_up()
        if rank == 1:
            all_reduce(np.ones(1 << 20), "sum", WORLD)
            fault()
            os.kill(os.getpid(), signal.SIGKILL)
        comm.Barrier()
    """)
    assert "Killed" in job.output  # the launcher's word: a killed process has none


def test_sigterm_in_a_blocked_wait_writes_the_history(scene):
    job = scene.fail("""
        warm_up()
        def terminate():
            wait_until(lambda: signal.getsignal(signal.SIGTERM) != signal.SIG_DFL)
            fault()
            os.kill(os.getpid(), signal.SIGTERM)
        if rank == 0:
            threading.Thread(target=terminate).start()
            total(tag="flux").wait()
        time.sleep(60)
    """)
    assert "rank 0 received SIGTERM while waiting for all_reduce (tag 'flux')" in job.stderr
    report = scene.diagnose()
    assert "Missing from call 2 of group 'world': rank 1." in report
    assert "No history from rank 1." in report


def test_sigterm_ends_a_rank_in_plain_mpi(scene):
    job = scene.fail("""
        warm_up()
        time.sleep(0.3 * rank)
        total().wait()  # long enough for rank 0 to have handled SIGTERM meanwhile
        pid = comm.bcast(os.getpid())
        if rank == 0:
            comm.recv()
        time.sleep(0.2)
        fault()
        os.kill(pid, signal.SIGTERM)
        time.sleep(60)
    """)
    assert "Terminated" in job.output


@pytest.mark.parametrize("place", ["total().wait()", "new_group([1, 0])", "sys.exit()"])
def test_ctrl_c_ends_the_job(scene, place):
    job = scene.fail(f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        warm_up()
        def interrupt():
            wait_until(main_thread_is_in_long_wait)
            fault()
            os.kill(os.getpid(), signal.SIGINT)
        if rank == 0:
            threading.Thread(target=interrupt, daemon=True).start()
            {place}
        time.sleep(60)
    """)
    assert job.status == 130
    assert "rank 0 ends the job: KeyboardInterrupt" in job.stderr


def test_caught_ctrl_c_leaves_the_collective_usable(scene):
    job = scene.run("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        warm_up()
        def interrupt():
            wait_until(main_thread_is_in_long_wait)
            os.kill(os.getpid(), signal.SIGINT)
        for transport in ("shm", "mpi"):
            start = lambda: all_reduce(np.ones(1 << 18), "sum", WORLD, config=Config(transport))
            if rank == 0:
                result = start()
                threading.Thread(target=interrupt).start()
                try:
                    result.wait()
                except KeyboardInterrupt:
                    say("interrupted")
            comm.Barrier()
            assert ((result if rank == 0 else start()) == 2).all()
    """).succeeded()
    assert (job.stdout, job.stderr) == ("interrupted\n" * 2, "")


def test_sigusr1_writes_every_history_and_the_job_goes_on(scene):
    job = scene.run(
        """
        warm_up()
        pids = comm.allgather(os.getpid())
        if rank == 1:
            comm.recv(source=2)  # Python runs no handler in here
        if rank == 2:
            wait_until(lambda: os.path.exists("waiting"))
            time.sleep(0.5)
            for pid in pids:
                os.kill(pid, signal.SIGUSR1)
            wait_until(lambda: all(map(has_written, range(3))))
            os.rename("mpicoll-history", "at-signal")
            comm.send(None, 1)
        result = total(tag="flux")
        open("waiting", "w").close()
        assert result.tolist() == [3] * 4
        """,
        ranks=3,
    ).succeeded()
    assert "rank 0 received SIGUSR1 and goes on" in job.stderr
    report = scene.diagnose("at-signal")
    assert "Missing from call 2 of group 'world': ranks 1,2." in report
    assert "rank 0: waiting for all_reduce (tag 'flux') on group 'world'" in report
    assert scene.site("comm.recv") in report.partition("rank 1: running, or blocked")[2]


def test_handlers_of_the_program_stay(scene):
    job = scene.run("""
        import faulthandler
        seen = []
        signal.signal(signal.SIGTERM, lambda signum, _: seen.append(signum))
        if rank == 0:
            signal.signal(signal.SIGUSR1, lambda signum, _: seen.append(signum))
        else:
            faulthandler.register(signal.SIGUSR1, all_threads=False)  # unknown to `signal`
        warm_up()
        def send():
            wait_until(main_thread_is_in_long_wait)
            os.kill(os.getpid(), signal.SIGTERM)
            wait_until(lambda: seen)
            comm.Barrier()
        if rank == 0:
            threading.Thread(target=send).start()
        else:
            comm.Barrier()
        total().wait()
        signal.raise_signal(signal.SIGUSR1)
        assert seen == ([signal.SIGTERM, signal.SIGUSR1] if rank == 0 else [])
    """).succeeded()
    assert "most recent call first" in job.stderr
    assert not (scene.folder / "mpicoll-history").exists()
