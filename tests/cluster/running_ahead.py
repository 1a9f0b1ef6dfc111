"""A job for test_run_ahead.py. One rank at a time starts many calls, which its peers have not."""

import itertools

import numpy as np

import mpicoll
from mpicoll import WORLD, Config

rank, size, comm = WORLD.rank(), WORLD.size(), WORLD.comm


def _sums(step, group, config):
    return mpicoll.all_reduce(step, "sum", group, config=config), step * size


def _large(step, group, config):
    x = np.full(70_000, step)
    return mpicoll.all_reduce(x, "sum", group, config=config), x[:1] * size


def _shifts(step, group, config):
    """The first rank receives nothing, so only its sends can tell it how far ahead it is."""
    return mpicoll.shift(step + 1, 1, group, config=config), (step + 1) * (rank > 0)


def _swaps(step, group, config):
    partners, x = list(range(size))[::-1], np.full(10_000 if step % 4 else 1, step + rank)
    return mpicoll.permute_tensor(x, partners, group, config=config), step + partners[rank]


def _transposes(step, group, config):
    x = np.full(size * (3000 if step % 4 else 1), step)
    return mpicoll.all_to_all_single(x, None, None, group, config=config), step


def _broadcasts(step, group, config):
    return mpicoll.broadcast(np.full(50, step + rank), 0, group, config=config), step


def _scans(step, group, config):
    return mpicoll.scan(step, "sum", group, config=config), step * (rank + 1)


def _mixed(step, group, config):
    kinds = _sums, _shifts, _swaps, _transposes, _broadcasts, _scans
    return kinds[step % len(kinds)](step, group, config)


def _check(results):
    for result, expected in reversed(results):
        assert (result.wait(60) == expected).all()


def run_ahead(call, count, groups, config):
    """First the peers sit in a barrier while a rank starts, and then it does while they finish."""
    for first, waits_in_barrier in (0, False), (size - 1, True):
        if rank != first:
            comm.Barrier()
        results = [call(step, groups[step % len(groups)], config) for step in range(count)]
        if rank == first:
            comm.Barrier()
        if rank == first and waits_in_barrier:
            comm.Barrier()
        _check(results)
        if rank != first and waits_in_barrier:
            comm.Barrier()


def take_groups_in_opposite_orders(groups, config):
    """All the calls in flight on one group must not hold back the first call on another."""
    results = []
    for group in groups if rank else groups[::-1]:
        if group is groups[0]:
            assert mpicoll.all_reduce(1, "sum", group, config=config).wait(60) == size
        else:
            results += [_sums(step, group, config) for step in range(100)]
    _check(results)


def go_on_after_mismatches(config):
    """Each must give back the room that it took."""
    for _ in range(30):
        try:
            mpicoll.all_reduce(1.5 if rank else 1, "sum", WORLD, config=config).wait(60)
        except mpicoll.CollectiveMismatch:
            continue
        raise AssertionError("the dtypes differ")


def main():
    groups = [mpicoll.new_group(range(size), name=str(index)) for index in range(8)]
    for group, transport in itertools.product(groups, ("auto", "mpi")):
        _check([_mixed(step, group, Config(transport)) for step in range(12)])
    for config in Config("auto"), Config("mpi"):
        go_on_after_mismatches(config)
        run_ahead(_sums, 1000, [WORLD], config)
        run_ahead(_shifts, 200, [WORLD], config)
        run_ahead(_large, 70, [WORLD], config)
        run_ahead(_mixed, 300, [WORLD], config)
        run_ahead(_mixed, 300, groups[1:], config)
        take_groups_in_opposite_orders(groups[:2], config)
