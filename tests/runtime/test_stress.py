"""Random collectives on overlapping groups, with random delays, wait orders and drops."""

import concurrent.futures
import time

import numpy as np
import pytest

import mpicoll
from tests.collectives.definitions import DEFINITIONS, Ranks
from tests.support.arrays import assert_same, pick

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2, 3, 4, 8)]


def stress(seed, groups, steps, config):
    """`groups` pairs lists of world ranks with the argument that names them."""
    rank = mpicoll.WORLD.rank()
    shared, private = np.random.default_rng(seed), np.random.default_rng([seed, rank])
    outstanding, checked = [], 0
    for step in range(steps):
        (members, group), draw = pick(shared, groups), pick(shared, DEFINITIONS)
        scale = pick(shared, [1] * 7 + [100, 2000, 20_000])
        if rank not in members:
            continue
        ranks = Ranks(members.index(rank), len(members), scale)
        trial = draw(np.random.default_rng([seed, step]), ranks)
        if private.random() < 0.1:
            time.sleep(private.random() * 0.003)
        result = trial.call(trial.own, group, config=config)
        if private.random() < 0.8:
            outstanding.append((result, trial.expected))
        if private.random() < 0.1:
            mpicoll.progress()
        while outstanding and (private.random() < 0.42 or step == steps - 1):
            assert_same(*outstanding.pop(private.integers(len(outstanding))))
            checked += 1
    for result, expected in outstanding:
        assert_same(result, expected)
    return checked + len(outstanding)


def test_overlapping_groups(size, config):
    rng = np.random.default_rng(size)
    lists = [rng.permutation(size)[: rng.integers(2, size + 1)].tolist() for _ in range(4)]
    groups = [(members, members) for members in (list(range(size)), *lists)]
    assert stress(1, groups, 400 if size <= 4 else 150, config) > 10


@pytest.mark.ranks(2, 3)
def test_threads_on_separate_groups(size, config, comm):
    everyone, duplicate = list(range(size)), comm.Dup()
    groups = [mpicoll.new_group(everyone, name=f"thread {n}") for n in range(2)] + [duplicate]
    with concurrent.futures.ThreadPoolExecutor() as threads:
        runs = [
            threads.submit(stress, seed, [(everyone, group)], 100, config)
            for seed, group in enumerate(groups)
        ]
        assert all(run.result() > 10 for run in runs)
    duplicate.Free()


@pytest.mark.ranks(2)
def test_several_threads_wait_for_one_result(size, config):
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        for step in range(40):
            x = np.full(1 if step % 2 else 200_000, step, ">f8" if step % 4 < 2 else "f8")
            total = mpicoll.all_reduce(x, "avg", mpicoll.WORLD, config=config)
            assert list(threads.map(lambda lazy: lazy.wait().min(), [total] * 3)) == [step] * 3
