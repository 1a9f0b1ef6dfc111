"""Collectives whose peers are as late as they can be."""

import mpicoll
from tests.collectives import definitions
from tests.support.arrays import assert_same

_WITHOUT_COUNT_ROUND = [
    draw
    for draw in definitions.DEFINITIONS
    if draw not in (definitions.exchange, definitions.gather, definitions.all_gather_single)
]


def check_one_rank_at_a_time(group, scale, rng, config, comm):
    """Ranks start in turn, then wait in turn, while the others sit in their own barrier."""
    rank, size = group.rank(), group.size()
    trials = [draw(rng, definitions.Ranks(rank, size, scale)) for draw in _WITHOUT_COUNT_ROUND]
    for turn in range(size):
        if turn == rank:
            results = [trial.call(trial.own, group, config=config) for trial in trials]
            ranks = mpicoll.all_gather_single(rank, 0, group, config=config)
            total = mpicoll.exact_sum(0.5, group, config=config)
        comm.Barrier()
    for turn in range(size):
        if turn == rank:
            assert (total, ranks.tolist()) == (size / 2, list(range(size)))
            for trial, result in reversed(list(zip(trials, results, strict=True))):
                assert_same(result, trial.expected)
        comm.Barrier()
