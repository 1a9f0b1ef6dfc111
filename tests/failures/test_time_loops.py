"""Failures inside compiled loops, in dropped results, and between neighbours."""

import textwrap

import pytest

_LOOP = """
    import numba

    @numba.njit
    def loop(call, group, steps):
        for _ in range(steps):
            {}

    warm_up()
    call = bind(all_reduce, x, "sum", WORLD)
    loop(call, WORLD, 1)
    comm.Barrier()
    fault()
"""
each_form = pytest.mark.parametrize("form", ["call()", "all_reduce(1.0, 'sum', group)"])


def in_loop(form, rest):
    return textwrap.dedent(_LOOP.format(form)) + textwrap.dedent(rest)


@each_form
def test_a_late_peer_inside_njit_times_out(scene, form):
    late = "time.sleep(30 * rank)\nloop(call, WORLD, 2)"
    source = in_loop(form, late).replace("loop(call, WORLD, 1)", "loop(call, WORLD, 0)")
    job = scene.fail(source, env={"MPICOLL_TIMEOUT": "3"})
    assert "all_reduce (tag '') on group 'world' timed out after 3 s" in job.stderr
    assert "not arrived: rank 1" in job.stderr
    assert scene.site("loop(call, WORLD, 2)") in job.stderr


@each_form
def test_a_peer_that_exits_is_named_inside_njit(scene, form):
    job = scene.fail(in_loop(form, "loop(call, WORLD, 5 - rank)"))
    assert "can never finish: rank 1 exited without starting it" in job.stderr


@each_form
@pytest.mark.parametrize("peer", ["time.sleep(30)", "loop(call, WORLD, 10**12)"])
def test_ctrl_c_inside_njit(scene, form, peer):
    job = scene.fail(
        in_loop(
            form,
            f"""
        if rank:
            {peer}
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        loop(call, WORLD, 10**12)
    """,
        )
    )
    assert "rank 0 ends the job: KeyboardInterrupt" in job.stderr


def test_an_error_in_a_dropped_result_ends_the_job(scene):
    job = scene.fail("""
        warm_up()
        fault()
        try:
            all_reduce(x[rank:], "sum", WORLD, out=x[rank:])
        finally:
            say("went on")
    """)
    assert "waiting for a result with out= as it was dropped" in job.stderr
    assert "the ranks made calls that do not match" in job.stderr
    assert "went on" not in job.stdout


def test_an_error_that_was_caught_does_not(scene):
    job = scene.run("""
        try:
            all_reduce(x[rank:], "sum", WORLD, out=x[rank:]).wait()
        except CollectiveMismatch:
            say("caught")
    """)
    assert job.succeeded().stdout.count("caught") == 2


_NOT_MUTUAL = """
    warm_up()
    exchange(x, [rank] * 4, WORLD, neighbours=[3 - rank])
    fault()
    exchange(x, [rank] * 4, WORLD, neighbours=[3 - rank] if rank else [2, 3])
    {}
"""
_CULPRITS = "rank 0 lists rank 2 among its neighbours, but rank 2 does not list rank 0"


@pytest.mark.parametrize("transport", ["auto", "mpi"])
def test_lists_that_are_not_mutual(scene, transport):
    job = scene.fail(
        _NOT_MUTUAL.format("comm.Barrier()"), ranks=4, env={"MPICOLL_TRANSPORT": transport}
    )
    assert _CULPRITS in job.stderr


@pytest.mark.parametrize("then", ["", "barrier(WORLD)"])
def test_lists_that_are_not_mutual_across_nodes(scene, two_nodes, then):
    assert _CULPRITS in scene.fail(_NOT_MUTUAL.format(then), ranks=4, env=two_nodes).stderr
