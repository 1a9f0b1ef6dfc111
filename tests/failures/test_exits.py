"""Ranks that leave: too early, with work pending, or through MPI.Finalize()."""

import pytest


@pytest.mark.parametrize(("transport", "status"), [("shm", 0), ("mpi", 3)])
def test_exit_while_peers_wait(scene, transport, status):
    job = scene.fail(
        f"""
        warm_up()
        if rank == 2:
            fault()
            sys.exit({status})
        total(tag="energy").wait()
        """,
        ranks=3,
        env={"MPICOLL_TRANSPORT": transport},
    )
    assert (
        "all_reduce (tag 'energy') on group 'world' can never finish: "
        "rank 2 exited without starting it"
    ) in job.stderr
    report = scene.diagnose()
    assert "Missing from call 2 of group 'world': rank 2." in report
    state = (
        "failed with SystemExit: 3" if status else "reached the end of the program or sys.exit()"
    )
    assert f"rank 2: {state}" in report


def test_exit_on_another_node(scene, two_nodes):
    job = scene.fail(
        """
        warm_up()
        if rank == 3:
            fault()
            sys.exit()
        total().wait()
        """,
        ranks=4,
        env=two_nodes,
    )
    assert "rank 3 exited without starting it" in job.stderr


@pytest.mark.parametrize(
    "source",
    [
        "fault(), sys.exit() if rank == 1 else total().wait()",
        "warm_up(), fault(), sys.exit() if rank == 1 else new_group([1, 0])",
    ],
    ids=["world", "subgroup"],
)
def test_exit_before_the_group_is_made(scene, source):
    assert "rank 1 exited without joining it" in scene.fail(source).stderr


@pytest.mark.parametrize(
    "peer",
    ["total()", "result = total()\nwhile not result.is_completed(): pass"],
    ids=["dropped", "polled"],
)
def test_exit_while_a_peer_does_not_block(scene, peer):
    job = scene.fail(f"warm_up()\nfault()\nif rank == 1: sys.exit()\n{peer}")
    assert "rank 1 exited without starting it" in job.stderr


def test_mpi4py_runner_still_aborts_when_peers_are_in_plain_mpi(scene):
    job = scene.fail(
        """
        warm_up()
        if rank == 1:
            total()
            fault()
            sys.exit(3)
        comm.Barrier()
        """,
        python=["-m", "mpi4py"],
    )
    assert job.status == 3
    assert "rank 1 ends the job: SystemExit: 3" in job.stderr


def test_rank_that_leaves_alone_warns(scene):
    job = scene.run(
        """
        warm_up()
        if rank == 0:
            time.sleep(2)
        """,
        env={"MPICOLL_WARN_AFTER": "0.2"},
    ).succeeded()
    assert job.stderr.count("warning on rank 1: the exit of this rank is still waiting") == 1


@pytest.mark.parametrize("ending", ["", "MPI.Finalize()"])
def test_exit_with_operations_pending(scene, ending):
    job = scene.run(
        f"""
        warm_up()
        big, configs = np.full(4 << 20, rank + 1.0), [Config("shm"), Config("mpi")]
        pair = new_group([2, 0])
        if rank == 0:
            time.sleep(0.3)  # the others are gone by now
        results = [all_reduce(big, "sum", WORLD, config=config) for config in configs]
        results += [total(config=config) for config in configs for _ in range(20)]
        if rank != 1:
            all_reduce(big, "sum", pair)
        if rank == 0:
            say([float(result.min()) for result in results[:3]])
        del big, results
        {ending}
        """,
        ranks=3,
        python=["-W", "error", "-X", "dev"],
    ).succeeded()
    assert (job.stdout, job.stderr) == ("[6.0, 6.0, 3.0]\n", "")
    assert not (scene.folder / "mpicoll-history").exists()


def test_results_outlive_finalize_and_calls_do_not(scene):
    job = scene.run("""
        warm_up()
        big = np.ones(4 << 20)
        results = [all_reduce(big, "sum", WORLD, config=Config("mpi")) for _ in range(4)]
        # Attributes are deleted last first, so this one sees the very start of MPI_Finalize.
        note_threads = lambda *_: say([thread.name for thread in threading.enumerate()])
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=note_threads), True)
        time.sleep(0.01)  # the progress thread is inside MPI by now
        MPI.Finalize()
        assert all((result == 2).all() for result in results)
        for call in (total, lambda: barrier(WORLD), lambda: new_group([1, 0])):
            try:
                call()
            except CollectiveError as error:
                say(error)
    """).succeeded()
    assert job.stdout.count("MPI has been finalized") == 6
    assert job.stdout.count("MainThread") == 2
    assert "mpicoll-progress" not in job.stdout
    assert job.stderr == ""


@pytest.mark.parametrize("peer", ["total().wait()", "comm.Barrier()"])
def test_finalize_in_a_finally_block_does_not_hide_the_cause(scene, peer):
    job = scene.fail(f"""
        warm_up()
        try:
            if rank == 1:
                fault()
                raise KeyError("k")
            {peer}
        finally:
            MPI.Finalize()
    """)
    assert "rank 1 ends the job: KeyError: 'k'" in job.stderr


def test_finalize_beside_an_error_that_is_handled(scene):
    job = scene.run(
        """
        import mpi4py
        mpi4py.rc.finalize = False
        from tests.failures.in_job import *
        warm_up()
        try:
            assert rank
        except AssertionError:
            MPI.Finalize()
        else:
            MPI.Finalize()
        """,
        prelude=False,
    )
    assert job.succeeded().stderr == ""


@pytest.mark.parametrize("ending", ["", "MPI.Finalize()", "Finalize()"])
def test_calls_on_two_groups_that_only_the_root_awaits(scene, two_hosts, ending):
    """A leader must go on with the second group's call while it waits for the first's."""
    source = f"""
        from mpi4py.MPI import Finalize
        from tests.failures.in_job import *
        warm_up()
        output = mpicoll.new_group(range(4), name="output")
        mpicoll.reduce(x, "sum", 0, output).wait()
        time.sleep(rank == 3)
        for group in (output, WORLD):
            result = mpicoll.reduce(x, "sum", 0, group)
            assert rank or result.tolist() == [4] * 4
        {ending}
    """
    scene.run(source, ranks=4, env=two_hosts, prelude=False).succeeded()


def test_exit_without_a_group_is_seen_from_another_host(scene, two_hosts):
    job = scene.fail(
        "fault()\nif rank < 2: total()\nif rank == 2: comm.recv()", ranks=4, env=two_hosts
    )
    assert "exited without joining it" in job.stderr


def test_exit_without_a_group_is_seen_when_the_process_has_gone(scene, two_hosts):
    """With these settings MPI_Finalize waits for nobody."""
    source = "time.sleep(2 * (rank == 0))\nfault()\nif rank == 0: total()"
    assert "rank 1 exited without joining it" in scene.fail(source, env=two_hosts).stderr


def test_rank_that_leaves_without_a_group_warns_too(scene):
    job = scene.run("time.sleep(2 * rank)", env={"MPICOLL_WARN_AFTER": "0.2"}).succeeded()
    assert "warning: rank 0 exited 0.2 s ago with status 0" in job.stderr


def test_making_a_group_times_out_where_only_one_thread_may_call_mpi(scene):
    job = scene.fail(
        "fault()\ncomm.recv() if rank else total()",
        env={"MPI4PY_RC_THREAD_LEVEL": "funneled", "MPICOLL_TIMEOUT": "0.5"},
    )
    assert "while making group 'world', timed out after 0.5 s" in job.stderr


def test_making_a_group_leaves_the_programs_receives_alone(scene):
    job = scene.run(
        """
        if MPI.get_vendor()[0] == "Open MPI" and MPI.get_vendor()[1] < (5,):
            sys.exit(say("no way"))
        request = comm.irecv(source=MPI.ANY_SOURCE, tag=MPI.ANY_TAG)
        if rank < 2:
            assert all_reduce(1, "sum", [0, 1]) == all_reduce(1, "sum", new_group([1, 0], "a")) == 2
        comm.Barrier()
        comm.send(rank, (rank + 1) % 3)
        assert request.wait() == (rank - 1) % 3
        """,
        ranks=3,
    )
    if "no way" in job.succeeded().stdout:
        pytest.skip("Open MPI 4 makes a subgroup only through messages on its parent")


def test_exit_handlers(scene):
    job = scene.run(
        """
        import atexit
        def too_late():
            try:
                total()
            except mpicoll.CollectiveError as error:
                say(error)
        atexit.register(too_late)
        from tests.failures.in_job import *
        atexit.register(lambda: say(total().tolist()))
        """,
        prelude=False,
    ).succeeded()
    assert job.stdout.count("[2.0, 2.0, 2.0, 2.0]") == 2
    assert job.stdout.count("register exit handlers that use it after importing it") == 2


def test_ranks_that_never_use_mpicoll_may_leave_early(scene):
    job = scene.run(
        """
        from mpi4py import MPI
        rank = MPI.COMM_WORLD.rank
        if rank != 3:
            import mpicoll
        if rank < 2:
            assert mpicoll.all_reduce(1, "sum", [0, 1]).tolist() == 2
        """,
        ranks=4,
        prelude=False,
    ).succeeded()
    assert job.stderr == ""


def test_a_mismatch_between_nodes_does_not_hang_the_exit(scene, two_nodes):
    """Rank 0 waits for a message that rank 3 never sends, while the others are done."""
    source = """
        warm_up()
        permute_tensor(x, [3, 2, 1, 0], WORLD).wait()
        fault()
        permute_tensor(x, [0, 1, 2, 3] if rank == 3 else [3, 2, 1, 0], WORLD)
    """
    tcp = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    assert "do not match" in scene.fail(source, ranks=4, env=two_nodes | tcp).stderr
