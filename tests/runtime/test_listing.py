"""A plan can be printed."""

import re

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, Config
from tests.collectives.definitions import DEFINITIONS, Ranks

pytestmark = pytest.mark.mpi


def latest_plan(group=WORLD):
    return str(group._channel.history[-1].plan)


@pytest.mark.one_node
@pytest.mark.ranks(2)
def test_a_sum_on_the_window_shows_its_peers_and_bytes(rank):
    group = mpicoll.new_group(range(2), name="listed")
    for length in range(100, 106):  # the last takes its length as an operand
        mpicoll.all_reduce(np.ones(length), "sum", group).wait()
    headline, *steps = latest_plan(group).splitlines()
    nbytes = 8 * int(re.search(r"shape=\((\d+),\)", headline)[1])
    assert headline.endswith(f"for rank {rank} of 2, on transport 'shm'")
    kinds = [step.split()[1] for step in steps]
    assert kinds == ["DESCRIBE", "COPY", "PUBLISH", "PAUSE", "AWAIT", "FOLD"]
    assert steps[1].endswith(f"{nbytes} bytes from input0 to send")
    assert steps[4].endswith("ranks [0, 1]")
    assert f"{nbytes} bytes from each of 2 payloads to output0" in steps[5]


@pytest.mark.ranks(2)
def test_mpis_functions_are_named(rank):
    mpicoll.permute_tensor(np.ones(100), [1, 0], WORLD, config=Config("mpi")).wait()
    assert re.search(rf"CALL +MPI_Irecv\(output0, 800, \w+, {1 - rank}, ", latest_plan())


@pytest.mark.parametrize("draw", DEFINITIONS, ids=lambda draw: draw.__name__)
def test_every_step_of_every_plan_has_a_name(draw, rng, rank, size, config):
    for scale in (1, 3000):
        trial = draw(rng, Ranks(rank, size, scale))
        trial.call(trial.own, WORLD, config=config).wait()
        assert not re.search(r"kind \d|(CALL|RUN|FINALLY) +0x", latest_plan())
