"""A job of 2 ranks, in which an exception cuts into rank 1's call at each of its lines in turn."""

import itertools
import random
import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI

import mpicoll
from mpicoll import _tuning
from mpicoll._calls.batch import open_scopes
from tests.collectives.definitions import DEFINITIONS, Ranks
from tests.support.arrays import assert_same

PACKAGE = str(Path(mpicoll.__file__).parent)
FIRST_CALL_SAMPLES = 12  # planning runs thousands of lines
comm, rank = MPI.COMM_WORLD, MPI.COMM_WORLD.rank
own = np.arange(4.0) + rank
total, both = 2 * np.arange(4.0) + 1, np.r_[0:4, 1:5].astype(float)


def in_batch(group):
    scope = mpicoll.batch()
    try:
        with scope:
            results = [mpicoll.all_reduce(x, "sum", group) for x in (own, own.astype(int), own)]
    finally:  # no code can run before the first line of __exit__
        if open_scopes:
            scope.__exit__()
    return results[1]


def cases():
    rng = np.random.default_rng(13)
    for draw in DEFINITIONS:
        trial = draw(rng, Ranks(rank, 2))
        yield draw.__name__, lambda group, t=trial: t.call(t.own, group), trial.expected
    check, large = mpicoll.Config(check=True), np.ones(100_000)
    padded = np.r_[[0.0, 3][rank], own, [1.0, 0][rank]]
    calls = {
        "barrier": (lambda g: mpicoll.barrier(g), None),
        "large": (lambda g: mpicoll.all_reduce(large, "sum", g), 2 * large),
        "swapped": (lambda g: mpicoll.all_reduce(own.astype(">f8"), "sum", g), total.astype(">f8")),
        "checked": (lambda g: mpicoll.all_reduce(own, "sum", g, config=check), total),
        "coalesced": (lambda g: mpicoll.all_reduce_coalesced([1, own], "sum", g)[1], total),
        "batch": (in_batch, total.astype(int)),
        "sizes": (lambda g: mpicoll.all_gather_single(own, 0, g, sizes="auto"), both),
        "shape": (lambda g: mpicoll.broadcast(own, 0, g, shape="auto"), own - rank),
        "objects": (
            lambda g: np.concatenate(mpicoll.all_gather_object(large[rank::2], g)),
            large,
        ),
        "columns": (
            lambda g: mpicoll.exchange([own, own], [1 - rank] * 4, g)[0][1],
            own + 1 - 2 * rank,
        ),
        "shared": (lambda g: mpicoll.broadcast(own, 0, g, shared=True), own - rank),
        "near": (
            lambda g: mpicoll.exchange(own, [1 - rank] * 4, g, neighbours=[1 - rank])[0],
            own + 1 - 2 * rank,
        ),
        "exact_sum": (lambda g: mpicoll.exact_sum(own, g), np.array(16.0)),
        "all_reduce_loc": (lambda g: mpicoll.all_reduce_loc(own, 0, "max", g)[0], own + 1 - rank),
        "bound": (lambda g: mpicoll.bind(mpicoll.all_reduce, own, "sum", g)(), total),
        "halo": (lambda g: mpicoll.halo_exchange(own, 1, meshes[g]), padded),
        "fold": (
            lambda g: mpicoll.halo_reduce(np.ones(4), 1, meshes[g]),
            np.array([1.0 + rank, 2 - rank]),
        ),
        "ghosts": (lambda g: mpicoll.ghost_gather(own, maps[g]), np.array([1.0 - rank])),
        "owners": (
            lambda g: mpicoll.ghost_reduce(own, np.ones(1), "sum", maps[g]),
            own + np.eye(4)[0],
        ),
    }
    yield from ((name, *case) for name, case in calls.items())


meshes, maps = {}, {}


def new_group():
    mesh = mpicoll.init_device_mesh("cpu", (2,), comm=comm.Dup())
    group = mesh.get_group()
    meshes[group], maps[group] = mesh, mpicoll.IndexMap(4, [4 - 4 * rank], group)
    return group


def traced(action, fatal_line=None, error=None):
    """Runs it, and gives the lines of mpicoll that it has run."""
    lines = {}

    def on_event(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line":
            lines[line := (frame.f_code.co_filename, frame.f_lineno)] = None
            if line == fatal_line:
                raise error
        return on_event

    sys.settrace(on_event)
    try:
        action()
    finally:
        sys.settrace(None)
    return list(lines)


def right_or_refused(action, expected):
    try:
        result = mpicoll.wait_tensor(action())
    except mpicoll.CollectiveTimeout:
        raise
    except mpicoll.CollectiveError:
        return False
    if expected is not None:
        assert_same(np.asarray(result), expected)
    return True


def survives(group, call, expected, line, error):
    """Whether the group is still of use. A call of which nothing was sent is made again."""
    results, started = [], group._channel.started

    def interrupted():
        try:
            traced(
                lambda: results.append(call(group)) or mpicoll.wait_tensor(results[0]), line, error
            )
        except error:
            if not results and group._channel.started > started:
                raise mpicoll.CollectiveError from None
        return results[0] if results else call(group)

    right_or_refused(interrupted if rank else lambda: call(group), expected)
    later = [
        right_or_refused(lambda n=n: mpicoll.all_reduce(n, "sum", group), np.array(2 * n))
        for n in (10, 100, 1000)
    ]
    return comm.allreduce(all(later), MPI.LAND)


def main():
    _tuning.PEER_CHECK_SECONDS = 0.0005
    errors, draw = itertools.cycle((MemoryError, KeyboardInterrupt)), random.Random(13)
    trials = refusals = 0
    for name, call, expected in cases():
        mpicoll.wait_tensor(call(new_group()))  # loads the kernels
        group = new_group()
        runs = [traced(lambda c=call, g=group: mpicoll.wait_tensor(c(g))) for _ in range(2)]
        first, usual = comm.bcast(runs, 1)
        sampled = draw.sample(first, min(len(first), FIRST_CALL_SAMPLES))
        for line, is_first in [(x, False) for x in usual] + [(x, True) for x in sampled]:
            if is_first:
                mpicoll._engine.plan_cache.forget(lambda plan: True)
            try:
                is_usable = survives(group, call, expected, line, next(errors))
            except BaseException as error:
                error.add_note(f"in {name}, after an exception at {line}")
                raise
            trials, refusals = trials + 1, refusals + (not is_usable)
            if not is_usable:
                mpicoll.wait_tensor(call(group := new_group()))
    if rank == 0:
        print(trials, refusals, flush=True)
    comm.Barrier()
    mpicoll._process.session.channels.clear()  # their pending calls would fail the exit


if __name__ == "__main__":
    main()
